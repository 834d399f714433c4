"""Finding all that a function may read, before it runs.

A chain such as `self.config.rate` is watched link by link. The value at its end escapes: anything
may be done with it. So a container is watched whole; a function's code is searched in turn; and an
object is watched in each attribute that any of that code reads from an unknown owner.
"""

import builtins
import collections
import dataclasses
import functools
import inspect
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from dpkernels.plumbing.branches import attribute_names
from dpkernels.plumbing.pickling import Immutable
from dpkernels.plumbing.watching import origins
from dpkernels.plumbing.watching.bytecode import Link, Read, Scope, Use, surveyed
from dpkernels.plumbing.watching.origins import is_users, package_of
from dpkernels.plumbing.watching.snapshot import BUFFERS, CONTAINERS, MISSING, Snapshot

_MOST_VALUES = 1_000_000
_GEOMETRY = ("shape", "dtype", "ndim", "size")
_LOGGING = ("append", "extend", "add")
_REFLECTION = (getattr, hasattr, vars, dir)
_MAKING = ("__init__", "__post_init__", "__new__")
_NOT_CALLED = (*_MAKING, "__repr__", "__del__", "__getstate__", "__setstate__", "__reduce__")
_BOUND = (types.FunctionType, classmethod, staticmethod, property, functools.cached_property)


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _is_held(value: object, name: str) -> bool:
    return name in attribute_names(value)


class Watcher:
    """`roots` are a function and the objects that it is given. Of `kinds` it gets instances."""

    def __init__(self, roots: Iterable[object], kinds: Iterable[type] = ()) -> None:
        self.questions: set[str] = set()
        self.literals: list[object] = []
        self.device_arrays: list[object] = []
        self.meets_device_library = False
        self._snapshot, self._repeatable = Snapshot(), True
        self._generators: list[tuple[Any, object]] = []
        self._waiting: collections.deque[object] = collections.deque(roots)
        self._seen: dict[object, object] = {}
        self._loose: set[str] = set()
        self._reflects = False
        self._open: list[tuple[object, set[str]]] = []  # objects, and their names not yet read
        for kind in filter(is_users, kinds):
            self._object(kind)
        self._search()

    def settle(self) -> None:
        """Once the function has run: if it drew random numbers, it must run at each call."""
        self._repeatable &= all(origins.state_of(each) == then for each, then in self._generators)
        self._generators, self._seen, self._open, self.device_arrays = [], {}, [], []

    def unchanged(self) -> bool:
        return self._repeatable and self._snapshot.unchanged()

    def _search(self) -> None:
        while self._waiting or self._read_loose_names():
            if len(self._snapshot) > _MOST_VALUES:
                self._snapshot, self._repeatable = Snapshot(), False
                return
            if self._waiting:
                self._escape(self._waiting.popleft())

    def _read_loose_names(self) -> bool:
        found = False
        for value, unread in list(self._open):
            names = set(unread) if self._reflects else unread & self._loose
            unread -= names
            if self._reflects and type(held := getattr(value, "__dict__", None)) is dict:
                self._snapshot.length(held)
            for name in sorted(names):
                self._follow(value, [Link(True, name)], Use.VALUE)
                found = True
        return found

    def _is_new(self, key: object, *kept: object) -> bool:
        return self._seen.setdefault(key, kept) is kept

    def _escape(self, value: object) -> None:
        if (
            value is MISSING
            or isinstance(value, origins.INERT)
            or not self._is_new(id(value), value)
        ):
            return
        if origins.is_device_array(value):
            self.device_arrays.append(value)
            self.meets_device_library |= type(value).__name__ == "usm_ndarray"
        elif isinstance(value, BUFFERS):
            self._snapshot.contents(value)
        elif isinstance(value, origins.GENERATORS):
            self._generators.append((value, origins.state_of(value)))
        elif isinstance(value, Immutable):
            self._waiting.append(value.inlined_function)
        elif isinstance(
            value, (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
        ):
            self._method(value)
        elif isinstance(value, functools.partial):
            self._waiting += (value.func, *value.args, value.keywords)
        elif isinstance(value, types.FunctionType):
            self._function(value, MISSING)
        elif isinstance(value, (type, types.ModuleType)) and not is_users(value):
            self._library_code(value)
        else:
            self._instance(value)

    def _library_code(self, value: object) -> None:
        self.meets_device_library |= package_of(value) in origins.DEVICE_LIBRARIES
        self._reflects |= value in _REFLECTION
        self._repeatable &= isinstance(value, type) or not origins.is_unrepeatable(value, True)

    def _method(self, method: Any) -> None:
        function = getattr(method, "__func__", method)
        if isinstance(function, types.FunctionType) and is_users(function):
            self._function(function, method.__self__)
            return
        self._library_code(function)
        if not isinstance(method.__self__, types.ModuleType):
            self._waiting += (method.__self__, function)

    def _instance(self, value: object) -> None:
        kind = value if isinstance(value, type) else type(value)
        if isinstance(value, CONTAINERS):
            self._waiting += self._snapshot.members(value)
        elif isinstance(value, (tuple, frozenset)):
            self._waiting += value
        elif isinstance(value, types.MappingProxyType):
            self._waiting += self._snapshot.members(value.values())
        elif hasattr(type(value), "__next__"):
            self._repeatable = False
        elif package_of(value) in origins.DEVICE_LIBRARIES:
            self.meets_device_library |= callable(value)
            return
        if is_users(value) or type(value) is types.SimpleNamespace:
            self._object(value)
        for name in _MAKING if value is kind else self._read_by_libraries(value):
            self._follow(value, [Link(True, name)], Use.VALUE)

    def _read_by_libraries(self, value: object) -> Iterator[str]:
        """What code that is not searched may take from an object."""
        kinds = type(value).__mro__[:-1]
        if dataclasses.is_dataclass(value) and is_users(value):
            yield from (field.name for field in dataclasses.fields(value))
        libraries = {package_of(kind) for kind in kinds if not is_users(kind)}
        if isinstance(value, types.ModuleType) or type(value) is types.SimpleNamespace:
            return
        if origins.OWN in libraries:
            # Our methods take their parameters as an argument, and look after our own objects.
            public = {name for name in attribute_names(value) if not name.startswith("_")}
            self._open.append((value, set(public)))
            for name, member in ((each, getattr(value, each, None)) for each in public):
                yield from [name] * (type(member) is not dict and package_of(member) != origins.OWN)
            for members in (vars(kind) for kind in kinds if is_users(kind)):
                yield from (name for name in members if not _is_special(name))
        elif not is_users(value) or libraries - {"builtins", "abc", "typing"}:
            yield from attribute_names(value)

    def _object(self, value: object) -> None:
        """One of the user's: an instance, a class or a module."""
        kinds = (value if isinstance(value, type) else type(value)).__mro__
        defined = {name: x for kind in kinds if is_users(kind) for name, x in vars(kind).items()}
        names = {name for name in (*attribute_names(value), *defined) if not _is_special(name)}
        self._open.append((value, names))
        for name, member in defined.items():
            if _is_special(name) and isinstance(member, _BOUND) and name not in _NOT_CALLED:
                self._follow(value, [Link(True, name)], Use.VALUE)
        if isinstance(defined.get("__call__"), Immutable) or _is_held(value, "__wrapped__"):
            self._waiting += (defined.get("__call__"), getattr(value, "__wrapped__", None))
            self._reflects |= "__getattr__" in defined

    def _function(self, function: types.FunctionType, receiver: object) -> None:
        if not self._is_new((id(function), id(receiver)), function, receiver):
            return
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        if not is_users(function):
            self._library_code(function)
            closed = (each.cell_contents for each in cells.values() if each != types.CellType())
            self._waiting += (each for each in closed if not isinstance(each, CONTAINERS))
            return
        code = self._snapshot.attribute(function, "__code__")
        for name in ("__defaults__", "__kwdefaults__"):
            self._waiting.append(self._snapshot.attribute(function, name))
        survey = surveyed(code, receiver is not MISSING)
        self._loose |= survey.loose
        self._reflects |= "__dict__" in code.co_names
        self.questions |= survey.questions
        self.literals += survey.literals
        if receiver is not MISSING and not any(
            r.scope is Scope.FIRST_ARGUMENT for r in survey.reads
        ):
            self._waiting += [receiver] * (not code.co_argcount or bool(survey.loose))
        for read in survey.reads:
            self._read(read, function, cells, receiver)

    def _read(
        self, read: Read, function: types.FunctionType, cells: dict[str, Any], receiver: object
    ) -> None:
        scope, root, links, use = read
        if scope is Scope.FIRST_ARGUMENT:
            self._follow(receiver, links, use)
        elif scope is Scope.CLOSURE and root != "__class__" and cells[root] != types.CellType():
            self._follow(cells[root], [Link(True, "cell_contents"), *links], use)
        elif scope is Scope.IMPORT:
            loaded = [
                x for name, x in list(sys.modules.items()) if f"{name}.".startswith(f"{root}.")
            ]
            self._waiting += filter(is_users, loaded)
            self._repeatable &= bool(loaded) and root not in ("random", "time", "numpy.random")
            self.meets_device_library |= root.partition(".")[0] in origins.DEVICE_LIBRARIES
        elif scope is Scope.GLOBAL and root == "super":
            self._inherited(receiver, function.__code__)
        elif scope is Scope.GLOBAL and root not in function.__globals__ and root in vars(builtins):
            self._waiting.append(vars(builtins)[root])
        elif scope is Scope.GLOBAL:
            self._follow(function.__globals__, [Link(False, root), *links], use)

    def _inherited(self, receiver: object, code: types.CodeType) -> None:
        for kind in filter(is_users, type(receiver).__mro__):
            for name in filter(vars(kind).__contains__, code.co_names):
                self._bound(vars(kind)[name], receiver)

    def _bound(self, member: object, holder: object) -> None:
        """What a class defines, as an instance or the class itself gets it."""
        kind, instance = (holder, MISSING) if isinstance(holder, type) else (type(holder), holder)
        receiver = {classmethod: kind, staticmethod: MISSING}.get(type(member), instance)
        for name in ("__func__", "fget", "func", "inlined_function"):
            member = getattr(member, name, None) or member
        if isinstance(member, types.FunctionType) and is_users(member):
            self._function(member, receiver)
        else:
            self._waiting += (member, holder)

    def _follow(self, value: object, links: Iterable[Link], use: Use) -> None:
        remaining = collections.deque(links)
        while remaining and value is not MISSING:
            link = remaining.popleft()
            value = self._linked(value, link, use is Use.COUNTER and not remaining)
        self._loose.update(str(key) for is_attribute, key in remaining if is_attribute)
        if use is Use.BARE_CALL and callable(value) and not is_users(value):
            self._repeatable &= not origins.is_unrepeatable(value, False)
        if use is Use.LENGTH and isinstance(value, (*CONTAINERS, *BUFFERS)):
            self._snapshot.length(value)
        elif use is not Use.TARGET or isinstance(value, BUFFERS) or origins.is_device_array(value):
            self._waiting.append(value)

    def _linked(self, value: Any, link: Link, only_counts: bool) -> object:
        """The next value of a chain; MISSING if it cannot be known without running code."""
        is_attribute, key = link
        if only_counts and self._is_number(value, link):
            return MISSING
        if not is_attribute and type(value).__dict__.get("__getitem__") is dict.__getitem__:
            return self._snapshot.entry(value, key)
        if isinstance(value, BUFFERS) and key in _GEOMETRY:
            self._snapshot.attribute(value, "shape")
        elif (
            not is_attribute
            or isinstance(value, (*BUFFERS, *origins.INERT, *origins.GENERATORS))
            or origins.is_device_array(value)
        ):
            self._waiting.append(value)
        elif not (type(value) in CONTAINERS and key in _LOGGING):
            return self._attribute(value, str(key))
        return MISSING

    @staticmethod
    def _is_number(value: object, link: Link) -> bool:
        if link.is_attribute:
            return type(getattr(value, str(link.key), None)) in (int, float)
        if isinstance(value, dict):
            return type(value.get(link.key, 0)) in (int, float)
        return type(value) is list and all(type(each) in (int, float) for each in value)

    def _attribute(self, value: object, name: str) -> object:
        if isinstance(value, (types.ModuleType, type)) and not is_users(value):
            return getattr(value, name, MISSING)
        if isinstance(value, (types.ModuleType, types.CellType)):
            return self._snapshot.attribute(value, name)
        member = inspect.getattr_static(value, name, MISSING)
        runs = hasattr(type(member), "__get__") and (callable(member) or isinstance(member, _BOUND))
        if not runs or (_is_held(value, name) and not isinstance(value, type)):
            return self._snapshot.attribute(value, name)
        if is_users(value):
            self._snapshot.attribute(value if isinstance(value, type) else type(value), name)
            if type(held := getattr(value, "__dict__", None)) is dict:
                self._snapshot.entry(held, name)
        self._bound(member, value)
        return MISSING
