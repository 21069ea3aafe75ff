"""How many threads read a pass, and how much each takes on at a time."""

from dataclasses import dataclass

from shardload._loading.ranks import local_ranks
from shardload._machine import usable_cores

_MAX_CORES = 16  # more only fight over the memory bus
_MAX_THREADS = 12  # that decode or fetch
_JPEG_THREADS = 3  # a GPU has one decoder
_CPU_THREADS, _GPU_THREADS = 2, 4  # that copy rows: more queue for the GIL, so these get teams

_CPU_RUN_BYTES = 1 << 23
_CPU_BYTES = 120_000_000  # for all runs under way on the machine, if ranks have several threads
_GPU_RUN_BYTES = 1 << 26  # for each member of a team
_STREAMED_SHARE = 1 / 48  # of the GPU's memory, for all runs under way
#: Of the GPU's memory, for one run that is gathered or decoded there.
LARGE_RUN_SHARE = 1 / 256


@dataclass(frozen=True)
class Crew:
    """Each thread prepares one run at a time, and its torch calls are shared among a team of
    OpenMP threads, itself included. The others never need the GIL."""

    threads: int
    team: int = 1
    run_bytes: float = 0

    @property
    def depth(self) -> int:
        """How many runs are under way or waiting."""
        return self.threads + 1 + self.threads // 4


def crew_for(num_workers: int, gpu_memory: int, photos: bool, remote: bool, nvjpeg: bool) -> Crew:
    """`gpu_memory` is 0 for batches that stay on the CPU."""
    share = max(1, usable_cores() // local_ranks())
    cores = min(num_workers, max(2, share)) if num_workers else min(share, _MAX_CORES)
    if nvjpeg:
        return Crew(
            min(cores, _JPEG_THREADS), 1, max(_GPU_RUN_BYTES / 2, gpu_memory * LARGE_RUN_SHARE)
        )
    # A loop that feeds a GPU needs a core to launch its kernels.
    threads = max(1, cores - bool(gpu_memory and not photos and not num_workers))
    if photos or remote:
        crew = Crew(threads if num_workers else min(threads, _MAX_THREADS))
    else:
        most = _GPU_THREADS if gpu_memory else _CPU_THREADS
        crew = Crew(min(threads, most), max(1, cores // most))
    return Crew(crew.threads, crew.team, _run_bytes(crew, gpu_memory))


def _run_bytes(crew: Crew, gpu_memory: int) -> float:
    if gpu_memory:
        return min(_GPU_RUN_BYTES * crew.team, gpu_memory * _STREAMED_SHARE / crew.depth)
    return max(_CPU_RUN_BYTES, _CPU_BYTES / local_ranks() / crew.depth if crew.threads > 1 else 0)
