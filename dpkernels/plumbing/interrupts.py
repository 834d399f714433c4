"""Holding Ctrl-C back from work that must not be left half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

# Besides Ctrl-C, those whose handlers commonly raise: schedulers' warnings, and time-outs.
_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGALRM", "SIGUSR1", "SIGUSR2")
    if hasattr(signal, name)
]


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Python's signal handlers run when the block has ended."""
    arrived: list[int] = []
    try:
        with ExitStack() as restoring:
            for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
                if callable(handler := signal.getsignal(number)):
                    restoring.callback(signal.signal, number, handler)
                    signal.signal(number, lambda number, frame: arrived.append(number))
            yield
    finally:
        for number in dict.fromkeys(arrived):
            signal.raise_signal(number)
