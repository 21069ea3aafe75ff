"""Threads that take turns at their Python.

Each torch call, even a view's, and many of NumPy's hand the GIL to a waiting thread, and waking
that costs more than such a call does. A thread that waits for its turn does not ask for the GIL.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

_thread = threading.local()


@contextmanager
def in_turn(lock: Any) -> Iterator[None]:
    """Without a lock, this does nothing."""
    with lock or nullcontext():
        _thread.lock = lock
        try:
            yield
        finally:
            _thread.lock = None


@contextmanager
def out_of_turn(long: bool = True) -> Iterator[None]:
    """Around calls that need no GIL, if they may be `long`. Hold no other lock meanwhile."""
    lock = vars(_thread).pop("lock", None) if long else None
    if lock:
        lock.release()
    try:
        yield
    finally:
        if lock:
            lock.acquire()
            _thread.lock = lock
