"""Who is told when an array is overwritten, and how they find what that touches."""

import bisect
import dataclasses
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Generic, Protocol, TypeVar

from dpkernels.runtime.geometry import Strided

T = TypeVar("T")


class Watcher(Protocol):
    def note_write(self, array: Strided) -> None: ...


watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()
_lock = threading.RLock()
# Plain arrays that were updated by a differentiated value, and get it only when that has ended.
superseded: ContextVar["Regions[object] | None"] = ContextVar("superseded", default=None)


def watch(watcher: Watcher) -> None:
    with _lock:
        watchers.add(watcher)


def note(array: Strided) -> None:
    with _lock:
        for watcher in watchers:
            watcher.note_write(array)


def expect_current(user: str, array: Strided) -> None:
    if (regions := superseded.get()) and regions.sharing(array):
        raise superseded_error(user)


@contextmanager
def reading_the_past() -> Iterator[None]:
    """A gradient needs those arrays as they were, and as they still are."""
    token = superseded.set(None)
    try:
        yield
    finally:
        superseded.reset(token)


def superseded_error(user: str) -> TypeError:
    return TypeError(
        f"{user}: an array was changed in place, as by y += 1, and then used under another "
        "name or through a view, which differentiation cannot follow; write y = y + 1"
    )


class Regions(Generic[T]):
    """Arrays with labels, in clusters of overlapping addresses. It keeps no memory alive."""

    def __init__(self) -> None:
        self._lows: list[int] = []
        self._highs: list[int] = []
        self._clusters: list[dict[tuple, tuple[Strided, list[T]]]] = []

    def __bool__(self) -> bool:
        return bool(self._clusters)

    def _near(self, low: int, high: int) -> slice:
        return slice(bisect.bisect_right(self._highs, low), bisect.bisect_left(self._lows, high))

    def touches(self, address: int) -> bool:
        near = self._near(address, address + 1)
        return near.start < near.stop

    def add(self, array: Strided, label: T) -> None:
        low, high = array.byte_range()
        if low == high:
            return
        near = self._near(low, high)
        merged, *others = sorted(self._clusters[near], key=len, reverse=True) or [{}]
        for other in others:
            merged.update(other)
        geometry = (array.pointer, array.shape, array.strides, array.dtype)
        merged.setdefault(geometry, (dataclasses.replace(array, owner=None), []))[1].append(label)
        self._lows[near] = [min([low, *self._lows[near]])]
        self._highs[near] = [max([high, *self._highs[near]])]
        self._clusters[near] = [merged]

    def sharing(self, array: Strided) -> list[list[T]]:
        """The labels of each array that has an element in common with this one."""
        return [
            labels
            for cluster in self._clusters[self._near(*array.byte_range())]
            for member, labels in cluster.values()
            if labels and member.shares_elements(array)
        ]
