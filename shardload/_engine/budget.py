"""How many threads read a pass, and how much each takes on at a time."""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from shardload._machine import usable_cores
from shardload._sampling.launchers import launch
from shardload._sampling.ranks import local_ranks

#: Local rows of one shape, photos that the CPU or a GPU decodes, or else ragged or remote rows.
Work: TypeAlias = Literal["dense", "photos", "nvjpeg", "other"]

_MAX_CORES = 16  # more only fight over the memory bus
_MAX_THREADS = 12  # more only fight over the GIL
_JPEG_THREADS = 3  # one has the GPU's one decoder, one waits for it, and one does the rest
_FREE_THREADS = 4  # up to this many, those that decode on the CPU are rarely in each other's way
_CPU_THREADS, _GPU_THREADS = 2, 4  # for dense rows, or three if that uses more of the cores

_CPU_RUN_BYTES = 1 << 23, 24_000_000  # the least, and the most for each core that works on it
_CPU_BYTES = 180_000_000  # for all runs under way on the machine, if ranks have several threads
_PINNED_RUN_BYTES = 1 << 25
_STAGED_RUN_BYTES = 1 << 26  # for each core; only a few pieces are pinned at a time
_DECODED_RUN_BYTES = 300_000_000
_STREAMED_SHARE = 1 / 48  # of the GPU's memory, for all runs under way
#: Of the GPU's memory, for one run that is gathered or decoded there.
LARGE_RUN_SHARE = 1 / 256


@dataclass(frozen=True)
class Budget:
    """Each thread prepares one run at a time. OpenMP spreads its torch calls over `cores_each`
    cores, of which all but its own never need the GIL."""

    threads: int
    cores_each: int = 1
    run_bytes: float = 0
    #: Whether they take turns at their Python: see `_turns.py`.
    by_turns: bool = False

    @property
    def depth(self) -> int:
        """How many runs are under way or waiting."""
        return self.threads + 1 + self.threads // 4


def budget_for(num_workers: int, gpu_memory: int, work: Work) -> Budget:
    """`gpu_memory` is 0 for batches that stay on the CPU."""
    share = _cores_of_this_rank()
    cores = min(num_workers, max(2, share)) if num_workers else min(share, _MAX_CORES)
    # A loop that feeds a GPU needs a core to launch its kernels. OpenMP leaves it gaps enough.
    threads = max(1, cores - bool(gpu_memory and work in ("dense", "other") and not num_workers))
    if work == "dense":
        usual = _GPU_THREADS if gpu_memory else _CPU_THREADS
        count = max(usual, 3, key=lambda n: cores // n * n)
        budget = Budget(min(threads, count), max(1, cores // count))
    elif work == "nvjpeg":
        budget = Budget(min(threads, _JPEG_THREADS), by_turns=True)
    elif work == "photos":  # decoding needs no GIL
        budget = Budget(threads, by_turns=threads > _FREE_THREADS)
    else:
        budget = Budget(threads if num_workers else min(threads, _MAX_THREADS))
    return replace(budget, run_bytes=_run_bytes(budget, gpu_memory, work))


def _cores_of_this_rank() -> int:
    """If a launcher has bound each rank to some of the cores, those are not divided again."""
    own, ranks = usable_cores(), local_ranks()
    return own if ranks == 1 else max(1, min(own, launch().cores(own) // ranks))


def _run_bytes(budget: Budget, gpu_memory: int, work: Work) -> float:
    if not gpu_memory:
        (least, most), shared = _CPU_RUN_BYTES, _CPU_BYTES / local_ranks() / budget.depth
        return max(least, min(shared, most * budget.cores_each)) if budget.threads > 1 else least
    if work == "nvjpeg":
        return min(max(_PINNED_RUN_BYTES, gpu_memory * LARGE_RUN_SHARE), _DECODED_RUN_BYTES)
    most = _STAGED_RUN_BYTES * budget.cores_each if work == "dense" else _PINNED_RUN_BYTES
    return min(most, gpu_memory * _STREAMED_SHARE / budget.depth)
