"""From a data set to each device's batch: by our threads where possible, else torch's loader."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Any

import torch
from torch.utils.data import default_collate, default_convert

from shardload import collate
from shardload._errors import UsageError
from shardload._loading import delegated
from shardload._loading.dataset import Dataset, as_samples
from shardload._loading.rows import leaves_of, rows_of
from shardload._loading.runs import Runs, SampledRuns, ScheduledRuns
from shardload._loading.threaded import ThreadedReader
from shardload._loading.transfer import CPU
from shardload._order.schedule import Schedule
from shardload.transforms._base import Transform
from shardload.transforms._pipeline import Pipeline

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
        arguments: dict[str, Any],
        collate_fn: Callable[[Any], Any] | None,
        transform: Any,
        cache: str,
        decode: str,
        as_dict: bool,
    ) -> None:
        self.dataset, self.arguments, self.cache, self.decode = dataset, arguments, cache, decode
        self.batched = arguments["batch_size"] is not None
        leaves = leaves_of(dataset)
        shards = [leaf for leaf in leaves if isinstance(leaf, Dataset)]
        self.in_threads = self.batched and rows_of(dataset) is not None
        self.collate_fn = collate_fn
        self.container: Callable[[Any], Any] = tuple if shards else list  # torch gives lists
        self.names = shards[0].field_names if as_dict and shards else None
        if as_dict and not shards:
            raise UsageError(
                "as_dict=True needs the field names that only a shardload Dataset has."
            )
        self.samples_delivered = 0
        self._reader: ThreadedReader | None = None

        passed: dict[str, Any] = dict(arguments, collate_fn=collate_fn)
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
            self.pipeline = Pipeline(transform)
        self.draws = bool(self.pipeline.steps)
        self.torch_loader = torch.utils.data.DataLoader(dataset, **passed)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_reader": None}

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
        # The user's own collate_fn expects samples on the CPU, as torch would give them.
        ours = self.collate_fn in (
            None,
            default_collate,
            collate.stack,
            collate.lists,
            collate.padded,
        )
        if self._reader is None:
            rows = rows_of(self.dataset)
            assert rows is not None
            pin = self.arguments["pin_memory"] and torch.cuda.is_available() and ours
            homes = devices if ours else [CPU] * len(devices)
            reader = ThreadedReader(rows, homes, self.pipeline, self.cache, self.decode, pin)
            self._reader = reader if reader.caches else None  # else follow changes to the data set
        else:
            reader = self._reader
        runs: Runs = (
            ScheduledRuns(schedule)
            if schedule
            else SampledRuns(self.torch_loader.batch_sampler or (), len(self.dataset), len(devices))
        )
        with closing(reader.steps(runs, key, self.arguments["num_workers"])) as steps:
            if self.collate_fn is None and self.container is tuple:
                yield from steps
            elif ours:
                yield from self._collated(steps)
            else:
                yield from delegated.moved_ahead(self._collated(steps), devices)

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
