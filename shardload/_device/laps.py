"""Where a pass's time goes, by stage. A stage's time leaves out that of the stages inside it."""

from __future__ import annotations

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

_thread = threading.local()
_MOST_UNREAD = 64


class Laps:
    """Safe in threads. On a GPU, a lap counts for the longer of the host's time and the GPU's."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._unread: deque[tuple[str, float, Any, Any]] = deque()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Laps, ()

    @contextmanager
    def timing(self, name: str, device: torch.device | None = None) -> Iterator[None]:
        """A stage, inside which `stage` counts here too. "" counts only those."""
        with stage(""):
            outer, _thread.runner = getattr(_thread, "runner", None), _Runner(self, device)
            try:
                with stage(name):
                    yield
            finally:
                _thread.runner = outer

    def of(self, name: str, change: Callable[[Any], Iterable[Any]], items: Iterable[Any]) -> Any:
        """`change(items)`, without the time that the items take to come."""
        return self.of_each(change(self.of_each(items, "")), name)

    def of_each(self, items: Iterable[Any], name: str) -> Generator[Any, None, None]:
        """A stage that makes these items. It is left before each is handed on."""
        items = iter(items)
        while True:
            with self.timing(name):
                item = next(items, self)
            if item is self:
                return
            yield item

    def add(self, name: str, seconds: float, start: Any = None, end: Any = None) -> None:
        with self._lock:
            self._unread.append((name, seconds, start, end))
            if len(self._unread) > _MOST_UNREAD:
                self._read(wait=False)

    def seconds(self) -> dict[str, float]:
        """It waits for the GPU to finish what has been counted."""
        with self._lock:
            self._read(wait=True)
            return dict(self._seconds)

    def _read(self, wait: bool) -> None:
        while self._unread and (wait or not self._unread[0][3] or self._unread[0][3].query()):
            name, seconds, start, end = self._unread.popleft()
            if end:
                end.synchronize()
                seconds = max(seconds, start.elapsed_time(end) / 1000)
            self._seconds[name] += seconds


class _Runner:
    """One thread's way through the stages."""

    def __init__(self, laps: Laps, device: torch.device | None) -> None:
        on_gpu = device is not None and device.type == "cuda"
        self._stream = torch.cuda.current_stream(device) if on_gpu else None
        self._laps, self._name, self._since = laps, "", 0.0
        self._event: Any = None

    def switch(self, new: str) -> str:
        """Returns the stage that it was in."""
        if new == (old := self._name):
            return old
        now, event = time.perf_counter(), self._stream and torch.cuda.Event(enable_timing=True)
        if event:
            event.record(self._stream)
        if old:
            self._laps.add(old, now - self._since, self._event, event)
        self._name, self._since, self._event = new, now, event
        return old


class stage:
    """A block that counts as this stage, if the thread is being timed."""

    def __init__(self, name: str) -> None:
        self._name, self._runner = name, getattr(_thread, "runner", None)

    def __enter__(self) -> None:
        self._outer = self._runner and self._runner.switch(self._name)

    def __exit__(self, *error: object) -> None:
        if self._runner:
            self._runner.switch(self._outer)
