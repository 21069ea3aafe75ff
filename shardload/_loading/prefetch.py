"""Threads that prepare runs ahead of the training loop."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from functools import cache, partial
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController

from shardload._loading.crew import Crew
from shardload._pool import Pool

T = TypeVar("T")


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
    pool = Pool(crew.threads, "load", partial(_limit_team, _openmp(), crew.team))
    background = Pool(len(chores), "load", partial(_limit_team, _openmp(), 1))
    pending: deque[Callable[[], T]] = deque()
    failures: list[Exception] = []

    def submit_up_to(count: int) -> None:
        while len(pending) < count and (job := next_job()):
            pending.append(pool.submit(job))

    try:
        submit_up_to(first)  # few, to be quick and to show how large the others may be
        for chore in chores:
            background.submit(partial(_do_chore, chore, failures))
        while pending:
            result = pending.popleft()()
            if failures:
                raise failures[0]
            submit_up_to(crew.depth)
            yield result
            del result
    finally:
        pool.close()
        background.close()
        failures.clear()  # their tracebacks hold this list, and would keep a device cache alive


def finish(jobs: Iterable[Callable[[], None]], crew: Crew) -> None:
    waiting = iter(jobs)
    deque(prefetched(lambda: next(waiting, None), crew, first=crew.threads), maxlen=0)


def _do_chore(chore: Callable[[], None], failures: list[Exception]) -> None:
    try:
        chore()
    except Exception as error:  # noqa: BLE001 (the loop raises it)
        failures.append(error)


@cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


def _limit_team(openmp: ThreadpoolController, team: int) -> None:
    # Each thread's torch calls would otherwise have a team as large as the machine. OpenMP keeps
    # this setting per thread, where `torch.set_num_threads` would reach the user's threads too.
    torch.get_num_threads()  # torch sets its default on a thread's first call, so that comes first
    openmp.limit(limits=team)
