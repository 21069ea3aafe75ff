"""From a data set to each device's batch: by our threads where possible, else torch's loader."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Any

import torch
from torch.utils.data import default_collate, default_convert

from shardload import collate
from shardload._errors import UsageError, warn
from shardload._loading import delegated
from shardload._loading.dataset import Dataset, as_samples
from shardload._loading.rows import identity_of, leaves_of, rows_of
from shardload._loading.runs import Runs, SampledRuns, ScheduledRuns
from shardload._loading.threaded import ThreadedReader
from shardload._loading.transfer import CPU
from shardload._order.schedule import Schedule
from shardload.transforms._base import Transform
from shardload.transforms._pipeline import Pipeline

_ON_DEVICE = (None, default_collate, collate.stack, collate.lists, collate.padded)
_WORKER_ARGUMENTS = (
    "num_workers",
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


class Reading:
    def __init__(
        self,
        dataset: Any,
        our_order: bool,
        transform: Any,
        cache: str,
        decode: str,
        as_dict: bool,
        arguments: dict[str, Any],
    ) -> None:
        self.dataset, self.arguments, self.cache, self.decode = dataset, arguments, cache, decode
        self.batched = arguments["batch_size"] is not None
        leaves = leaves_of(dataset)
        shards = [leaf for leaf in leaves if isinstance(leaf, Dataset)]
        self.in_threads = self.batched and rows_of(dataset) is not None
        self.collate_fn = collate_fn = arguments["collate_fn"]
        # Any other collate_fn expects samples on the CPU, as torch would give them.
        self.collates_on_device = collate_fn in _ON_DEVICE
        if cache == "device" and not (self.in_threads and shards and self.collates_on_device):
            raise UsageError(
                'cache="device" is for shards read in batches, without a collate_fn of your own.'
                " Leave it out; batch_transform= can change a batch on the device."
            )
        self.container: Callable[[Any], Any] = tuple if shards else list  # torch gives lists
        self.names = shards[0].field_names if as_dict and shards else None
        if as_dict and not shards:
            raise UsageError(
                "as_dict=True needs the field names that only a shardload Dataset has."
            )
        self.samples_delivered = 0
        self._cached: tuple[str, ThreadedReader] | None = None
        self._step_bytes = 0.0
        _warn_of_unlike_codes(shards)

        passed = dict(arguments)
        if self.in_threads or len(shards) == len(leaves):  # shards never start processes
            passed = {key: passed[key] for key in passed if key not in _WORKER_ARGUMENTS}
        self._indices = delegated.ScheduledIndices(self.batched)
        if our_order:
            passed.update(batch_size=1 if self.batched else None, drop_last=False, in_order=True)
            passed["batch_sampler" if self.batched else "sampler"] = self._indices
        foreign = transform is not None and not shards and not self.in_threads
        steps = list(transform) if isinstance(transform, list | tuple) else [transform]
        if foreign and not any(map(_holds_ours, steps)):
            then = collate_fn or (default_collate if self.batched else default_convert)
            passed["collate_fn"] = delegated.TransformThenCollate(steps, then, self.batched)
            transform = None
        if shards and (samples := shards[0]._samples).paired:
            self.pipeline = Pipeline(transform, True, samples.keypoint_names)
        else:
            self.pipeline = Pipeline(
                transform,
                may_have_nan=any(map(_may_have_nan, leaves)) or not self.collates_on_device,
            )
        self.draws = bool(self.pipeline.steps)
        self.torch_loader = torch.utils.data.DataLoader(dataset, **passed)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cached": None}

    def steps(
        self, schedule: Schedule | None, key: int, devices: list[torch.device]
    ) -> Generator[list[Any], None, None]:
        """For each step, the batch of each device. Without a schedule, as the samplers say."""
        read = self._through_threads if self.in_threads else self._through_torch
        self.samples_delivered = 0
        with closing(read(schedule, key, devices)) as steps:
            for parts in steps:
                if schedule is None:
                    self.samples_delivered += sum(map(self._count, parts))
                yield [self._named(part) for part in parts] if self.names else parts

    def _through_threads(
        self, schedule: Schedule | None, key: int, devices: list[torch.device]
    ) -> Generator[list[Any], None, None]:
        reader = self._reader(devices)
        runs: Runs = (
            ScheduledRuns(schedule)
            if schedule
            else SampledRuns(self.torch_loader.batch_sampler or (), len(self.dataset), len(devices))
        )
        with closing(reader.steps(runs, key, self.arguments["num_workers"])) as steps:
            if self.collate_fn is None and self.container is tuple:
                yield from steps
            elif self.collates_on_device:
                yield from self._collated(steps)
            else:
                yield from delegated.moved_ahead(self._collated(steps), devices)
        self._step_bytes = reader.step_bytes

    def _reader(self, devices: list[torch.device]) -> ThreadedReader:
        """A new one follows changes to a `Subset`; one with a cache is kept until there are any."""
        if self._cached and self._cached[0] == identity_of(self.dataset):
            return self._cached[1]
        self._cached, rows, direct = None, rows_of(self.dataset), self.collates_on_device
        assert rows is not None
        pin = self.arguments["pin_memory"] and torch.cuda.is_available() and direct
        homes = devices if direct else [CPU] * len(devices)
        reader = ThreadedReader(
            rows, homes, self.pipeline, self.cache, self.decode, pin, self._step_bytes
        )
        if reader.caches:
            self._cached = identity_of(self.dataset), reader
        return reader

    def _collated(self, steps: Iterable[list[tuple[Any, ...]]]) -> Iterator[list[Any]]:
        for step in steps:
            yield [self._collate(part) for part in step]

    def _collate(self, columns: tuple[Any, ...]) -> Any:
        if self.collate_fn is None:
            return self.container(columns)
        if self.collate_fn in (default_collate, collate.stack, collate.padded) and all(
            isinstance(column, torch.Tensor) for column in columns
        ):
            return list(columns) if self.collate_fn is default_collate else columns
        return self.collate_fn(as_samples(columns))

    def _through_torch(
        self, schedule: Schedule | None, key: int, devices: list[torch.device]
    ) -> Generator[list[Any], None, None]:
        self._indices.schedule = schedule
        steps: Iterable[list[Any]] = delegated.in_parts(self.torch_loader, len(devices))
        steps = delegated.moved_ahead(steps, devices)
        if self.pipeline.steps:
            steps = delegated.transformed(steps, self.pipeline, key, schedule, self.batched)
        yield from steps

    def _named(self, batch: Any) -> Any:
        assert self.names
        if not isinstance(batch, tuple | list) or len(batch) != len(self.names):
            raise UsageError(f"as_dict=True needs collate_fn to keep the fields {self.names}.")
        return dict(zip(self.names, batch, strict=True))

    def _count(self, batch: Any) -> int:
        first = next(iter(delegated.fields_of(batch)[0]), None)
        if not self.batched:
            return 1
        countable = (
            first.ndim if isinstance(first, torch.Tensor) else isinstance(first, list | tuple)
        )
        return len(first) if countable else self.arguments["batch_size"]  # type: ignore[arg-type]


def _holds_ours(step: Any) -> bool:
    return isinstance(step, Transform) or any(map(_holds_ours, getattr(step, "transforms", ())))


def _warn_of_unlike_codes(shards: list[Dataset]) -> None:
    for other in shards[1:]:
        for ours, theirs in zip(shards[0]._samples.fields, other._samples.fields, strict=False):
            for what in ("classes", "categories", "columns"):
                one, two = getattr(ours, what), getattr(theirs, what)
                if one and two and one != two:
                    warn(
                        f"The joined data sets differ in the {what} of field {ours.name!r}, so its"
                        " values mean different things. Convert them together, or with --like."
                    )


def _may_have_nan(dataset: Any) -> bool:
    """In its first field. The manifest's statistics can spare `Standardize` a pass."""
    if type(dataset) is not Dataset:
        return True
    stats = dataset._view.reader.split.stats.get(dataset.field_names[0])
    return stats is None or bool(stats.missing.any())
