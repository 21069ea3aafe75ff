"""How work in our threads learns that nobody wants it any more, after an error or Ctrl-C."""

import threading
from concurrent.futures import CancelledError

_thread = threading.local()
_NEVER = threading.Event()


def stop_with(event: threading.Event) -> None:
    """From now on, this thread's work ends when the event is set."""
    _thread.stop = event


def stop_event() -> threading.Event:
    return getattr(_thread, "stop", _NEVER)


def pause(seconds: float = 0) -> None:
    """Sleep, but raise as soon as this thread should stop."""
    if stop_event().wait(seconds):
        raise CancelledError
