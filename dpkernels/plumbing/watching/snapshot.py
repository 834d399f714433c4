"""Attributes, entries and contents as they were, compared in a few passes that run at C's speed."""

import array
import collections
import copy
import itertools
import operator
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

MISSING = object()
CONTAINERS = (list, dict, set, collections.deque)
BUFFERS = (np.ndarray, bytearray, array.array)
_PLAIN_DATA = (int, float, complex, str, bytes, range, slice, np.generic, np.dtype)
_ALWAYS_MISSING = itertools.repeat(MISSING)


def same(now: Any, then: Any) -> bool:
    """Whether one may stand for the other. 1, 1.0 and True may not, nor 0.0 and -0.0."""
    if now is then or type(now) is not type(then):
        return now is then
    if isinstance(then, tuple):
        return len(now) == len(then) and all(map(same, now, then))  # type: ignore[arg-type, call-overload]
    if isinstance(then, types.MethodType):
        return now == then
    return isinstance(then, _PLAIN_DATA) and repr(now) == repr(then)


def detached(value: Any) -> Any:
    """A copy of nested containers and NumPy arrays, which later changes do not reach."""
    if type(value) is dict:
        return {key: detached(member) for key, member in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(detached, value))
    return copy.copy(value) if isinstance(value, np.ndarray) else value


def _layout(host: np.ndarray) -> tuple:
    return host.shape, host.dtype


class Snapshot:
    def __init__(self) -> None:
        self._holders: list[object] = []
        self._names: list[str] = []
        self._mappings: list[dict] = []
        self._keys: list[object] = []
        self._iterables: list[Any] = []
        self._attributes: list[object] = []
        self._entries: list[object] = []
        self._members: list[object] = []
        self._lengths: list[int] = []
        self._sized: list[Any] = []
        self._buffers: list[tuple[Any, tuple, bytes]] = []
        self._known: set[tuple] = set()

    def __len__(self) -> int:
        return len(self._known) + len(self._members)

    def _is_new(self, *key: object) -> bool:
        count = len(self._known)
        self._known.add(key)
        return len(self._known) > count

    def attribute(self, holder: object, name: str) -> Any:
        value = getattr(holder, name, MISSING)
        if self._is_new(id(holder), "attribute", name):
            self._holders.append(holder)
            self._names.append(name)
            self._attributes.append(value)
        return value

    def entry(self, mapping: dict, key: object) -> Any:
        value = dict.get(mapping, key, MISSING)
        if self._is_new(id(mapping), "entry", key):
            self._mappings.append(mapping)
            self._keys.append(key)
            self._entries.append(value)
        return value

    def length(self, sized: Any) -> None:
        if self._is_new(id(sized), "length"):
            self._sized.append(sized)
            self._lengths.append(len(sized))

    def members(self, container: Any) -> list[object]:
        """Of one of the `CONTAINERS`: a dict's keys, and its values."""
        parts = [container, container.values()] if isinstance(container, dict) else [container]
        found = list(itertools.chain(*parts))
        if self._is_new(id(container), "members"):
            self.length(container)
            self._iterables += parts
            self._members += found
        return found

    def contents(self, buffer: Any) -> None:
        """Of one of the `BUFFERS`."""
        if self._is_new(id(buffer), "contents"):
            host = np.asarray(buffer)
            self._buffers.append((buffer, _layout(host), host.tobytes()))

    def data(self, value: object) -> None:
        """All of nested containers and arrays."""
        if isinstance(value, BUFFERS):
            self.contents(value)
        elif isinstance(value, (*CONTAINERS, tuple)):
            for member in value if isinstance(value, tuple) else self.members(value):
                self.data(member)

    def _now(self) -> Iterator[tuple[Iterable[object], list[object]]]:
        yield map(getattr, self._holders, self._names, _ALWAYS_MISSING), self._attributes
        yield map(dict.get, self._mappings, self._keys, _ALWAYS_MISSING), self._entries
        if self._members:
            yield itertools.chain.from_iterable(self._iterables), self._members

    def _compares(self, test: Any) -> bool:
        return all([all(map(test, now, then)) for now, then in self._now()])

    def unchanged(self) -> bool:
        try:
            if self._sized and list(map(len, self._sized)) != self._lengths:
                return False
            if not self._compares(operator.is_) and not self._compares(same):
                return False
        except (ValueError, RuntimeError):  # a cell was emptied, or a thread changes a container
            return False
        for buffer, layout, kept in self._buffers:
            host = np.asarray(buffer)
            plain = host.flags.c_contiguous and host.dtype.kind in "biufc"
            if _layout(host) != layout or not kept.startswith(
                host.data if plain else host.tobytes()
            ):
                return False
        return True
