"""A kernel, its helpers and its constants as plain data: the cache key, and the compiler's
input."""

import ast
import cmath
import enum
import functools
import math
import textwrap
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from dpkernels.compiler.request import CapturedFunction, SourceLine
from dpkernels.errors import CompileError, located_error
from dpkernels.kernels.parameters import constant_names, defaults_of
from dpkernels.kernels.text import source_of
from dpkernels.language import Builtin, advice, stock
from dpkernels.language.formula import Formula
from dpkernels.language.source import definition, dotted_name
from dpkernels.plumbing.watching.origins import is_users
from dpkernels.plumbing.watching.snapshot import MISSING, Snapshot

_STACK_PACKAGES = ("numba", "numba_dpex", "dpnp", "numpy")
_ARRAY_PACKAGES = ("dpkernels", "numpy", "dpnp", "cupy", "scipy", "torch", "jax")
_STOCK_EQUIVALENTS = {"group_barrier": "group_barrier", "PrivateArray": "private_array"}
_PLAIN_DATA = (bool, int, float, complex, str, tuple, list, np.generic, np.ndarray, np.dtype)


def python_function(value: object) -> types.FunctionType | None:
    """The function itself, or the one inside a kernel or device function of ours or
    numba-dpex's."""
    function = getattr(value, "py_func", value)
    return function if isinstance(function, types.FunctionType) else None


def _package_of(value: object) -> str:
    return (getattr(value, "__module__", None) or type(value).__module__).partition(".")[0]


def _is_read_by_numba(value: object) -> bool:
    """Whether the compiler looks up its attributes itself."""
    is_enum = isinstance(value, enum.EnumMeta) and not issubclass(value, stock.Choice)
    return is_enum or isinstance(value, np.ndarray)


def is_own(function: types.FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).startswith("dpkernels.")


@functools.lru_cache(maxsize=1024)
def _outline(source: str) -> tuple[tuple[tuple[str, int], ...], bool]:
    """The dotted names that a function reads, each with its first line; and whether it loops."""
    pending: list[ast.AST] = list(reversed(definition(source, 1).body))
    reads: dict[str, int] = {}
    has_loops = False
    while pending:
        node = pending.pop()
        has_loops |= isinstance(node, (ast.For, ast.While))
        if name := dotted_name(node):
            reads.setdefault(name, node.lineno)  # type: ignore[attr-defined]
        else:
            annotation = getattr(node, "annotation", None)
            pending += reversed([x for x in ast.iter_child_nodes(node) if x is not annotation])
    return tuple(reads.items()), has_loops


class Capture:
    """`program` holds one record per function, the kernel first; `places` says where each
    stands."""

    def __init__(self, kernel: types.FunctionType, constants: Mapping[str, object]) -> None:
        self._kernel, self._constants = kernel, constants
        self.program: list[CapturedFunction] = []
        self.places: list[SourceLine] = []
        self._numbers: dict[types.FunctionType, int] = {}
        self._open: list[types.FunctionType] = []
        self.snapshot = Snapshot()  # of every helper and constant
        self._shown: dict[str, object] = {}
        self.has_users_loops = False
        self._add(kernel)

    def listing(self) -> str:
        """The kernel for a person to read: its constants and formulas, its helpers, and itself."""
        constants = [
            value.listing(name) if isinstance(value, Formula) else f"{name} = {value!r}"
            for name, value in self._shown.items()
        ]
        functions = [textwrap.dedent(record.source) for record in reversed(self.program)]
        return "\n\n".join(
            filter(None, ["\n".join(constants) + "\n" * bool(constants), *functions])
        )

    def _add(self, function: types.FunctionType) -> int:
        if function in self._open:
            raise CompileError(f"{function.__name__} calls itself, and devices have no recursion")
        if function in self._numbers:
            return self._numbers[function]
        self._numbers[function] = len(self.program)
        source, first_line = source_of(function), function.__code__.co_firstlineno
        if not is_own(function):  # a notebook's autoreload changes these in place
            for attribute in ("__code__", "__defaults__", "__kwdefaults__"):
                self.snapshot.data(self.snapshot.attribute(function, attribute))
        record = CapturedFunction(source, {}, {}, constant_names(function))
        self.program.append(record)
        self.places.append(SourceLine(function.__code__.co_filename, first_line))
        self._open.append(function)
        reads, has_loops = _outline(source)
        self.has_users_loops |= has_loops and not is_own(function)
        for name, line in reads:
            self._bind(function, name.split("."), record.names, first_line + line - 1)
        for name, value in defaults_of(function).items() if function is not self._kernel else ():
            record.defaults[name] = self._encoded(f"the default of {name}", value, first_line)
        self._open.pop()
        return self._numbers[function]

    def _bind(self, function: types.FunctionType, parts: list[str], names: dict, line: int) -> None:
        code, root = function.__code__, parts[0]
        # What never changes goes to a snapshot that nobody looks at.
        watching = Snapshot() if is_own(function) else self.snapshot
        if function is self._kernel and root in self._constants:
            value: object = self._constants[root]
        elif root in code.co_freevars:
            cell = (function.__closure__ or ())[code.co_freevars.index(root)]
            value = watching.attribute(cell, "cell_contents")
        elif root in function.__globals__ and root not in code.co_varnames + code.co_cellvars:
            value = watching.entry(function.__globals__, root)
        else:
            return
        used = 1
        while used < len(parts) and not _is_read_by_numba(value):
            following = getattr(value, parts[used], MISSING)
            if following is MISSING and isinstance(value, types.ModuleType):
                guess = advice.spelling(parts[used], getattr(value, "__all__", dir(value)))
                cause = f"{'.'.join(parts[:used])} has no {parts[used]}{guess}"
                raise located_error(cause, code.co_filename, line)
            if following is MISSING:
                break
            if is_users(value) or not isinstance(value, types.ModuleType):
                watching.attribute(value, parts[used])
            value, used = following, used + 1
        name = ".".join(parts[:used])
        if name in names:
            return
        names[name] = self._encoded(".".join(parts), value, line)
        if isinstance(value, (Formula, *_PLAIN_DATA)):
            self._shown[name] = value
        watching.data(value)

    def _encoded(self, name: str, value: object, line: int) -> list:
        try:
            return self._encode(value)
        except LookupError as error:
            cause = f"a kernel cannot use {name}: {error.args[0]}"
            raise located_error(cause, self._open[-1].__code__.co_filename, line) from None

    def _encode(self, value: object) -> list:
        if isinstance(value, (np.generic, np.ndarray)):
            if value.dtype.kind not in "biuf" + "c" * (value.ndim == 0) or not value.size:
                raise LookupError("a constant array holds one or more real numbers")
            stored = np.asarray(
                value, "f4" if value.dtype == "f2" else value.dtype.newbyteorder("=")
            )
            return ["numpy", stored.dtype.name, stored.shape, stored.tobytes().hex()]
        if isinstance(value, enum.Enum) and _package_of(value) in _STACK_PACKAGES:
            return ["import", value.__module__, type(value).__name__, value.name]
        if isinstance(value, stock.Choice):
            return ["literal", int(value)]
        if isinstance(value, stock.Name):
            return ["import", stock.MODULE, value.name]
        if value is None or isinstance(value, (int, str)):
            return ["literal", value]
        if isinstance(value, float):
            return ["float", value.hex()]
        if isinstance(value, complex):
            return ["complex", repr(value)]
        if isinstance(value, (tuple, list)):
            return ["tuple", *map(self._encode, value)]
        if isinstance(value, np.dtype) or (
            isinstance(value, type) and issubclass(value, np.generic)
        ):
            return ["dtype", np.dtype(value).name]
        if isinstance(value, Builtin):
            return ["builtin", value.name]
        if isinstance(value, Formula):
            return ["formula", value.table()]
        return self._encode_callable(value)

    def _encode_callable(self, value: Any) -> list:
        name, package = getattr(value, "__name__", ""), _package_of(value)
        if isinstance(value, types.ModuleType):
            raise LookupError("it is a module; use one of its names")
        if isinstance(value, np.ufunc) or getattr(math, name, None) is value:
            return ["builtin", name]
        if getattr(cmath, name, None) is value:
            return ["builtin", f"cmath.{name}"]
        function = python_function(value)
        theirs = package in _ARRAY_PACKAGES and not is_own(self._open[-1])
        if function is not None and not theirs and _package_of(function) not in _STACK_PACKAGES:
            return ["function", self._add(function)]
        if package == "numba_dpex" and name in _STOCK_EQUIVALENTS:
            return ["builtin", _STOCK_EQUIVALENTS[name]]
        if package == "numba" and hasattr(value, "bitwidth"):
            return ["dtype", value.name]
        if package in ("dpnp", "dpctl") and hasattr(value, "name_"):
            return ["builtin", value.name_]
        if package == "numba_dpex" and name:
            return ["import", value.__module__, name]
        if package == "builtins" and name in ("max", "min", "abs", "float", "round", "print"):
            return ["builtin", name]
        if "random" in str(type(getattr(value, "__self__", None))).lower():
            raise LookupError("it runs on the host; pass in an array from dk.random")
        if theirs and callable(value):
            raise LookupError(f"it runs on the host, on whole arrays; {advice.instead_of(name)}")
        if hasattr(value, "shape"):
            raise LookupError("it is an array on a device; pass it as an argument")
        raise LookupError(
            "it is not a number, a tuple, a NumPy array, a dtype, a Python function or a name from "
            f"math or dpkernels.language, but a {type(value).__name__}"
        )
