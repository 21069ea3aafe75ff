"""A pass's route and where each stage runs, all decided before anything is read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import get_args

import torch

from shardload import collate
from shardload._codecs.registry import Cost
from shardload._device import gpus
from shardload._device.kernels.compiling import can_compile
from shardload._device.transfer import Tilewise, Transfer
from shardload._loader.fetch.base import divided_at
from shardload._loader.fetch.budget import SCALED_RUN_BYTES, Budget, budget_for
from shardload._loader.fetch.routes import Route
from shardload._loader.request import Request
from shardload._store.reader import SplitReader
from shardload._views.shards import Shards, as_stored, shards_read
from shardload._views.source import Source, joined_as
from shardload.transforms._pipeline import Pipeline


@dataclass(frozen=True)
class Plan:
    source: Source
    route: Route
    #: For each part of a step, where it is read and transformed.
    read_to: list[torch.device]
    decode: str
    pin: bool
    pipeline: Pipeline
    #: The first transforms, if they are done while the rows are copied, and their number.
    tilewise: Tilewise | None
    steps_while_reading: int
    #: Whether the host only copies rows, and does all steps on the way.
    only_copies: bool
    #: Of the threads that stage rows: for good, or until the route is ready.
    budget: Budget
    gpu_memory: int  # of the smallest, or 0
    #: Whether the user asked for the direct route, so that no batch may come by another.
    demanded: bool
    #: Whether the first step decodes photos as it scales them. Beside masks, the CPU does that
    #: while reading.
    scales_photos: bool
    work: Cost
    #: For `collate.flat`, the part with the positions in packs, whose bounds a run finds at once.
    positions: int | None

    @cached_property
    def reached(self) -> set[Source]:
        """What a device must have within reach, to need no threads. Added arrays are just sent."""
        return {*self.source.leaves(), *shards_read(self.source)}

    @cached_property
    def readers(self) -> set[SplitReader]:
        return {each.reader for each in shards_read(self.source)}

    def transfer(self, device: torch.device) -> Transfer:
        how = self.decode, self.pin, self.route.ready_on(device), self.tilewise
        return Transfer(
            device, *how, self.scales_photos, self.budget.threads * self.budget.cores_each
        )


def make_plan(
    request: Request, source: Source, pipeline: Pipeline, read_to: list[torch.device], route: Route
) -> Plan:
    shards = shards_read(source)
    gpu_memory = min(filter(None, map(gpus.memory_of, read_to)), default=0)
    on_host = set(read_to) == {gpus.CPU} and route.name == "staged"
    arguments = request.torch_arguments
    work = _work(shards, bool(gpu_memory) and request.decode == "auto")
    budget = budget_for(arguments["num_workers"], gpu_memory, work)
    scales = (on_host or work == "jpegs") and _scales_all_photos(pipeline, source, on_host)
    if scales and not on_host:  # runs of bytes are four times as long, and the host works per run
        pipeline = divided_at(pipeline, pipeline.before_floats)
        budget = replace(budget, run_bytes=min(budget.run_bytes, SCALED_RUN_BYTES))
    has_followers = any(part.follows_picture for part in pipeline.roles)
    tilewise, done = None, int(scales and on_host and has_followers)
    if on_host and as_stored(source):
        tilewise, done = pipeline.while_reading()
    return Plan(
        source,
        route,
        read_to,
        request.decode,
        arguments["pin_memory"] and request.collates_on_device and gpus.available(),
        pipeline,
        tilewise,
        done,
        on_host and work == "dense" and done == len(pipeline.steps),
        _within_remote_cache(budget, shards),
        gpu_memory,
        route.name == request.read == "direct",
        scales,
        work,
        _positions(request, source, pipeline),
    )


def _positions(request: Request, source: Source, pipeline: Pipeline) -> int | None:
    packed = request.collate_fn is collate.flat and "packs" in joined_as(source)
    names = [part.name for part in source.parts] if packed and not pipeline.has_rest else []
    return names.index(collate.POSITIONS) if collate.POSITIONS in names else None


def _scales_all_photos(pipeline: Pipeline, source: Source, on_host: bool) -> bool:
    """As its first step. Only that can take them undecoded, so no other field may have any."""
    scales = pipeline.batched and getattr(pipeline.steps[0], "takes_files", False)
    pictures = [number for number, part in enumerate(pipeline.parts) if part.role == "picture"]
    alone = all(
        isinstance(leaf, Shards)
        and [number for number, codec in enumerate(leaf.codecs) if codec.in_place] == [0]
        and (on_host or leaf.jpegs)
        and not leaf.picks_columns
        for leaf in source.leaves()
    )
    return bool(scales) and alone and pictures == [0]


def _within_remote_cache(budget: Budget, shards: Sequence[Shards]) -> Budget:
    """Runs that together span more than the cache holds would evict one another's shards."""
    readers = [each.reader for each in shards if each.reader.remote]
    rooms = [reader.room for reader in readers if reader.split.bytes > reader.room]
    return replace(
        budget, run_bytes=min([budget.run_bytes, *(r / 2 / budget.depth for r in rooms)])
    )


def _work(shards: Sequence[Shards], gpu_decodes: bool) -> Cost:
    """Remote rows may have to wait, and so count as ragged ones."""
    costs: list[Cost] = ["dense", *(each.cost for each in shards)]
    costs += ["ragged"] if any(each.reader.remote for each in shards) else []
    dearest = max(costs, key=get_args(Cost).index)
    return "photos" if dearest == "jpegs" and not (gpu_decodes and can_compile()) else dearest
