"""Tasks in child processes, for large sources on many cores, where threads queue for the GIL.

Each of the converter's threads drives one child over its pipes. Unlike `multiprocessing`, that
needs no `__main__` guard in the caller's script and no /dev/shm, and works inside any rank.
"""

import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from shardload._converter.workers import Threads, outcome_of
from shardload._errors import StorageError

A = TypeVar("A")
B = TypeVar("B")


class Processes:
    def __init__(self) -> None:
        self.threads = Threads()
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        self.children = [
            subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is ours to handle
            )
            for _ in range(self.threads.count)
        ]
        self.idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for child in self.children:
            self.idle.put(child)

    def map(self, function: Callable[[A], B], items: Iterable[A], /) -> Iterator[B]:
        return self.threads.map(partial(self._call, function), items)

    def close(self) -> None:
        for child in self.children:
            child.kill()
        self.threads.close()
        for child in self.children:
            with suppress(OSError, ValueError):
                child.communicate()

    def _call(self, function: Callable[[A], B], item: A) -> B:
        child = self.idle.get()
        try:
            pickle.dump((function, item), child.stdin)
            child.stdin.flush()
            result, error = pickle.load(child.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise StorageError(
                f"A converting process ended with status {child.wait()}. If memory ran out, lower"
                " --shard-size or use fewer cores."
            ) from None
        finally:
            self.idle.put(child)
        if error:
            raise error
        return result


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not reach the answers
    calls: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                calls.put(pickle.load(sys.stdin.buffer))
        finally:  # the converter is gone and its lock with it, so stop even inside a task
            os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    try:
        while True:
            pickle.dump(outcome_of(*calls.get()), answers)
            answers.flush()
    finally:
        if error := sys.exception():
            sys.excepthook(type(error), error, error.__traceback__)
        os._exit(1)  # a normal exit would wait for the listener's hold on stdin


if __name__ == "__main__":
    _serve()
