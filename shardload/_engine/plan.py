"""A pass's route and where each stage runs, all decided before anything is read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from shardload._data.shards import Shards, as_stored, only_shards, shards_in
from shardload._data.source import Source
from shardload._device import gpus
from shardload._device.jpeg import has_gpu_decoder
from shardload._device.tiles import Tilewise
from shardload._device.transfer import Transfer
from shardload._engine.budget import Budget, Work, budget_for
from shardload._engine.request import Request
from shardload._engine.routes import Route
from shardload.transforms._geometry import RandomResizedCrop, Resize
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
    #: Of the threads that stage rows: for good, or until the route is ready.
    budget: Budget
    gpu_memory: int  # of the smallest, or 0
    #: Whether the user asked for the direct route, so that no batch may come by another.
    demanded: bool
    #: Whether the CPU scales photos as it decodes them, which is then the step done while reading.
    scales_photos: bool

    def transfer(self, device: torch.device) -> Transfer:
        decoder = next((each for each in self.read_to if each.type == "cuda"), None)
        resident = self.route.ready_on(device)
        how = self.decode, self.pin, resident, self.tilewise, decoder, self.scales_photos
        return Transfer(device, *how)


def reading_places(request: Request, devices: list[torch.device]) -> list[torch.device]:
    """Accelerators other than CUDA's are not safe in threads, so delivery moves their batches."""
    ours = request.collates_on_device
    return [device if ours and device.type == "cuda" else gpus.CPU for device in devices]


def make_plan(
    request: Request, source: Source, pipeline: Pipeline, read_to: list[torch.device], route: Route
) -> Plan:
    shards = shards_in(source)
    gpu_memory = min(filter(None, map(gpus.memory_of, read_to)), default=0)
    on_host = set(read_to) == {gpus.CPU} and route.name == "staged"
    arguments = request.torch_arguments
    work = _work(shards, bool(gpu_memory) and request.decode == "auto")
    budget = budget_for(arguments["num_workers"], gpu_memory, work)
    scales = on_host and only_shards(source) and _scales_all_photos(pipeline, shards)
    return Plan(
        source,
        route,
        read_to,
        request.decode,
        arguments["pin_memory"] and request.collates_on_device and gpus.available(),
        pipeline,
        *(pipeline.while_reading() if on_host and as_stored(source) else (None, int(scales))),
        _within_remote_cache(budget, shards),
        gpu_memory,
        route.name == request.read == "direct",
        scales,
    )


def _scales_all_photos(pipeline: Pipeline, shards: Sequence[Shards]) -> bool:
    """As its first step. Only that can take a `Jpeg`, so no other field may have one."""
    scales = pipeline.batched and type(pipeline.steps[0]) in (Resize, RandomResizedCrop)
    pictures = [number for number, part in enumerate(pipeline.parts) if part.role == "picture"]
    alone_and_apart = all(
        [number for number, field in enumerate(each.described) if field.kind == "photo"] == [0]
        and not each.reader.schema.details.get("size")
        for each in shards
    )
    return bool(scales and shards) and alone_and_apart and pictures == [0]


def _within_remote_cache(budget: Budget, shards: Sequence[Shards]) -> Budget:
    """Runs that together span more than the cache holds would evict one another's shards."""
    readers = [each.reader for each in shards if each.reader.remote]
    rooms = [reader.room for reader in readers if reader.split.bytes > reader.room]
    return replace(
        budget, run_bytes=min([budget.run_bytes, *(r / 2 / budget.depth for r in rooms)])
    )


def _work(shards: Sequence[Shards], gpu_decodes: bool) -> Work:
    if gpu_decodes and any(each.jpegs for each in shards) and has_gpu_decoder():
        return "nvjpeg"
    if any(each.photos for each in shards):
        return "photos"
    return "dense" if all(each.dense and not each.reader.remote for each in shards) else "other"
