"""The loader: it checks its arguments, and starts one pass at a time."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from copy import copy
from dataclasses import replace
from itertools import count
from operator import itemgetter
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import IterableDataset

from shardload import collate
from shardload._base.errors import UsageError, whole_number
from shardload._device import gpus
from shardload._device.nested import fields_of
from shardload._loader.description import describe
from shardload._loader.epochs import Epochs, Pass, draw_seed
from shardload._loader.fetch.seeds import Seeded
from shardload._loader.gather import gather
from shardload._loader.iterator import PassIterator, Stopwatch, Timing
from shardload._loader.parallel import per_device
from shardload._loader.pipeline import BatchPipeline
from shardload._loader.ranks import Ranks, find_devices, world
from shardload._loader.request import ONE_ROW, Request, check_sampling, divides, given_order
from shardload._loader.sampler import RankBatchSampler, RankSamples
from shardload._loader.storing import store
from shardload._order.division import Division
from shardload._order.permutation import derive
from shardload._order.schedule import Schedule
from shardload._views.adapter import source_of
from shardload._views.dataset import Dataset
from shardload._views.mix import Mixture
from shardload._views.parts import sample_count
from shardload._views.shards import only_shards
from shardload._views.source import Source
from shardload.integrations import _callers

T_co = TypeVar("T_co", covariant=True)
_FIXED = ("dataset", "batch_size", "sampler", "batch_sampler", "drop_last", "generator")
#: A subclass may keep attributes of these names.
_OURS_FIXED = ("shuffle", "seed", "distributed", "bucket", "device")
_OURS_ASSIGNABLE = ("transform", "cache", "read", "decode", "as_dict", "processes")
_NOT_OUR_ORDER = (
    "{} needs shardload's own order, and this loader follows a sampler or an IterableDataset."
    " Use shuffle=, or batch_sampler=shardload.RankBatchSampler(...)."
)


class _NoState(UsageError, AttributeError):
    pass


class DataLoader(Generic[T_co]):
    """This rank's batches, on this rank's device. It takes every argument of torch's DataLoader.

    `batch_size` is per rank. Shards are read in threads and divided among ranks; a `TensorDataset`
    is read in threads; anything else goes through torch's loader. Those two are divided only with
    `distributed=True`, or by a trainer. A `sampler` or `batch_sampler` is followed as given.

    Args:
        shuffle: True for a full permutation, or "blocks" to keep locality in data beyond RAM.
        device: "auto", a device, or a list of devices for `shardload.DataParallel`.
        distributed: True, False, or the process group that shares the data.
        seed: by default from `generator`, else from torch's global generator; on rank 0.
        transform: a callable or a list of them, with per-sample meaning, for the first field;
            or a dict of those by field.
        batch_transform: takes and returns the whole batch, on the device.
        cache: "device" keeps shards on the GPU, "none" never does, and "auto" does if they take
            at most 5% of its memory.
        decode: "auto" decodes JPEGs on the GPU; "cpu" forbids it.
        as_dict: batches are dicts by field name.
        read: for shards that are not cached. "direct" has the GPU gather rows from them itself,
            "staged" has threads copy them, and "auto" is direct where that is safe.
        processes: runs steps, a `collate_fn` and data sets that are not ours in this many worker
            processes, which use no /dev/shm and give the same batches for any number.
        bucket: True forms steps from samples of like aspect ratio or length; an array gives a key
            for each sample.

    >>> loader = DataLoader(ds, batch_size=4, shuffle=True)
    >>> [len(y) for x, y in loader]
    [4, 4, 2]

    `state_dict()` says how far an epoch has come, and `load_state_dict(state)` goes on from there:

    >>> for x, y in loader:
    ...     state = loader.state_dict()
    ...     break
    >>> resumed = DataLoader(ds, batch_size=3, shuffle=True)
    >>> resumed.load_state_dict(state)
    >>> [len(y) for x, y in resumed]
    [3, 3]
    """

    #: See `RankBatchSampler`. They exist only with our own order, since Lightning calls them on
    #: any loader that has them.
    state_dict: Callable[[], dict[str, Any]]
    load_state_dict: Callable[[Mapping[str, Any]], None]
    #: For the integrations: it gets each pass's batches, and its steps if the order is ours.
    wrap_pass: Callable[[Iterator[Any], Division | None], Iterator[Any]] | None = None
    #: Likewise: whether each whole pass tells a sampler the next epoch, as their loaders do.
    advances_sampler = False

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
        read: str = "auto",
        processes: int = 0,
        bucket: Any = None,
    ) -> None:
        check_sampling(
            dataset, batch_size, shuffle, sampler, batch_sampler, drop_last, distributed, bucket
        )
        if isinstance(device, list | tuple) and (not device or batch_size is None):
            raise UsageError("A list for device= needs at least one device, and a batch_size.")
        self.dataset = dataset
        self.batch_size = batch_size if batch_sampler is None else None
        self._device, self._batch_transform, self._seed = device, batch_transform, seed
        self._devices: list[torch.device] = []  # of the pass under way
        self._distributed = distributed
        self._epoch = self._sampler_epoch = 0  # where the order is not ours
        self._drawn_seed: int | None = None  # likewise
        self._latest: Pass | None = None
        self._whole: Schedule | None = None  # of the latest pass that a loop ran to its end
        self._watch = Stopwatch()

        source = source_of(dataset)
        self.advances_sampler = isinstance(sampler, RankSamples)  # it never moves by itself
        self._order = given_order(dataset, batch_size, sampler, batch_sampler, seed, distributed)
        if sampler is None and batch_sampler is None and not isinstance(dataset, IterableDataset):
            if distributed is None:
                distributed = only_shards(source)
            # Undivided at first, so that rank 0 offers no seed before the generator's is drawn.
            self._order = RankBatchSampler(
                dataset,
                1 if batch_size is None else batch_size,
                shuffle=shuffle or False,
                drop_last=drop_last,
                seed=seed,
                rank=0,
                world_size=1,
                group=None if isinstance(distributed, bool) else distributed,
                bucket=bucket,
            )
            if distributed is not False:
                self._order.own_order.given_ranks = None, None
            if seed is None and generator:  # now, as a look could move it on one rank
                self._order.own_order.generated = draw_seed(generator)
        if self._order is not None:
            self.state_dict = self._order.state_dict
            self.load_state_dict = self._order.load_state_dict

        torch_arguments = {
            "batch_size": batch_size,
            "sampler": sampler,
            "batch_sampler": batch_sampler,
            "num_workers": whole_number(num_workers, "num_workers", least=0),
            "collate_fn": collate_fn,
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
        request = Request(transform, cache, read, decode, as_dict, torch_arguments, processes)
        pipeline = BatchPipeline(dataset, source, request, self._order is not None)
        if self._order is None:
            self.sampler: Any = pipeline.torch.loader.sampler
            self.batch_sampler: Any = pipeline.torch.loader.batch_sampler
        else:
            self.sampler = self._order.sampler
            self.batch_sampler = None if batch_size is None else self._order
        self._use(pipeline)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` reads this, and it is all that a trainer asks of a loader like ours."""
        if "_pipeline" in self.__dict__:
            _callers.join_trainer(self)
        return type(self)

    def __len__(self) -> int:
        """Batches per epoch; the same on every rank."""
        return len(self._pipeline.torch.loader if self._order is None else self._order)

    def __iter__(self) -> Iterator[Any]:
        if (epochs := self.own_order) and _callers.called_by("transformers", "evaluation_loop"):
            _callers.refuse_plain_evaluation(epochs.ranks().size)
        return PassIterator(self._pass, self.__len__)

    def __getattr__(self, name: str) -> Any:
        if name in ("state_dict", "load_state_dict"):
            raise _NoState(_NOT_OUR_ORDER.format(name))
        # Accelerate's method reads the first. Its bare function reads the other, and is refused.
        if name in ("_is_accelerate_prepared", "num_workers") and _callers.joins_accelerator(self):
            return True
        if "_pipeline" in self.__dict__ and name in self._pipeline.request.torch_arguments:
            if _callers.called_by("accelerate", "skip_first_batches"):
                _callers.refuse_to_be_rebuilt(self._lost_in_torchs_loader())
            return self._pipeline.request.torch_arguments[name]
        if "_pipeline" in self.__dict__ and name in _OURS_ASSIGNABLE:
            return getattr(self._pipeline.request, name)
        if name == "batch_transform":
            return self._batch_transform
        raise AttributeError(f"'DataLoader' object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        """As with torch's loader, some arguments can be assigned later, and the others say so."""
        if "_pipeline" not in self.__dict__:
            return super().__setattr__(name, value)
        request, plain = self._pipeline.request, type(self) is DataLoader
        if name in _FIXED or (plain and name in _OURS_FIXED):
            raise UsageError(f"{name} cannot change once a loader is made. Make another.")
        if name in request.torch_arguments:
            self._rebuild(request.with_arguments(**{name: value}), source_of(self.dataset))
        elif plain and name in _OURS_ASSIGNABLE:
            self._rebuild(replace(request, **{name: value}), source_of(self.dataset))
        elif plain and name == "batch_transform":
            self._batch_transform = value
            self._use(self._pipeline)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": None, "_whole": None, "_devices": [], "wrap_pass": None}

    @property
    def device(self) -> torch.device:
        """Where batches arrive; with a list of devices, the first.

        >>> model = torch.nn.Linear(2, 2).to(DataLoader(ds, 4).device)
        """
        return (self._devices or find_devices(self._device))[0]

    @property
    def num_samples(self) -> int:
        """This rank's samples in a whole pass.

        >>> DataLoader(ds, 4, drop_last=True).num_samples
        8
        """
        if self._order is not None:
            return len(self._order.sampler)
        if self.batch_size is None and self.batch_sampler is not None:
            return sum(len(batch) for batch in self.batch_sampler)
        size = len(self.dataset if isinstance(self.dataset, IterableDataset) else self.sampler)  # type: ignore[arg-type]
        return size - size % (self.batch_size or 1) if self.drop_last else size

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch, and tell a sampler or data set that has `set_epoch`.

        The epoch decides the order and the random draws. Without this, each pass is a new one.

        >>> loader = DataLoader(ds, 4, shuffle=True)
        >>> loader.set_epoch(5)
        >>> loader.state_dict()["epoch"]
        5
        """
        self._epoch = whole_number(epoch, "epoch", least=0)
        self._tell_samplers(self._epoch)

    def gather(self, outputs: Any) -> Any:
        """All ranks' outputs of the latest pass, in data set order and each once.

        Every rank calls this with its own outputs, one per sample in the order of its batches:
        one tensor, or a list of objects. Tensors inside a list come back on the CPU.

        >>> loader = DataLoader(ds, 4, shuffle=True)
        >>> ages = torch.cat([x[:, 0] for x, y in loader])
        >>> loader.gather(ages)[:3].tolist()
        [20.0, 21.0, 22.0]
        """
        if not (epochs := self.own_order):
            raise UsageError(_NOT_OUR_ORDER.format("gather"))
        return gather(epochs, self._latest, outputs, self.device)

    def store(self, function: Callable[[Any], Any], out: str | os.PathLike[str]) -> Dataset:
        """Store `function(batch)` for every sample as shards in data set order, and open them.

        Every rank calls this. It makes a pass of its own, without gradients, whatever the loader's
        order and state. A tensor or a list becomes the field `x`, and a dict its keys.

        >>> sums = DataLoader(ds, 4).store(lambda batch: batch[0].sum(1), "sums.shards")
        >>> ds.with_fields(total=sums)[1]
        (tensor([21.0000,  1.5000]), tensor(1), tensor(22.5000))
        """
        from shardload._api.outputs import Destination

        if not (epochs := self.own_order):
            raise UsageError(_NOT_OUR_ORDER.format("store"))
        if isinstance(self.dataset, Mixture) or not self._pipeline.request.batched:
            raise UsageError("store needs a batch_size, and no mixture. Give each part a loader.")
        destination = Destination(out, source_of(self.dataset))
        store(epochs, self.following, function, destination, self.device)
        return destination.opened()

    def describe(self) -> str:
        """A few lines on how batches are made: the route and why, each step, threads, memory.

        >>> print(DataLoader(ds, 4, device="cpu").describe())
        rank:       undivided, with all 10 samples
        device:     cpu
        ...
        """
        ranks = epochs.ranks() if (epochs := self.own_order) else None
        devices = self._devices or find_devices(self._device)
        self._follow_assigned_transform(source_of(self.dataset))
        return describe(self._pipeline, self.dataset, ranks, devices)

    def timing(self) -> Timing:
        """How fast the latest pass went on this rank.

        It has `.samples_per_second`, and `.waiting`: the share of the time, from 0 to 1, that the
        loop waited for batches. `.steps` has the seconds of each stage: reading, decoding, each
        transform, collating, copying and `batch_transform`.

        >>> loader = DataLoader(ds, 4)
        >>> for x, y in loader:
        ...     pass
        >>> list(loader.timing().steps)
        ['reading']
        >>> print(f"Waited for data {loader.timing().waiting:.0%} of the time")
        Waited for data ...% of the time
        """
        watch, samples = self._watch, self._watch.samples
        if not watch.steps:
            return Timing(0.0, 0.0, {})
        if self._latest:
            division, rank = self._latest.schedule.division, self._latest.schedule.rank
            samples = len(range(rank, division.dealt_before(watch.steps), division.ranks))
        seconds = watch.latest - watch.started
        return Timing(samples / seconds, watch.waited / seconds, watch.laps.seconds())

    @property
    def own_order(self) -> Epochs | None:
        """For the integrations: the epochs, if the order is ours."""
        return None if self._order is None else self._order.own_order

    def suggest_device(self, device: torch.device | str) -> None:
        """For the integrations: a framework's choice takes the place of "auto"."""
        if self._device in ("auto", None):
            self._device = device

    def divide_for(self, trainer: str, rank: int, ranks: int, streams: bool = False) -> None:
        """For the integrations: this trainer would divide torch's loader so, perhaps any stream."""
        epochs, given = self.own_order, self._pipeline.request.torch_arguments
        sampler = given["sampler"] if given["batch_sampler"] is None else given["batch_sampler"]
        if self._distributed is False or world().size == 1:
            return
        if sampler is None and epochs:
            epochs.divide_as(Ranks(rank, ranks))
        elif ranks > 1 and (streams if sampler is None else not divides(sampler)):
            what = type(self.dataset if sampler is None else sampler).__name__
            remedy = "Use shuffle=, or batch_sampler=shardload.RankBatchSampler(...) for weights."
            raise UsageError(
                f"{trainer} would divide torch's loader among {ranks} ranks, but this one follows"
                f" its {what} as given, so they may all get the same samples."
                f" {'Convert it to shards.' if sampler is None else remedy} If each rank has its"
                " own samples already, pass distributed=False."
            )

    def following(self, batch_sampler: Iterable[list[int]]) -> DataLoader[T_co]:
        """For the integrations: a loader that is the same, except that it follows this."""
        if isinstance(self.dataset, Mixture):
            raise UsageError("A mixture has no pass over each sample. Give each part a loader.")
        request = self._pipeline.request.with_arguments(
            batch_size=1, drop_last=False, batch_sampler=batch_sampler
        )
        pipeline = BatchPipeline(self.dataset, source_of(self.dataset), request, our_order=False)
        own = vars(other := copy(self))
        own.update(_pipeline=pipeline, _order=None, _distributed=False, _watch=Stopwatch())
        own.update(sampler=pipeline.torch.loader.sampler, batch_sampler=batch_sampler)
        own.update(batch_size=None)
        del own["state_dict"], own["load_state_dict"]
        return other

    def _pass(self, watch: Stopwatch) -> Generator[Any, None, None]:
        # Found anew, since an earlier pass may have been a peek before `set_device`.
        devices = self._devices = find_devices(self._device)
        if len(devices) > 1 and self.collate_fn is collate.flat:
            raise UsageError(ONE_ROW)
        try:
            if epochs := self.own_order:
                yield from self._pass_in_our_order(epochs, watch, devices)
            else:
                with closing(self._pass_as_sampled(watch, devices)) as batches:
                    yield from self.wrap_pass(batches, None) if self.wrap_pass else batches
        finally:
            if self._devices is devices:
                self.__dict__["_devices"] = []

    def _pass_in_our_order(
        self, epochs: Epochs, watch: Stopwatch, devices: list[torch.device]
    ) -> Iterator[Any]:
        if epochs.dataset is self.dataset:  # first, since new steps may need a seed
            self._follow_assigned_transform(epochs.source)
        earlier, self._watch = (self._latest, self._watch), watch
        current = self._latest = epochs.begin(len(devices))
        source = epochs.source if epochs.dataset is self.dataset else source_of(self.dataset)
        self._follow_assigned_transform(source)
        key = derive("draws", current.seed, current.ticket.epoch)
        division = current.schedule.division
        finish = self._finisher(
            devices,
            epochs.seed is not None,
            lambda step: (key, current.schedule.rank, division.start + division.dealt_before(step)),
        )
        steps = self._pipeline.batches(source, current.schedule, key, devices, watch.laps)
        try:
            with closing(steps):
                batches = epochs.counted(current, (finish(step) for step in steps))
                yield from self.wrap_pass(batches, division) if self.wrap_pass else batches
            self._whole = current.schedule
            if self._latest and self._latest is not current:
                self._latest.rival = current.schedule
        finally:
            if current.schedule.steps == 1 and self._whole is not current.schedule:
                current.rival = self._whole  # it may have been a look
            peeked = current.delivered == 1 < current.schedule.steps
            if peeked and self._latest is current and earlier[0]:
                # Not through `__setattr__`, whose globals may be gone if this runs at exit.
                self.__dict__["_latest"], self.__dict__["_watch"] = earlier

    def _pass_as_sampled(
        self, watch: Stopwatch, devices: list[torch.device]
    ) -> Generator[Any, None, None]:
        self._watch = watch
        self._follow_assigned_transform(source := source_of(self.dataset))
        if self._seed is None and self._drawn_seed is None and self._draws:
            self._drawn_seed = draw_seed(self.generator)
        key = derive("draws", self._seed or self._drawn_seed or 0, self._epoch, world().rank)
        finish = self._finisher(devices, self._seed is not None, lambda step: (key, step))
        self._epoch += 1
        with closing(self._pipeline.batches(source, None, key, devices, watch.laps)) as steps:
            for step in steps:
                watch.samples += sum(map(self._samples_in, step))
                yield finish(step)
        if self.advances_sampler:  # only now, so that a look or the user's own call does no harm
            self._tell_samplers(self._sampler_epoch + 1)

    def _tell_samplers(self, epoch: int) -> None:
        self._sampler_epoch = epoch
        samplers = (self.batch_sampler, self.sampler, getattr(self.batch_sampler, "sampler", None))
        for each in {id(each): each for each in (*samplers, self.dataset)}.values():
            if each is not None and hasattr(each, "set_epoch"):
                each.set_epoch(epoch)

    def _follow_assigned_transform(self, source: Source) -> None:
        if self._pipeline.is_outdated(self.dataset, source):
            self._rebuild(self._pipeline.request, source)

    def _rebuild(self, request: Request, source: Source) -> None:
        self._use(BatchPipeline(self.dataset, source, request, self._order is not None))

    def _use(self, pipeline: BatchPipeline) -> None:
        self._pipeline = pipeline
        if epochs := self.own_order:
            epochs.draws |= self._draws
            epochs.offer_seed()

    @property
    def _draws(self) -> bool:
        """Whether anything takes its random numbers from the seed."""
        return self._pipeline.draws or bool(
            self._batch_transform and self._pipeline.request.processes
        )

    def _samples_in(self, batch: Any) -> int:
        if not self._pipeline.request.batched:
            return 1
        first = next(iter(fields_of(batch)[0]), None)
        if isinstance(first, list | tuple) or (isinstance(first, torch.Tensor) and first.ndim):
            return sample_count(first)
        return self.batch_size or 1

    def _finisher(
        self, devices: list[torch.device], has_seed: bool, place: Callable[[int], tuple[int, ...]]
    ) -> Callable[[list[Any]], Any]:
        """From a step's parts to its batch. `place` tells a step from all others, for its draws."""
        function, steps, laps = self._batch_transform, count(), self._watch.laps
        several = isinstance(self._device, list | tuple)
        joined = (lambda parts: per_device(parts, devices[0])) if several else itemgetter(0)
        if not function:
            return joined

        def transformed(part: Any, device: torch.device) -> Any:
            # "cuda" in the user's code then means the part's GPU.
            with gpus.selected(device), laps.timing("batch_transform"):
                return function(part)

        def finish(parts: list[Any]) -> Any:
            return joined([transformed(*pair) for pair in zip(parts, devices, strict=False)])

        if not (has_seed or self._pipeline.request.processes):
            return finish
        seeded = Seeded(finish, devices)
        return lambda parts: (
            seeded(parts, derive("batch", *place(next(steps)))) if seeded.draws else finish(parts)
        )

    def _lost_in_torchs_loader(self) -> list[str]:
        """What one that is made from this loader's attributes would silently do otherwise."""
        request, epochs = self._pipeline.request, self.own_order
        lost = {
            "ignore transform=": request.transform is not None,
            "ignore batch_transform=": self._batch_transform is not None,
            "ignore as_dict=": request.as_dict,
            "undo prepare": self.wrap_pass and _callers.accumulates(),
            "ignore the list of devices": isinstance(self._device, list | tuple),
            "skip again what the loaded state skips": epochs and epochs.upcoming().division.start,
        }
        return [what for what, applies in lost.items() if applies]
