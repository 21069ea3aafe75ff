"""Reading rows that are in RAM and stay on the CPU, in the loop's thread and just as they are due.

A batch that threads make ahead has left the processor's cache by its turn. Writing it to RAM and
reading it back then costs more than making it does, and the same cores have to train.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from shardload._base.threads import may_be_forked
from shardload._device import gpus
from shardload._device.dense import read_piecewise
from shardload._device.gpus import CPU
from shardload._device.laps import Laps
from shardload._loader.fetch.base import Fetched
from shardload._loader.fetch.plan import Plan
from shardload._loader.request import Request
from shardload._order.schedule import Run
from shardload._views.parts import Values, cut
from shardload._views.shards import Shards

PIECE_BYTES = 1 << 23  # are copied at once by up to four cores, or else one batch
_RUN_SAMPLES, _RUN_BYTES = 1 << 16, 1 << 29  # are looked up at once


def suits(plan: Plan, request: Request, devices: list[torch.device]) -> bool:
    """Threads are better where they work while an accelerator does, and safer after a fork."""
    asked = request.torch_arguments["num_workers"] or request.torch_arguments["pin_memory"]
    alone = plan.only_copies and devices == [CPU] and request.collates_on_device
    return alone and not (asked or gpus.opened() or may_be_forked())


def most_steps(plan: Plan, run: Run) -> int:
    """For the next run, if its batches are like this one's."""
    return max(1, min(_RUN_SAMPLES, _RUN_BYTES // _sample_bytes(plan)) // int(run.sizes.max()))


def steps_of(plan: Plan, run: Run, laps: Laps) -> Fetched:
    sizes = run.sizes[:, 0].tolist()
    most = PIECE_BYTES * min(max(1, torch.get_num_threads() // 4), 4)
    count = max(1, most // (max(sizes) * _sample_bytes(plan)))
    groups = [sizes[start : start + count] for start in range(0, len(sizes), count)]
    edges = np.cumsum([0, *map(sum, groups)]).tolist()
    pieces = _pieces(plan, run.indices, [*map(slice, edges, edges[1:])])
    for own in groups:
        # As in a thread: the batches may outlast the caller's blocks.
        with torch.inference_mode(False), laps.timing("reading"):
            columns = [cut(column, own) for column in next(pieces)]
        for fields in zip(*columns, strict=True):
            yield [fields], None


def _pieces(plan: Plan, indices: np.ndarray, pieces: Sequence[slice]) -> Iterator[list[Values]]:
    source, to = plan.source.simplest(), plan.transfer(CPU)
    if isinstance(source, Shards) and source.reader.keeps_maps and not source.picks_columns:
        yield from map(list, read_piecewise(source.view, source.fields, indices, pieces, to))
    else:
        yield from (source.read(indices[piece], to) for piece in pieces)


def _sample_bytes(plan: Plan) -> int:
    types = [part.dtype for part in plan.source.parts]
    types[0] = plan.tilewise.dtype if plan.tilewise else types[0]
    pairs = zip(plan.source.parts, types, strict=True)
    return max(1, sum(math.prod(x.shape or ()) * kind.itemsize for x, kind in pairs if kind))
