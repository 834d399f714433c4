"""Who is told when an array is about to be overwritten."""

import threading
import weakref
from collections.abc import Container, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

from dpkernels.runtime.geometry import Array
from dpkernels.runtime.strided import Strided

T = TypeVar("T")


class Observer(Protocol):
    def note_write(self, array: Strided) -> None: ...


observers: weakref.WeakSet[Observer] = weakref.WeakSet()
_lock = threading.RLock()


_informed: ContextVar[Container[object]] = ContextVar("informed", default=())


@contextmanager
def known_to(informed: Container[object]) -> Iterator[None]:
    """These observers know just what will be written, where a kernel names a whole span."""
    token = _informed.set(informed)
    try:
        yield
    finally:
        _informed.reset(token)


def observe(observer: Observer) -> None:
    with _lock:
        observers.add(observer)


def note(array: Strided) -> None:
    with _lock:
        for observer in observers:
            if observer not in _informed.get():
                observer.note_write(array)


class Follower(Protocol):
    """Follows the writes of a function under grad, jvp or vmap, as `transforms.ledger` does."""

    def call(self, op: Any, given: tuple, keywords: dict[str, object]) -> object:
        """Make the function's call of an op."""

    def current(self, value: T) -> T:
        """A tree, with its arrays as the writes so far have left them."""

    def detached(self, value: Array) -> Array:
        """A constant that stays one, though its memory may have been given traced values."""

    def expect_plain(self, user: str, array: Strided) -> None:
        """Refuse memory that holds traced values to code which would not follow them."""

    def before_raw_write(self, user: str, array: Strided) -> None:
        """A kernel may write to any part of the array."""

    def note_allocation(self, result: object, operands: object = ()) -> None:
        """The arrays of a result are new, unless they are views of the operands."""


# It is set while the user's own code runs, and not inside the ops that this calls.
follower: ContextVar[Follower | None] = ContextVar("follower", default=None)


@contextmanager
def followed_by(new: Follower | None) -> Iterator[None]:
    token = follower.set(new)
    try:
        yield
    finally:
        follower.reset(token)


def current(value: T) -> T:
    return value if (found := follower.get()) is None else found.current(value)


def expect_plain(user: str, array: Strided) -> None:
    if (found := follower.get()) is not None:
        found.expect_plain(user, array)
