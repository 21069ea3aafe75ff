"""What happens to one run, in order: it is shared out, read, transformed, cut and handed over."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from shardload._data.values import Values, cut, in_pieces
from shardload._device.streams import Stream, current_stream_ids, keep_for_current_stream
from shardload._device.transfer import Transfer
from shardload._engine.plan import Plan
from shardload._nested import tensors_in
from shardload._order.schedule import Run
from shardload._turns import out_of_turn
from shardload.transforms._base import Draws

_MEASURED_SAMPLES = 16
_PHOTO_BYTES = 1 << 20  # about, once it is decoded
_INDEX_BYTES = 512  # the least that a row counts for, as finding it takes memory too

#: For each device that has samples in the step, its fields.
Step: TypeAlias = list[tuple[Any, ...]]


@dataclass
class Share:
    """One device's samples of a run."""

    to: Transfer
    indices: np.ndarray
    draws: Draws
    sizes: list[int]  # in each step
    columns: list[Values] = field(default_factory=list)
    read_bytes: int = 0
    bytes: int = 0  # the most that they have taken


def shared_out(plan: Plan, run: Run, key: int) -> list[Share]:
    shares, (steps, devices) = [], run.sizes.shape
    for number, device in enumerate(plan.read_to):
        mine: slice | np.ndarray = slice(None)
        if devices > 1:
            mine = np.repeat(np.tile(np.arange(devices) == number, steps), run.sizes.ravel())
        if len(indices := run.indices[mine]):
            draws, sizes = Draws(key, run.positions[mine]), run.sizes[:, number].tolist()
            shares.append(Share(plan.transfer(device), indices, draws, sizes))
    return shares


def read(plan: Plan, share: Share) -> None:
    if plan.scales_photos:
        share.columns = _scaled_few_by_few(plan, share)
    else:
        share.columns = plan.source.read(share.indices, share.to)
    share.bytes = share.read_bytes = max(_bytes(share.columns), _INDEX_BYTES * len(share.indices))


def transform(plan: Plan, share: Share) -> None:
    if plan.steps_while_reading < plan.pipeline.batched:
        done = plan.steps_while_reading
        with out_of_turn(share.to.device.type == "cpu"):
            share.columns = plan.pipeline.ahead(share.columns, share.draws, done)
        share.bytes = max(share.bytes, _bytes(share.columns))


def cut_into_steps(shares: Sequence[Share]) -> list[Step]:
    steps: list[Step] = [[] for _ in shares[0].sizes]
    for share in shares:
        parts = zip(*(cut(column, share.sizes) for column in share.columns), strict=True)
        for step, part, size in zip(steps, parts, share.sizes, strict=True):
            if size:
                step.append(part)
    return steps


def handed_over(
    plan: Plan, shares: Sequence[Share], steps: list[Step], unfinished: Sequence[Stream] = ()
) -> Iterator[Step]:
    """In the loop's thread, and safe on whichever stream is current as each step is taken."""
    on_gpus = [share.to.device for share in shares if share.to.device.type == "cuda"]
    streams: list[int] = []
    rest = _draws_by_step(shares) if plan.pipeline.has_rest else None
    for step in steps:
        if on_gpus and streams != (streams := current_stream_ids(on_gpus)):
            keep_for_current_stream([share.columns for share in shares], unfinished)
        if rest:
            pairs = zip(step, next(rest), strict=True)
            step = [tuple(plan.pipeline.rest(list(part), draws)) for part, draws in pairs]
        yield step


def _scaled_few_by_few(plan: Plan, share: Share) -> list[Values]:
    """A whole run's masks, or photos that are no plain JPEGs, would take hundreds of megabytes."""

    def scaled(few: np.ndarray) -> list[Values]:
        columns = plan.source.read(share.indices[few], share.to)
        return plan.pipeline.apply(range(1), columns, share.draws.of(few))

    with out_of_turn():
        return in_pieces(scaled, np.arange(len(share.indices)), _PHOTO_BYTES, share.to.device)


def _draws_by_step(shares: Sequence[Share]) -> Iterator[list[Draws]]:
    pieces = [np.split(share.draws.positions, np.cumsum(share.sizes)[:-1]) for share in shares]
    for step in zip(*pieces, strict=True):
        yield [Draws(shares[0].draws.key, positions) for positions in step if len(positions)]


def _bytes(columns: list[Values]) -> int:
    """A long list is judged by some of its samples."""
    total = 0
    for values in columns:
        stride = 1 + len(values) // _MEASURED_SAMPLES if isinstance(values, list) else 1
        some = values if stride == 1 else values[::stride]
        total += sum(tensor.nbytes for tensor in tensors_in(some)) * stride
    return total
