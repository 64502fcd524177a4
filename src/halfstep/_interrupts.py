"""Holds Ctrl-C back until a step is whole."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

# Schedulers announce a preemption with these, and their handlers raise or save a checkpoint too.
_NAMES = ("SIGINT", "SIGTERM", "SIGALRM", "SIGUSR1", "SIGUSR2")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


@contextlib.contextmanager
def deferred() -> Iterator[Callable[[], None]]:
    """Run Python's signal handlers only at the end, or when the function that it gives is called.

    A signal that comes while another is waiting is not held, so a second Ctrl-C ends a hung step.
    """
    handlers: dict[int, Callable[..., object]] = {}
    waiting: list[tuple[int, FrameType | None]] = []

    def hold(number: int, frame: FrameType | None) -> None:
        waiting.append((number, frame))
        if len(waiting) > 1:
            deliver()

    def deliver() -> None:
        due = dict(waiting)
        waiting.clear()
        for number, frame in due.items():
            handlers[number](number, frame)

    def release() -> None:
        for number, handler in handlers.items():
            if signal.getsignal(number) is hold:
                signal.signal(number, handler)

    try:
        if threading.current_thread() is threading.main_thread():  # No other thread gets signals.
            for number in _SIGNALS:
                handler = signal.getsignal(number)
                if callable(handler):
                    handlers[number] = handler
                    signal.signal(number, hold)
        yield deliver
    finally:
        try:
            release()
        finally:
            release()  # Again, in case a handler that was already back cut the first one short.
            deliver()
