"""What decides a call's steps, as a key: all about its arguments but addresses and numbers."""

import enum
import functools
import operator
import types
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from dpkernels.language.expression import NUMBERS
from dpkernels.plumbing import branches
from dpkernels.plumbing.pickling import Immutable
from dpkernels.plumbing.watching.origins import is_users
from dpkernels.runtime import arrays
from dpkernels.runtime.backend import Device
from dpkernels.runtime.programs.numbers import Number
from dpkernels.runtime.programs.recording import Recording

Key = object  # hashable
Signer = Callable[[Any], Key]


class UnsignedError(Exception):
    """No key stands for this argument, so the call is not prepared."""


class Holder(ABC):
    """An object that programs take as the tree of arrays and values that it holds."""

    @property
    @abstractmethod
    def held(self) -> tuple: ...

    @classmethod
    @abstractmethod
    def holding(cls, held: Sequence[Any]) -> "Holder": ...

    def as_branch(self, change: Callable[[tuple], tuple]) -> tuple:
        """As a program's result: a tuple from which the object is built at each run."""
        return _branch_type(type(self))(change(self.held))


@functools.cache
def _branch_type(holder: type[Holder]) -> type[tuple]:
    return type("Held", (tuple,), {"_make": holder.holding})


class _Identity:
    """Equal for one object alone, which it keeps from being replaced by another at its address."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return type(other) is _Identity and other.value is self.value


def _contents(value: object, within: tuple[int, ...] = ()) -> Key:
    """Equal for objects that no program can tell apart, which their own == does not promise:
    it may take 2 for 2.0, or leave an attribute out."""
    kind: type = type(value)
    if kind in (int, str, type(None)):
        return value
    if kind.__eq__ is object.__eq__ or arrays.is_array(value) or id(value) in within:
        return _Identity(value)
    inner = functools.partial(_contents, within=(*within, id(value)))
    names = (
        branches.attribute_names(value) if is_users(value) or kind is types.SimpleNamespace else []
    )
    held = tuple([(name, inner(getattr(value, name, None))) for name in names])
    if isinstance(value, (tuple, list, set, frozenset, dict)):
        return kind, held, *map(inner, value.items() if isinstance(value, dict) else value)
    if held and not isinstance(value, (*NUMBERS, str, bytes)):
        return kind, held
    if not isinstance(value, Hashable):
        return _Identity(value)
    return kind, held, value if kind is types.MethodType else repr(value)


def _hashed(value: object) -> Key:
    """For a value that the user has declared static."""
    if not isinstance(value, Hashable) or isinstance(value, Number):
        raise UnsignedError(value)
    return _contents(value)


def _refuse(value: object) -> Key:
    raise UnsignedError(value)


def _itself(value: Hashable) -> Key:
    return value


def _typed(value: Hashable) -> Key:
    return type(value), value


def _spelled(value: object) -> Key:
    """1, 1.0 and True are equal, and so are 0.0 and -0.0, while NaN is not even its own equal."""
    return type(value), repr(value)


class Signers(dict[type, Signer]):
    """The signer for each type of value. Numbers count by type if `at_run_time`, else by value.

    Where the user has `declared` a value static, any other object counts by its hash.
    """

    def __init__(self, at_run_time: bool, declared: bool = False, takes_flags: bool = True) -> None:
        self.at_run_time, self._declared, self._takes_flags = at_run_time, declared, takes_flags
        branches.on_registration.append(self._forget_classes)

    def _forget_classes(self) -> None:
        for kind in branches.registered:
            self.pop(kind, None)

    def __missing__(self, kind: type) -> Signer:
        return self.setdefault(kind, self._choose(kind))

    def _choose(self, kind: type) -> Signer:
        if reader := arrays.readers[kind]:
            return reader.sign or _refuse
        if self.is_number(kind):
            return type
        if kind in branches.registered:
            return _hashed if self._declared else self._object
        if kind in (int, str, type(None), type(...), type):
            return _itself
        if issubclass(kind, (*NUMBERS, range)):
            return _spelled
        if issubclass(kind, np.dtype):
            return lambda dtype: (np.dtype, dtype.str)
        if kind is slice:
            return lambda given: (slice, STATIC[tuple]((given.start, given.stop, given.step)))
        if issubclass(kind, Device):
            return lambda device: (id(device), device)  # equal devices may differ in their queue
        if issubclass(kind, Holder):
            return lambda holder: (kind, STATIC[tuple](holder.held))
        if issubclass(kind, (Immutable, enum.Enum, types.FunctionType)):
            return _typed
        if issubclass(kind, (tuple, list, dict)):
            members = self._entries if issubclass(kind, dict) else self._members
            if not (kind.__dictoffset__ or issubclass(kind, dict)) or kind is dict:
                return members
            return lambda given: (members(given), _contents(branches.structure_of(given)))
        if self._declared:
            return _hashed
        return self._object if branches.fields_of(kind) else _refuse

    def _members(self, given: Sequence[object]) -> Key:
        return type(given), *[self[type(each)](each) for each in given]

    def _entries(self, given: dict) -> Key:
        return type(given), *[(_contents(k), self[type(v)](v)) for k, v in given.items()]

    def _object(self, given: object) -> Key:
        static = branches.structure_of(given)
        return (
            type(given),
            _contents(static) if static else None,
            self[list](branches.members(given)),
        )

    def is_number(self, kind: type) -> bool:
        if kind is bool and not self._takes_flags:
            return False
        return self.at_run_time and (kind in NUMBERS or issubclass(kind, (np.number, np.bool_)))

    def virtual(self, value: Any, recording: Recording, path: tuple) -> Any:
        """`value` with the recording's stand-ins for all that its key leaves out."""
        if arrays.is_device_array(value):
            return recording.argument(arrays.describe(value), path)
        if self.is_number(type(value)):
            return Number(recording, value, path)
        if isinstance(value, Holder):
            return value.holding(STATIC.virtual(value.held, recording, (*path, _HELD)))
        found = branches.flatten(value)
        if found is None or (self._declared and not isinstance(value, (dict, tuple, list))):
            return value
        pairs = zip(branches.accessors(value), found)
        members = [self.virtual(each, recording, (*path, key)) for key, each in pairs]
        changed = any(map(operator.is_not, members, found))
        return branches.rebuilt(value, members) if changed else value


_HELD = branches.Accessor(operator.attrgetter("held"))
STATIC = Signers(at_run_time=False)
TRACED = Signers(at_run_time=True, takes_flags=False)  # nothing can stand in for `flag is True`
# An op makes a list into an array, from its values.
ARRAY_OR_NUMBER = Signers(at_run_time=True)
ARRAY_OR_NUMBER.update({list: _refuse, tuple: _refuse})
DECLARED = Signers(at_run_time=False, declared=True)
