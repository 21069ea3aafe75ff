"""Threads that prepare runs ahead of the training loop."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController

from shardload._loading.crew import Crew
from shardload._stopping import stop_with

T = TypeVar("T")
_NAME = "shardload-load"


def prefetched(
    next_job: Callable[[], Callable[[], T] | None],
    crew: Crew,
    chores: Sequence[Callable[[], None]] = (),
    first: int = 1,
) -> Generator[T, None, None]:
    """The jobs' results in order. `next_job` is called in the caller's thread, until it gives None.

    Each chore gets a thread of its own, and must end when `_stopping` says so. A failure in any
    thread is raised here, and closing the generator ends them all.
    """
    stop = threading.Event()
    pool = ThreadPoolExecutor(crew.threads, _NAME, _set_up_thread, (stop, _openmp(), crew.team))
    pending: deque[Future[T]] = deque()

    def submit_up_to(count: int) -> None:
        while len(pending) < count and (job := next_job()):
            pending.append(pool.submit(job))

    background = _Chores(stop)
    # Also called at exit: Python may close an unfinished pass only after emptying the modules.
    end = weakref.finalize(submit_up_to, _end_threads, pool, background)
    try:
        submit_up_to(first)  # few, to be quick and to show how large the others may be
        background.start(chores)
        while pending:
            result = pending.popleft().result()
            if background.failures:
                raise background.failures[0]
            submit_up_to(crew.depth)
            yield result
            del result
    finally:
        end()


def finish(jobs: Iterable[Callable[[], None]], crew: Crew) -> None:
    waiting = iter(jobs)
    deque(prefetched(lambda: next(waiting, None), crew, first=crew.threads), maxlen=0)


class _Chores:
    """Daemon threads: at exit, Python would wait for others before anything tells them to stop."""

    def __init__(self, stop: threading.Event) -> None:
        self.stop = stop
        self.threads: list[threading.Thread] = []
        self.failures: list[Exception] = []

    def start(self, chores: Sequence[Callable[[], None]]) -> None:
        for chore in chores:
            thread = threading.Thread(target=self._run, args=(chore,), name=_NAME, daemon=True)
            thread.start()
            self.threads.append(thread)

    def _run(self, chore: Callable[[], None]) -> None:
        _set_up_thread(self.stop, _openmp())
        try:
            chore()
        except Exception as error:  # noqa: BLE001 (the loop raises it)
            self.failures.append(error)


def _end_threads(pool: ThreadPoolExecutor, chores: _Chores) -> None:
    chores.stop.set()
    # The garbage collector may close a pass from one of these threads, which cannot wait.
    wait = not threading.current_thread().name.startswith(_NAME)
    pool.shutdown(wait, cancel_futures=True)
    if wait:
        for thread in chores.threads:
            thread.join()


@cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


def _set_up_thread(stop: threading.Event, openmp: ThreadpoolController, team: int = 1) -> None:
    stop_with(stop)
    # Each thread's torch calls would otherwise have a team as large as the machine. OpenMP keeps
    # this setting per thread, where `torch.set_num_threads` would reach the user's threads too.
    torch.get_num_threads()  # torch sets its default on a thread's first call, so that comes first
    openmp.limit(limits=team)
