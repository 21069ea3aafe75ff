"""Locks between processes and threads. The kernel drops one when its process ends."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from shardload._stopping import pause


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Wait for the lock, and leave no lock file behind."""
    with ExitStack() as held:
        while not _acquire(path, held):
            held.close()
            pause()
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()


def is_held(path: Path) -> bool:
    with ExitStack() as held:
        if not _acquire(path, held, seconds=0):
            return True
        path.unlink()
    return False


def _acquire(path: Path, held: ExitStack, seconds: float = 0.2) -> bool:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        # Each holder removes the file, so prove that the one we lock is still the one in place.
        pinned = held.enter_context(path.open("ab"))
        held.enter_context(FileLock(path).acquire(seconds, poll_interval=0.005))
        return os.path.samestat(os.fstat(pinned.fileno()), os.stat(path))
    except (Timeout, FileNotFoundError):
        return False
