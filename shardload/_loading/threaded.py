"""A pass over shards or tensors: runs are read in threads, then cut into batches."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch

from shardload._loading.dataset import as_indices
from shardload._loading.device_cache import make_caches
from shardload._loading.prefetch import prefetched
from shardload._loading.rows import Rows, ShardRows, TensorRows
from shardload._loading.samples import Values, cut
from shardload._loading.transfer import (
    Transfer,
    current_streams,
    keep_for_current_stream,
    map_tensors,
)
from shardload._order.division import cut_evenly
from shardload._order.schedule import Run, Schedule
from shardload._order.shuffles import Order
from shardload.transforms._base import Draws
from shardload.transforms._pipeline import Pipeline

_CPU_RUN_BYTES = 1 << 23
_GPU_RUN_BYTES = 1 << 25
_CACHED_RUN_SHARE = 1 / 256  # of the GPU's memory; nvJPEG also wants runs this large
_JPEG_THREADS = 3  # there is one decoder, and more threads only fight over the GIL
_INDEX_BYTES = 64  # what finding a row takes on the host, so narrow rows do not make huge runs

#: For each device that has samples in the step, its fields.
Step = list[tuple[Any, ...]]


class Runs(Protocol):
    ahead: Order | None

    def next(self, steps: int) -> Callable[[], Run] | None:
        """Claim up to this many steps. The function is called in a thread."""


class ScheduledRuns:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.step, self.ahead = schedule, 0, schedule.ahead

    def next(self, steps: int) -> Callable[[], Run] | None:
        first, self.step = self.step, min(self.step + steps, self.schedule.steps)
        return partial(self.schedule.run, first, self.step) if first < self.step else None


class SampledRuns:
    """From the user's sampler, which may be endless, and is only touched by the user's thread."""

    ahead: Order | None = None

    def __init__(self, batches: Iterable[Any], length: int, devices: int) -> None:
        self.batches, self.length, self.devices, self.position = iter(batches), length, devices, 0

    def next(self, steps: int) -> Callable[[], Run] | None:
        indices: list[Any] = []
        sizes = []
        for _, batch in zip(range(steps), self.batches, strict=False):
            before = len(indices)
            indices += batch.tolist() if hasattr(batch, "tolist") else batch
            sizes.append(len(indices) - before)
        if not sizes:
            return None
        if not all(sizes):
            raise IndexError("The batch sampler gave an empty batch.")
        positions = np.arange(self.position, self.position + len(indices))
        self.position += len(indices)
        parts = cut_evenly(np.array(sizes), self.devices)
        return lambda: Run(as_indices(indices, self.length), positions, parts)


@dataclass(frozen=True)
class _Ready:
    steps: list[Step]
    draws: list[list[Draws]] | None  # by step and part, if transforms are left to do
    columns: list[list[Values]]  # by device, before they were cut


@dataclass
class ThreadedReader:
    """Lasts as long as its loader, and so do the device caches."""

    rows: Rows
    devices: list[torch.device]
    pipeline: Pipeline
    cache: str
    decode: str
    pin: bool

    def __post_init__(self) -> None:
        leaves = list(self.rows.leaves())
        self.shards = [leaf for leaf in leaves if isinstance(leaf, ShardRows)]
        self.readers = {leaf.dataset._view.reader for leaf in self.shards}
        self.tensors = [t for leaf in leaves if isinstance(leaf, TensorRows) for t in leaf.tensors]
        self.gpus = list(dict.fromkeys(device for device in self.devices if device.type == "cuda"))
        for gpu in self.gpus:
            caches = make_caches([leaf.dataset for leaf in self.shards], gpu, self.cache)
            for leaf, cache in zip(self.shards, caches or [], strict=False):
                leaf.caches[gpu] = cache
        self.caches = [cache for leaf in self.shards for cache in leaf.caches.values()]
        jpegs = any(leaf.dataset._samples.jpegs for leaf in self.shards)
        self.gpu_decodes = jpegs and bool(self.gpus) and self.decode == "auto"
        self.step_bytes = 0.0  # learnt from the runs, since transforms and decoding change it

    def steps(self, runs: Runs, key: int, threads: int) -> Generator[Step, None, None]:
        for reader in self.readers:
            reader.check_files()
        for device in {tensor.device for tensor in self.tensors if tensor.is_cuda}:
            torch.cuda.current_stream(device).synchronize()  # the side stream will read them
        cached = bool(self.caches) and all(cache.ready for cache in self.caches)
        wanted = 0

        def next_job() -> Callable[[], _Ready] | None:
            nonlocal wanted  # starts at one step and grows, so that the first batch comes at once
            fit = int(self._run_bytes() // self.step_bytes) if self.step_bytes else 1
            wanted = max(1, fit if cached else min(fit, 4 * wanted))
            run = runs.next(wanted)
            return partial(self._prepare, run, None if cached else runs.ahead, key) if run else None

        chores = [] if cached else [chore for reader in self.readers for chore in reader.chores()]
        chores += [cache.fill for cache in self.caches if not cache.ready]
        threads = min(threads, 2 if cached else _JPEG_THREADS if self.gpu_decodes else threads)
        # A cached epoch is a few runs, so the host prepares the second while the GPU has the first.
        first = threads if cached and self.step_bytes else 1
        with closing(prefetched(next_job, threads, chores, first)) as results:
            for ready in results:
                yield from self._handed_over(ready)

    def _run_bytes(self) -> float:
        if not self.gpus:
            return _CPU_RUN_BYTES
        memory = torch.cuda.get_device_properties(self.gpus[0]).total_memory
        if self.caches and all(cache.ready for cache in self.caches):
            return memory * _CACHED_RUN_SHARE
        return max(_GPU_RUN_BYTES, memory * _CACHED_RUN_SHARE if self.gpu_decodes else 0)

    def _prepare(self, find_run: Callable[[], Run], ahead: Order | None, key: int) -> _Ready:
        run = find_run()
        if ahead and any(reader.wants_notice for reader in self.readers):
            self.rows.ask_ahead(ahead(run.positions))
        count = len(run.sizes)
        steps: list[Step] = [[] for _ in range(count)]
        draws: list[list[Draws]] = [[] for _ in range(count)]
        everything, size = [], 0
        for number, device in enumerate(self.devices):
            mine = _samples_of(run, number)
            indices, positions = run.indices[mine], run.positions[mine]
            if not len(indices):
                continue
            transfer = Transfer(device, self.decode, self.pin)
            with transfer.on_side_stream():
                columns = self.rows.read(indices, transfer)
                stored = _bytes(columns)
                if self.pipeline.steps:
                    columns = self.pipeline.ahead(columns, Draws(key, positions))
            everything.append(columns)
            size += max(stored, _bytes(columns), _INDEX_BYTES * len(indices))
            sizes, start = run.sizes[:, number].tolist(), 0
            parts = zip(*(cut(column, sizes) for column in columns), strict=True)
            for step, (part, samples) in enumerate(zip(parts, sizes, strict=True)):
                if samples:
                    steps[step].append(part)
                    if self.pipeline.has_rest:
                        draws[step].append(
                            Draws(key, positions[start : (start := start + samples)])
                        )
        self.step_bytes = max(size / count, 0.9 * self.step_bytes)  # photos differ, so lean large
        return _Ready(steps, draws if self.pipeline.has_rest else None, everything)

    def _handed_over(self, ready: _Ready) -> Iterator[Step]:
        streams: list[int] = []
        for number, step in enumerate(ready.steps):
            if self.gpus and streams != (streams := current_streams(self.gpus)):
                keep_for_current_stream(ready.columns)
            if ready.draws:
                pairs = zip(step, ready.draws[number], strict=True)
                step = [tuple(self.pipeline.rest(list(part), draws)) for part, draws in pairs]
            yield step


def _samples_of(run: Run, device: int) -> slice | np.ndarray:
    steps, devices = run.sizes.shape
    if devices == 1:
        return slice(None)
    return np.repeat(np.tile(np.arange(devices) == device, steps), run.sizes.ravel())


def _bytes(data: Any) -> int:
    sizes: list[int] = []
    map_tensors(lambda tensor: sizes.append(tensor.nbytes), data)
    return sum(sizes)
