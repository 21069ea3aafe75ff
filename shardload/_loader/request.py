"""A loader's arguments, checked against its data set and each other. No device is involved yet."""

import multiprocessing
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import IterableDataset, default_collate

from shardload import collate
from shardload._base.errors import UsageError, choice, whole_number
from shardload._device import gpus
from shardload._loader.sampler import RankBatchSampler, RankSamples
from shardload._views.concat import SAME_CODES, unlike_codes
from shardload._views.foreign import Tensors
from shardload._views.mix import NEEDS_OUR_ORDER, Mixture
from shardload._views.shards import shards_in
from shardload._views.source import Source, joined_as

_ON_DEVICE = (None, default_collate, collate.stack, collate.lists, collate.padded, collate.flat)
ONE_ROW = (
    "collate.flat makes one row of a batch, which cannot be split among GPUs. Start a process for"
    " each with torchrun, or load packs without it."
)
_NO_MEMBER = -100  # torch's group for a rank outside it, which has an error of its own
#: A sampler that has one of these, also as a private name, is taken to divide the data.
_RANK_WORDS = ("rank", "num_replicas", "world_size", "num_processes")


@dataclass(frozen=True)
class Request:
    transform: Any
    cache: str
    read: str
    decode: str
    as_dict: bool
    torch_arguments: dict[str, Any]  # those that torch's loader takes too
    processes: int = 0

    def __post_init__(self) -> None:
        vars(self).update(
            cache=choice(self.cache, "cache", ("auto", "device", "none")),
            decode=choice(self.decode, "decode", ("auto", "cpu")),
            read=choice(self.read, "read", ("auto", "direct", "staged")),
            processes=whole_number(self.processes, "processes", least=0),
        )

    @property
    def batched(self) -> bool:
        return self.torch_arguments["batch_size"] is not None

    @property
    def collate_fn(self) -> Any:
        return self.torch_arguments["collate_fn"]

    @property
    def collates_on_device(self) -> bool:
        """Any other collate_fn expects samples on the CPU, as torch would give them."""
        return self.collate_fn in _ON_DEVICE or type(self.collate_fn) is collate.Padded

    def with_arguments(self, **changed: Any) -> "Request":
        return replace(self, torch_arguments={**self.torch_arguments, **changed})

    def places(self, devices: list[torch.device]) -> list[torch.device]:
        """Where each device's fields are read to. Only CUDA's devices are safe in threads."""
        ours = self.collates_on_device
        return [device if ours and device.type == "cuda" else gpus.CPU for device in devices]

    def reads(self, source: Source) -> bool:
        """Whether we read it ourselves, by whole runs. Otherwise torch's loader does."""
        return self.batched and source.readable

    def check(self, source: Source) -> None:
        shards = shards_in(source)
        if self.cache == "device" and not (
            self.reads(source) and shards and self.collates_on_device
        ):
            raise UsageError(
                'cache="device" is for shards read in batches, without a collate_fn of your own.'
                " Leave it out; batch_transform= can change a batch on the device."
            )
        if self.read == "direct" and not self.reads(source):
            raise UsageError(
                'read="direct" is for shards read in batches, and this data set is not.'
                " Leave it out, or convert the data to shards."
            )
        if self.as_dict and not shards:
            raise UsageError(
                "as_dict=True needs the field names that only a shardload Dataset has."
            )
        if self.as_dict and len({*(names := tuple(p.name for p in source.parts))}) < len(names):
            raise UsageError(
                f"as_dict=True needs a name for each field, and {names} repeats one."
                " Select each field once."
            )
        masks = type(self.collate_fn) is collate.Padded and self.collate_fn.mask
        if masks and "packs" in joined_as(source):
            raise UsageError(
                "Packs need no padding, and a mask would let their documents attend to each other."
                " Leave out collate_fn, or use collate.flat."
            )
        lacks = collate.POSITIONS not in [part.name for part in source.parts]
        if self.collate_fn is collate.flat and lacks and "packs" in joined_as(source):
            raise UsageError("collate.flat tells documents apart by position_ids. Select it too.")
        for *_, how in unlike_codes([source]):
            raise UsageError(f"The joined data sets differ in {how}. {SAME_CODES}")

    def check_processes(self, dataset: Any, source: Source) -> None:
        """Where they will be used."""
        if isinstance(dataset, IterableDataset):
            raise UsageError(
                "processes= needs a data set with indices, and this is an IterableDataset. Use"
                " num_workers=, for torch's workers."
            )
        if self.cache == "device" or self.read == "direct":
            raise UsageError(
                'With processes=, the workers read the samples, so cache="device" and'
                ' read="direct" cannot be used. Leave out one or the other.'
            )
        tensors = (t for leaf in source.leaves() if isinstance(leaf, Tensors) for t in leaf.tensors)
        if not all(getattr(tensor, "is_cpu", True) for tensor in tensors):
            raise UsageError(
                "Worker processes cannot read tensors on a GPU. Move them to the CPU, or leave out"
                " processes=."
            )

    def check_worker_arguments(self) -> None:
        """torch's loader, which would check them, is not given them."""
        given = self.torch_arguments
        if given["prefetch_factor"] is not None:
            whole_number(given["prefetch_factor"], "prefetch_factor", least=1)
        if given["timeout"] < 0:
            raise UsageError(f"timeout is {given['timeout']!r}; expected 0 or more seconds.")
        context, methods = given["multiprocessing_context"], multiprocessing.get_all_start_methods()
        if not (context is None or context in methods or hasattr(context, "Process")):
            raise UsageError(
                f"multiprocessing_context is {context!r}; expected a context, or one of {methods}."
            )


def check_sampling(
    dataset: Any,
    batch_size: int | None,
    shuffle: Any,
    sampler: Any,
    batch_sampler: Any,
    drop_last: bool,
    distributed: Any,
    bucket: Any,
) -> None:
    if isinstance(dataset, str) or hasattr(dataset, "__fspath__"):
        raise UsageError(
            f"DataLoader takes a data set, not a path. Use shardload.open({dataset!r})."
        )
    followed = sampler is not None or batch_sampler is not None
    ours = not (followed or isinstance(dataset, IterableDataset))
    if ours and type(distributed) in (str, int) and distributed != _NO_MEMBER:
        raise UsageError(
            f"distributed is {distributed!r}; expected True, False or a process group."
        )
    given = sampler if batch_sampler is None else batch_sampler
    if followed and distributed not in (None, False) and not divides(given):
        raise UsageError(
            f"distributed= cannot divide what a {type(given).__name__} gives. Use"
            " batch_sampler=shardload.RankBatchSampler(...), which also takes weights."
        )
    if sampler is not None and shuffle:
        raise UsageError("sampler= sets the order, so leave shuffle= out.")
    if batch_sampler is not None and (
        batch_size != 1 or shuffle or sampler is not None or drop_last
    ):
        raise UsageError(
            "batch_sampler= sets the batches, so leave batch_size=, shuffle=, sampler= and"
            " drop_last= out."
        )
    if bucket is not None and bucket is not False and not ours:
        raise UsageError(
            "bucket= needs shardload's own order, and this loader follows a sampler or an"
            " IterableDataset. Use shuffle=, or give bucket= to a RankBatchSampler."
        )
    if batch_size is None and drop_last:
        raise UsageError("batch_size=None gives single samples, so leave drop_last= out.")
    if isinstance(dataset, IterableDataset) and (shuffle or distributed not in (None, False)):
        raise UsageError(
            "An IterableDataset has no indices to shuffle or divide. Let it do that itself, or"
            " convert it to shards."
        )


def given_order(
    dataset: Any,
    batch_size: int | None,
    sampler: Any,
    batch_sampler: Any,
    seed: Any,
    distributed: Any,
) -> RankBatchSampler | None:
    """The `batch_sampler`, if it is one of ours."""
    if isinstance(sampler, RankBatchSampler) and batch_size is not None:
        raise UsageError("A RankBatchSampler gives batches; pass it as batch_sampler=.")
    followed = sampler if batch_sampler is None else batch_sampler
    ours = isinstance(followed, RankBatchSampler) and isinstance(followed.dataset, Mixture)
    if isinstance(dataset, Mixture) and followed is not None and not ours:
        raise UsageError(NEEDS_OUR_ORDER)
    if not isinstance(batch_sampler, RankBatchSampler):
        return None
    if len(batch_sampler.dataset) != len(dataset):
        raise UsageError(
            f"The batch sampler is for {len(batch_sampler.dataset):,} samples, and the data set"
            f" has {len(dataset):,}. Give both the same data set."
        )
    if seed is not None or distributed not in (None, True):
        raise UsageError(
            "The RankBatchSampler sets the order and the division, so give it the seed=, and"
            " group= or rank= and world_size=."
        )
    return batch_sampler


def divides(sampler: Any) -> bool:
    for _ in range(4):  # through wrappers, which may also name themselves as their sampler
        if isinstance(sampler, RankBatchSampler | RankSamples) or any(
            hasattr(sampler, word) or hasattr(sampler, f"_{word}") for word in _RANK_WORDS
        ):
            return True
        sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))
    return False
