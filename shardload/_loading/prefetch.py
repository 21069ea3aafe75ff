"""Threads that prepare runs ahead of the training loop."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController

T = TypeVar("T")
_NAME = "shardload-load"


def prefetched(
    next_job: Callable[[], Callable[[], T] | None],
    threads: int,
    chores: Sequence[Callable[[threading.Event], None]] = (),
) -> Generator[T, None, None]:
    """The jobs' results in order. `next_job` is called in the caller's thread, until it gives None.

    Each chore gets a thread of its own once the first result is out, and ends when told to. A
    failure in any thread is raised here, and closing the generator ends them all.
    """
    pool = ThreadPoolExecutor(threads, _NAME, _use_one_core, (_openmp(),))
    background = ThreadPoolExecutor(len(chores) or 1, _NAME, _use_one_core, (_openmp(),))
    pending: deque[Future[T]] = deque()
    stop, running, depth = threading.Event(), None, 1
    try:
        while True:
            while len(pending) < depth and (job := next_job()):
                pending.append(pool.submit(job))
            if not pending:
                return
            result = pending.popleft().result()
            if running is None:
                running, depth = [background.submit(chore, stop) for chore in chores], threads + 1
            for chore in running:
                if chore.done():
                    chore.result()
            while len(pending) < depth - 1 and (job := next_job()):
                pending.append(pool.submit(job))
            yield result
            del result
    finally:
        stop.set()
        # The garbage collector may close a pass from one of these threads, which cannot wait.
        wait = not threading.current_thread().name.startswith(_NAME)
        for executor in (pool, background):
            executor.shutdown(wait=False, cancel_futures=True)
        for executor in (pool, background):
            executor.shutdown(wait)


@cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


def _use_one_core(openmp: ThreadpoolController) -> None:
    """Or each thread's torch calls would start a team as large as the machine.

    OpenMP keeps this setting per thread, where `torch.set_num_threads` would reach the user's.
    """
    torch.get_num_threads()  # torch sets its default on a thread's first call, so that comes first
    openmp.limit(limits=1)
