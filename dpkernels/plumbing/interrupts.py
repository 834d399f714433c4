"""Holding Ctrl-C back from work that must not be left half done."""

import _signal  # type: ignore[import-not-found]  # `signal` spends microseconds on enumerations
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

# Besides Ctrl-C, those whose handlers commonly raise: schedulers' warnings, and time-outs.
_SIGNALS = [
    int(getattr(signal, name))
    for name in ("SIGINT", "SIGTERM", "SIGALRM", "SIGUSR1", "SIGUSR2")
    if hasattr(signal, name)
]
_handlers: dict[int, Callable[..., object]] = {}  # the user's, while they are held back
arrived: list[int] = []


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Python's signal handlers run when the outermost such block has ended, or at `deliver`."""
    if _handlers or not _is_main_thread():
        yield
        return
    try:
        with ExitStack() as restoring:
            for number in _SIGNALS:
                if callable(handler := _signal.getsignal(number)):
                    restoring.callback(_signal.signal, number, handler)
                    _signal.signal(number, lambda number, frame: arrived.append(number))
                    _handlers[number] = handler
            yield
    finally:
        _handlers.clear()
        waiting, arrived[:] = dict.fromkeys(arrived), []
        for number in waiting:
            signal.raise_signal(number)


def deliver() -> None:
    """Run the handlers of what has `arrived`, for work that might otherwise never end."""
    while arrived and _is_main_thread():
        number = arrived.pop(0)
        _handlers[number](number, None)
