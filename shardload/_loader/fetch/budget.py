"""The threads of a pass: how many, how much each takes on at a time, and running them."""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController

from shardload._base.launchers import launch
from shardload._base.machine import usable_cores
from shardload._base.threads import Pool
from shardload._codecs.registry import Cost
from shardload._device.driver import ignore_graph_captures
from shardload._loader.ranks import local_ranks

_MAX_CORES = 16  # more only fight over the memory bus
_MAX_THREADS = 12  # more only fight over the GIL
_JPEG_THREADS = 2  # one waits for the GPU, while the other prepares its next run
_FREE_THREADS = 4  # up to this many, those that decode on the CPU are rarely in each other's way
_CPU_THREADS, _GPU_THREADS = 2, 4  # for dense rows, or three if that uses more of the cores

_CPU_RUN_BYTES = 1 << 23, 24_000_000  # the least, and the most for each core that works on it
_CPU_BYTES = 180_000_000  # for all runs under way on the machine, if ranks have several threads
_PINNED_RUN_BYTES = 1 << 25
_STAGED_RUN_BYTES = 1 << 28  # only a few pieces are pinned at a time
_DECODED_RUN_BYTES, SCALED_RUN_BYTES = 640_000_000, 160_000_000
_STREAMED_SHARE = 1 / 48  # of the GPU's memory, for all runs under way
#: Of the GPU's memory, for one run that is gathered or decoded there.
LARGE_RUN_SHARE = 1 / 256
A = TypeVar("A")
T = TypeVar("T")
Task = Callable[[], None]


@dataclass(frozen=True)
class Budget:
    """Each thread prepares one run at a time. OpenMP spreads its torch calls over `cores_each`
    cores, of which all but its own never need the GIL."""

    threads: int
    cores_each: int = 1
    run_bytes: float = 0
    #: Whether they take turns at their Python: see `in_turn`.
    by_turns: bool = False
    spare: int = 1  # runs that wait for a thread

    @property
    def depth(self) -> int:
        """How many runs are under way or waiting."""
        return self.threads + self.spare + self.threads // 4


def budget_for(num_workers: int, gpu_memory: int, work: Cost) -> Budget:
    """`gpu_memory` is 0 for batches that stay on the CPU."""
    share = _cores_of_this_rank()
    cores = min(num_workers, max(2, share)) if num_workers else min(share, _MAX_CORES)
    # A loop that feeds a GPU needs a core to launch its kernels. OpenMP leaves it gaps enough.
    threads = max(1, cores - bool(gpu_memory and work in ("dense", "ragged") and not num_workers))
    if work == "dense":
        # One core copies half of what two do. While the loop is the slower, it frees one run at a
        # time, so that only one thread works.
        threads = max(threads, min(cores, 2))
        usual = _GPU_THREADS if gpu_memory else _CPU_THREADS
        count = max(usual, 3, key=lambda n: cores // n * n)
        budget = Budget(min(threads, count), max(1, cores // count))
    elif work == "jpegs":
        budget = Budget(_JPEG_THREADS, max(1, cores // _JPEG_THREADS), by_turns=True, spare=0)
    elif work == "photos":  # decoding needs no GIL
        budget = Budget(threads, by_turns=threads > _FREE_THREADS)
    else:
        budget = Budget(threads if num_workers else min(threads, _MAX_THREADS))
    return replace(budget, run_bytes=_run_bytes(budget, gpu_memory, work))


def _cores_of_this_rank() -> int:
    """If a launcher has bound each rank to some of the cores, those are not divided again."""
    own, ranks = usable_cores(), local_ranks()
    return own if ranks == 1 else max(1, min(own, launch().cores(own) // ranks))


def _run_bytes(budget: Budget, gpu_memory: int, work: Cost) -> float:
    if not gpu_memory:
        (least, most), shared = _CPU_RUN_BYTES, _CPU_BYTES / local_ranks() / budget.depth
        return max(least, min(shared, most * budget.cores_each)) if budget.threads > 1 else least
    if work == "jpegs":
        return min(max(_PINNED_RUN_BYTES, 2 * gpu_memory * LARGE_RUN_SHARE), _DECODED_RUN_BYTES)
    most = _STAGED_RUN_BYTES if work == "dense" else _PINNED_RUN_BYTES
    return min(most, gpu_memory * _STREAMED_SHARE / budget.depth)


def in_threads(
    function: Callable[[A], T],
    items: Iterable[A],
    budget: Budget,
    background: Sequence[Task] = (),
    first: int = 0,
) -> Generator[T, None, None]:
    """The results in order. The items are taken in the caller's thread, `first` at the start.

    Each background task gets a thread of its own, and must end when `_stopping` says so. A failure
    in any thread is raised here, and closing the generator ends them all.
    """
    pool = Pool(budget.threads, "load", partial(_set_up, _openmp(), budget.cores_each))
    beside = Pool(len(background), "load", partial(_set_up, _openmp(), 1))
    failures: list[Exception] = []
    try:
        for task in background:
            beside.submit(partial(_noting_failure, task, failures))
        for result in pool.map(function, items, budget.depth, first):
            if failures:
                raise failures[0]
            yield result
            del result
    finally:
        pool.close()
        beside.close()
        failures.clear()  # their tracebacks hold this list, and would keep a device cache alive


def finish(tasks: Iterable[Task], budget: Budget) -> None:
    for _ in in_threads(lambda task: task(), tasks, budget):
        pass


def _noting_failure(task: Task, failures: list[Exception]) -> None:
    try:
        task()
    except Exception as error:  # noqa: BLE001 (the loop raises it)
        failures.append(error)


@cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


def _set_up(openmp: ThreadpoolController, cores: int) -> None:
    _limit_openmp(openmp, cores)
    ignore_graph_captures()


def _limit_openmp(openmp: ThreadpoolController, cores: int) -> None:
    # Each thread's torch calls would otherwise spread over the whole machine. OpenMP keeps this
    # setting per thread, where `torch.set_num_threads` would reach the user's threads too.
    torch.get_num_threads()  # torch sets its default on a thread's first call, so that comes first
    openmp.limit(limits=cores)
