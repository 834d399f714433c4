"""What a function reads besides its arguments, so that a trace of it is reused only while valid.

Its code is searched for globals, closed-over names and their attributes, and so is that of the
functions it calls. Whatever cannot be watched, such as a random generator or an object that is
passed on whole, makes it count as changed at every call.
"""

import builtins
import dis
import enum
import functools
import math
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dpkernels.kernels.capture import is_own, same, snapshot

_LARGEST_TABLE = 1024
_CONSTANTS = (bool, int, float, complex, str, range, type(None), np.generic, np.dtype, enum.Enum)
_PURE_BUILTINS = (
    "abs all any bool complex divmod enumerate float int isinstance len list max min pow print "
    "range reversed round sum tuple zip"
)
_PURE = {
    id(each): each
    for each in [
        *(getattr(builtins, name) for name in _PURE_BUILTINS.split()),
        *vars(math).values(),
        *(np.where, np.dtype, np.finfo, np.iinfo, functools.reduce),
        *(operator.add, operator.mul),
    ]
}
_SHUFFLES = ("COPY", "SWAP", "DUP_TOP", "DUP_TOP_TWO", "ROT_TWO", "ROT_THREE")
_LITERALS = ("LOAD_CONST", "LOAD_SMALL_INT")


class _UnwatchableError(Exception):
    pass


def _only_counts(following: Sequence[dis.Instruction]) -> bool:
    """Whether a name's load goes on as `name += 1`, `name.calls += 1` or `name[0] += 1` do."""
    names = [each.opname for each in following if each.opname not in _SHUFFLES]
    kept = [each for each in following if each.opname not in _SHUFFLES]
    for at, each in enumerate(kept[:-1]):
        if each.opname == "INPLACE_ADD" or (each.opname, each.argrepr) == ("BINARY_OP", "+="):
            before = {*_LITERALS, "LOAD_ATTR", "BINARY_SUBSCR"}.issuperset(names[:at])
            stored = names[at + 1] in ("STORE_SUBSCR", "STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL")
            return bool(at) and before and names[at - 1] in _LITERALS and stored
    return False


@functools.lru_cache(maxsize=1024)
def _names_read(code: types.CodeType, free: frozenset[str]) -> list[tuple[bool, tuple[str, ...]]]:
    """Whether each is closed over, and its dotted parts."""
    listed = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    found = []
    for at, each in enumerate(listed):
        if each.opname == "IMPORT_NAME":
            raise _UnwatchableError
        closed = each.opname == "LOAD_DEREF" and each.argval in free
        if (closed or each.opname == "LOAD_GLOBAL") and not _only_counts(listed[at + 1 : at + 12]):
            parts = [each.argval]
            while listed[at + len(parts)].opname in ("LOAD_ATTR", "LOAD_METHOD"):
                parts.append(listed[at + len(parts)].argval)
            found.append((closed, tuple(parts)))
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            found += _names_read(inner, free.intersection(inner.co_freevars))
    return list(dict.fromkeys(found))


class Surroundings:
    """`own_code` gives the function behind a wrapper, or None for one that never changes."""

    def __init__(self, function: object, own_code: Callable[[object], object]) -> None:
        self._own_code = own_code
        self._watched: list[tuple[Callable[[], object], object]] = []
        self._seen: set[int] = set()
        try:
            self._follow(function)
            self._sure = True
        except (_UnwatchableError, AttributeError, KeyError, ValueError):
            self._sure = False

    def unchanged(self) -> bool:
        try:
            for read, then in self._watched:
                now = read()
                if now is not then and not same(now, then):
                    return False
        except (AttributeError, KeyError, ValueError):
            return False
        return self._sure

    def _watch(self, read: Callable[[], object]) -> None:
        value = read()
        if isinstance(value, types.BuiltinMethodType) and value.__name__ == "append":
            return  # a log, which is only written
        self._follow(value)
        self._watched.append((read, snapshot(value)))

    def _follow(self, value: Any) -> None:
        value = self._own_code(value)
        if (
            isinstance(value, (*_CONSTANTS, np.ufunc))
            or id(value) in _PURE
            or id(value) in self._seen
        ):
            return
        if isinstance(value, type) and issubclass(value, (np.generic, Exception)):
            return
        if type(value) is np.ndarray and value.size <= _LARGEST_TABLE and value.dtype != object:
            return
        if type(value) in (tuple, list, dict) and len(value) <= _LARGEST_TABLE:
            for member in value.values() if type(value) is dict else value:
                self._follow(member)
        elif type(value) is not types.FunctionType:
            raise _UnwatchableError
        elif not is_own(value):
            self._seen.add(id(value))
            self._follow_function(value)

    def _follow_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        self._watched.append((functools.partial(getattr, function, "__code__"), code))
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._watch(functools.partial(getattr, function, name))
        for closed, (root, *attributes) in _names_read(code, frozenset(code.co_freevars)):
            if closed:
                cell = (function.__closure__ or ())[code.co_freevars.index(root)]
                path = ".".join(["cell_contents", *attributes])
                self._watch(functools.partial(operator.attrgetter(path), cell))
                continue
            read = functools.partial(function.__globals__.get, root, getattr(builtins, root, None))
            if attributes:
                read = functools.partial(_through, read, operator.attrgetter(".".join(attributes)))
            self._watch(read)


def _through(read: Callable[[], object], attributes: Callable[[object], object]) -> object:
    return attributes(read())
