"""Threads that prepare runs ahead of the training loop."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController

from shardload._stopping import stop_with

T = TypeVar("T")
_NAME = "shardload-load"


def prefetched(
    next_job: Callable[[], Callable[[], T] | None],
    threads: int,
    depth: int,
    chores: Sequence[Callable[[], None]] = (),
    first: int = 1,
) -> Generator[T, None, None]:
    """The jobs' results in order. `next_job` is called in the caller's thread, until it gives None.

    Each chore gets a thread of its own, and must end when `_stopping` says so. A failure in any
    thread is raised here, and closing the generator ends them all.
    """
    stop = threading.Event()
    pool = ThreadPoolExecutor(threads + len(chores), _NAME, _set_up_thread, (stop, _openmp()))
    slots = threading.Semaphore(threads)  # a finished chore's thread must not add to them
    pending: deque[Future[T]] = deque()

    def run(job: Callable[[], T]) -> T:
        with slots:
            return job()

    def submit_up_to(count: int) -> None:
        while len(pending) < count and (job := next_job()):
            pending.append(pool.submit(run, job))

    try:
        submit_up_to(first)  # few, to be quick and to show how large the others may be
        running = [pool.submit(chore) for chore in chores]
        while pending:
            result = pending.popleft().result()
            for chore in running:
                if chore.done():
                    chore.result()
            submit_up_to(depth)
            yield result
            del result
    finally:
        stop.set()
        # The garbage collector may close a pass from one of these threads, which cannot wait.
        pool.shutdown(not threading.current_thread().name.startswith(_NAME), cancel_futures=True)


def finish(jobs: Iterable[Callable[[], None]], threads: int) -> None:
    waiting = iter(jobs)
    deque(prefetched(lambda: next(waiting, None), threads, threads, first=threads), maxlen=0)


@cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


def _set_up_thread(stop: threading.Event, openmp: ThreadpoolController) -> None:
    stop_with(stop)
    # Each thread's torch calls would otherwise start a team as large as the machine. OpenMP keeps
    # this setting per thread, where `torch.set_num_threads` would reach the user's threads too.
    torch.get_num_threads()  # torch sets its default on a thread's first call, so that comes first
    openmp.limit(limits=1)
