"""A pass through torch's own DataLoader, for data sets that may not be thread-safe."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch

from shardload._loading.parallel import as_field, split_by_sample
from shardload._loading.transfer import copy_ahead
from shardload._nested import map_tensors
from shardload._order.schedule import Schedule
from shardload.transforms._base import Draws
from shardload.transforms._pipeline import Pipeline


class ScheduledIndices:
    """Gives torch's loader the indices of whichever pass of ours is starting."""

    def __init__(self, batched: bool) -> None:
        self.batched = batched
        self.schedule: Schedule | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"batched": self.batched, "schedule": None}

    def __iter__(self) -> Iterator[Any]:
        assert self.schedule
        return (
            self.schedule.batches()
            if self.batched
            else chain.from_iterable(self.schedule.batches())
        )


@dataclass(frozen=True)
class TransformThenCollate:
    """Runs the user's own transforms on each sample in torch's workers, as a data set would."""

    steps: list[Callable[..., Any]]
    collate: Callable[[Any], Any]
    batched: bool

    def __call__(self, samples: Any) -> Any:
        return self.collate([self._one(s) for s in samples] if self.batched else self._one(samples))

    def _one(self, sample: Any) -> Any:
        columns, rebuild = fields_of(sample)
        for step in self.steps:
            columns[0] = step(columns[0])
        return rebuild(columns)


def moved_ahead(
    steps: Iterable[list[Any]], devices: list[torch.device]
) -> Generator[list[Any], None, None]:
    """Each step's parts on their devices. A GPU's copy runs while the step before it is used."""
    ahead = any(device.type == "cuda" for device in devices)
    waiting = None
    for step in steps:
        started = [copy_ahead(part, device) for part, device in zip(step, devices, strict=False)]
        if not ahead:
            yield [receive() for receive in started]
            continue
        if waiting:
            yield [receive() for receive in waiting]
        waiting = started
    if waiting:
        yield [receive() for receive in waiting]


def in_parts(batches: Iterable[Any], devices: int) -> Iterator[list[Any]]:
    for batch in batches:
        if devices == 1:
            yield [batch]
            continue
        columns, rebuild = fields_of(batch)
        yield [
            rebuild(list(part))
            for part in split_by_sample(tuple(map(as_field, columns)), devices)[0]
        ]


def transformed(
    steps: Iterable[list[Any]],
    pipeline: Pipeline,
    key: int,
    schedule: Schedule | None,
    batched: bool,
) -> Iterator[list[Any]]:
    """Our transforms on batches that torch made."""
    done = 0
    for number, step in enumerate(steps):
        known, parts = schedule.run(number, number + 1).positions if schedule else None, []
        for part in step:
            columns, rebuild = fields_of(part)
            # The transforms may write in place, and the tensors may be the data set's own.
            changed = 2 if pipeline.paired else 1
            data = [c if batched else _as_batch(c) for c in columns[:changed]]
            data = map_tensors(torch.clone, data)
            count = len(data[0])
            positions = np.arange(done, done := done + count)
            if known is not None and len(known) >= count:
                positions, known = known[:count], known[count:]
            draws = Draws(key, positions)
            data = pipeline.rest(pipeline.ahead(data, draws), draws)
            parts.append(rebuild([*(c if batched else c[0] for c in data), *columns[changed:]]))
        yield parts


def fields_of(item: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """A sample's or batch's fields, and the function that makes its like from new ones."""
    if isinstance(item, Mapping):
        return list(item.values()), lambda fields: dict(zip(item, fields, strict=True))
    if isinstance(item, tuple) and hasattr(item, "_fields"):
        return list(item), lambda fields: type(item)(*fields)
    if isinstance(item, tuple | list):
        return list(item), type(item)
    return [item], lambda fields: fields[0]


def _as_batch(sample: Any) -> Any:
    return sample[None] if isinstance(sample, torch.Tensor) else [sample]
