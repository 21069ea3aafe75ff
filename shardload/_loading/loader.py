"""The loader: it checks its arguments, picks the way to read, and runs one pass at a time."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset

from shardload._errors import UsageError
from shardload._loading.dataset import Dataset
from shardload._loading.gather import gather
from shardload._loading.parallel import per_device
from shardload._loading.ranks import find_devices, world
from shardload._loading.reading import Reading
from shardload._loading.rows import leaves_of
from shardload._loading.sampler import Pass, RankBatchSampler, draw_seed, whole_number
from shardload._order.permutation import derive

_NOT_OUR_ORDER = (
    "{} needs shardload's own order, and this loader follows a sampler or an IterableDataset."
    " Use shuffle=, or batch_sampler=shardload.RankBatchSampler(...)."
)


class Timing(NamedTuple):
    """Of the current or latest pass, on this rank."""

    samples_per_second: float
    waiting: float  # the share of the time that the loop waited for batches, from 0 to 1


class _NoState(UsageError, AttributeError):
    pass


class DataLoader:
    """This rank's batches, on this rank's device. It takes every argument of torch's DataLoader.

    `batch_size` is per rank. Shards are read in threads and divided among ranks; a `TensorDataset`
    is read in threads; anything else goes through torch's loader. Those two are divided only with
    `distributed=True`. A `sampler` or `batch_sampler` is followed as given.

    Args:
        shuffle: True for a full permutation, or "blocks" to keep locality in data beyond RAM.
        device: "auto", a device, or a list of devices for `shardload.DataParallel`.
        distributed: True, False, or the process group that shares the data.
        seed: by default from `generator`, else torch's global generator, or 0 when divided.
        transform: a callable or a list of them, with per-sample meaning, for the first field.
        batch_transform: takes and returns the whole batch, on the device.
        cache: "device" keeps shards on the GPU, "none" never does, and "auto" does if they take
            at most 5% of its memory.
        decode: "auto" decodes JPEG on the GPU where that is safe; "cpu" forbids it.
        as_dict: batches are dicts by field name.
    """

    #: See `RankBatchSampler`. They exist only with our own order, since Lightning calls them on
    #: any loader that has them.
    state_dict: Callable[[], dict[str, Any]]
    load_state_dict: Callable[[Mapping[str, Any]], None]

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | str | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: Any = "auto",
        distributed: Any = None,
        seed: int | None = None,
        transform: Any = None,
        batch_transform: Callable[[Any], Any] | None = None,
        cache: str = "auto",
        decode: str = "auto",
        as_dict: bool = False,
    ) -> None:
        _check_choice("cache", cache, "auto", "device", "none")
        _check_choice("decode", decode, "auto", "cpu")
        _check_sampling(
            dataset, batch_size, shuffle, sampler, batch_sampler, drop_last, distributed
        )
        if isinstance(device, list | tuple) and (not device or batch_size is None):
            raise UsageError("A list for device= needs at least one device, and a batch_size.")
        self.dataset, self.drop_last, self.generator = dataset, drop_last, generator
        self.batch_size = batch_size if batch_sampler is None else None
        self.num_workers = whole_number(num_workers, "num_workers", least=0)
        self.collate_fn, self.pin_memory = collate_fn, pin_memory
        self._device, self._batch_transform, self._seed = device, batch_transform, seed
        self._devices: list[torch.device] = []
        self._epoch = 0  # where the order is not ours
        self._latest: Pass | None = None
        self._timing = [0, 0.0, 0.0]  # steps, seconds, seconds waited

        self._order = batch_sampler if isinstance(batch_sampler, RankBatchSampler) else None
        if sampler is None and batch_sampler is None and not isinstance(dataset, IterableDataset):
            if distributed is None:
                distributed = all(isinstance(leaf, Dataset) for leaf in leaves_of(dataset))
            ranks: dict[str, Any] = {"rank": 0, "world_size": 1} if distributed is False else {}
            self._order = RankBatchSampler(
                dataset,
                1 if batch_size is None else batch_size,
                shuffle=shuffle or False,
                drop_last=drop_last,
                seed=seed,
                group=None if isinstance(distributed, bool) else distributed,
                **ranks,
            )
            self._order._generator = generator
        if self._order is not None:
            if len(self._order.dataset) > len(dataset):
                raise UsageError(
                    f"The batch sampler is for {len(self._order.dataset):,} samples, and the data"
                    f" set has {len(dataset):,}. Give both the same data set."
                )
            self.state_dict = self._order.state_dict
            self.load_state_dict = self._order.load_state_dict

        torch_arguments = {
            "batch_size": batch_size,
            "sampler": sampler,
            "batch_sampler": batch_sampler,
            "num_workers": num_workers,
            "pin_memory": pin_memory,
            "drop_last": drop_last,
            "timeout": timeout,
            "worker_init_fn": worker_init_fn,
            "multiprocessing_context": multiprocessing_context,
            "generator": generator,
            "prefetch_factor": prefetch_factor,
            "persistent_workers": persistent_workers,
            "pin_memory_device": pin_memory_device,
            "in_order": in_order,
        }
        self._reading = Reading(
            dataset,
            self._order is not None,
            torch_arguments,
            collate_fn,
            transform,
            cache,
            decode,
            as_dict,
        )
        if self._order is None:
            self.sampler: Any = self._reading.torch_loader.sampler
            self.batch_sampler: Any = self._reading.torch_loader.batch_sampler
        else:
            self.sampler = self._order.sampler
            self.batch_sampler = None if batch_size is None else self._order

    def __len__(self) -> int:
        """Batches per epoch; the same on every rank."""
        return len(self._reading.torch_loader if self._order is None else self._order)

    def __iter__(self) -> Iterator[Any]:
        # A generator: the pass starts at the first `next`, and dropping it ends its threads.
        started = asked = time.perf_counter()
        timing = self._timing = [0, 0.0, 0.0]
        with closing(self._pass()) as batches:
            for batch in batches:
                now = time.perf_counter()
                timing[:] = timing[0] + 1, now - started, timing[2] + now - asked
                yield batch
                asked = time.perf_counter()
        timing[1] = time.perf_counter() - started

    def __getattr__(self, name: str) -> Any:
        if name in ("state_dict", "load_state_dict"):
            raise _NoState(_NOT_OUR_ORDER.format(name))
        if "_reading" in self.__dict__ and name in self._reading.arguments:
            return self._reading.arguments[name]
        raise AttributeError(f"'DataLoader' object has no attribute {name!r}")

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_latest": None, "_devices": []}

    @property
    def device(self) -> torch.device:
        """Where batches arrive; with a list of devices, the first."""
        return (self._devices or find_devices(self._device))[0]

    @property
    def num_samples(self) -> int:
        """This rank's samples in a whole pass."""
        if self._order is not None:
            return len(self._order.sampler)
        if self.batch_size is None and self.batch_sampler is not None:
            return sum(len(batch) for batch in self.batch_sampler)
        count = len(self.dataset if isinstance(self.dataset, IterableDataset) else self.sampler)  # type: ignore[arg-type]
        return count - count % (self.batch_size or 1) if self.drop_last else count

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch, and tell any sampler that was passed."""
        self._epoch = whole_number(epoch, "epoch", least=0)
        samplers = (self.batch_sampler, self.sampler, getattr(self.batch_sampler, "sampler", None))
        for sampler in {id(sampler): sampler for sampler in samplers}.values():
            if sampler is not None and hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def gather(self, outputs: Any) -> Any:
        """All ranks' outputs of the latest pass, in data set order and each once.

        Every rank calls this with its own outputs, one per sample in the order of its batches:
        one tensor, or a list of objects. Tensors inside a list come back on the CPU.
        """
        if self._order is None:
            raise UsageError(_NOT_OUR_ORDER.format("gather"))
        return gather(self._order, self._latest, outputs, self.device)

    def timing(self) -> Timing:
        steps, seconds, waited = self._timing
        if not steps:
            return Timing(0.0, 0.0)
        samples = self._reading.samples_delivered
        if self._latest:
            division, rank = self._latest.schedule.division, self._latest.schedule.rank
            samples = len(range(rank, division.dealt_before(int(steps)), division.ranks))
        return Timing(samples / seconds, waited / seconds)

    def _pass(self) -> Generator[Any, None, None]:
        self._devices = self._devices or find_devices(self._device)
        if self._order is None:
            self._seed = (
                draw_seed(self.generator)
                if self._seed is None and self._reading.draws
                else self._seed
            )
            key = derive("draws", self._seed or 0, self._epoch, world().rank)
            self._epoch += 1
            with closing(self._reading.steps(None, key, self._devices)) as steps:
                yield from map(self._finish, steps)
        else:
            current = self._latest = self._order._begin(len(self._devices))
            key = derive("draws", current.seed, current.epoch)
            with closing(self._reading.steps(current.schedule, key, self._devices)) as steps:
                yield from self._order._counted(current, map(self._finish, steps))

    def _finish(self, parts: list[Any]) -> Any:
        if self._batch_transform:
            parts = [self._batch_transform(part) for part in parts]
        if isinstance(self._device, list | tuple):
            return per_device(parts, self._devices[0])
        return parts[0]


def _check_choice(name: str, value: Any, *choices: str) -> None:
    if value not in choices:
        raise UsageError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}.")


def _check_sampling(
    dataset: Any,
    batch_size: int | None,
    shuffle: Any,
    sampler: Any,
    batch_sampler: Any,
    drop_last: bool,
    distributed: Any,
) -> None:
    if isinstance(dataset, str) or hasattr(dataset, "__fspath__"):
        raise UsageError(
            f"DataLoader takes a data set, not a path. Use shardload.open({dataset!r})."
        )
    if isinstance(sampler, RankBatchSampler) and batch_size is not None:
        raise UsageError("A RankBatchSampler gives batches; pass it as batch_sampler=.")
    if sampler is not None and shuffle:
        raise UsageError("sampler= sets the order, so leave shuffle= out.")
    if batch_sampler is not None and (
        batch_size != 1 or shuffle or sampler is not None or drop_last
    ):
        raise UsageError(
            "batch_sampler= sets the batches, so leave batch_size=, shuffle=, sampler= and"
            " drop_last= out."
        )
    if batch_size is None and drop_last:
        raise UsageError("batch_size=None gives single samples, so leave drop_last= out.")
    if isinstance(dataset, IterableDataset) and (shuffle or distributed not in (None, False)):
        raise UsageError(
            "An IterableDataset has no indices to shuffle or divide. Let it do that itself, or"
            " convert it to shards."
        )
