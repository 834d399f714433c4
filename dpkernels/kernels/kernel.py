"""`@kernel`, and the loaded forms of one kernel."""

from __future__ import annotations

import collections
import functools
import hashlib
import re
import threading
import types
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, overload
from weakref import WeakValueDictionary

import numpy as np

from dpkernels.compiler.request import Argument, Facts, Request, Tiling
from dpkernels.errors import CompileError, KernelUnavailableError, PrecisionWarning, UnfitError
from dpkernels.kernels import text
from dpkernels.kernels.arguments import described
from dpkernels.kernels.capture import Capture, python_function
from dpkernels.kernels.parameters import Parameters, key_of
from dpkernels.kernels.store import cache, lookup
from dpkernels.plumbing.pickling import Immutable, reduce_decorated
from dpkernels.plumbing.watching.snapshot import detached
from dpkernels.runtime.backend import Device, Launcher, Run

_LONGEST_SYMBOL = 100
_MOST_SPECIALISED = 256


class Options(NamedTuple):
    """The defaults are those of the built-in kernels, whose ops validate their arguments."""

    checks_indices: bool = False
    checks_errors: bool = False  # such as a variable that has no value
    floats: str = "float32"  # what Python's are: also "float64", "python" or "numba"
    vectorise: bool = True
    sums: int = 0  # the 32-bit words that each work-item keeps in registers


@dataclass(frozen=True, slots=True)
class Loaded:
    launcher: Launcher
    capture: Capture
    needs_groups: bool
    written: list[int]
    prints: Sequence[list] = ()  # a template, and the layout of its values
    may_fail: bool = False  # whether it takes a fault record
    variables: Sequence[str] = ()  # which a fault names by their number


class _Awaited:
    """Stands for a kernel that is yet to be compiled, in a recording that never runs."""

    largest_group = 1024

    def bind(self, *arguments: object) -> Run:
        return self._refuse

    def _refuse(self, *values: object) -> None:
        raise KernelUnavailableError("a kernel is yet to be compiled")


# Equal kernels share one build, which the driver frees once nothing can launch it.
_built: WeakValueDictionary[tuple[object, bytes, str], Launcher] = WeakValueDictionary()
_recent: collections.deque[Launcher] = collections.deque(maxlen=32)  # may soon be defined again


def _symbol(name: str) -> str:
    """What a vendor's profiler shows. The prefix keeps it apart from the driver's own functions."""
    return "dk_" + re.sub(r"\W+", "_", name.encode("unicode_escape").decode())[:_LONGEST_SYMBOL]


def _bytes_of(argument: Argument) -> int:
    if argument.kind == "array":
        return 8 + 8 * argument.rank * (1 if argument.contiguous else 2)
    if argument.kind == "scalar":
        return max(np.dtype(argument.dtype).itemsize, 4 if argument.dtype == "float32" else 8)
    return sum(map(_bytes_of, argument.members))


def _argument_bytes(rank: int, arguments: list[Argument], checked: bool) -> int:
    return 8 * ((1 if rank == 1 else 3 * rank) + checked) + sum(map(_bytes_of, arguments))


class Kernel(Immutable):
    """A Python function that `launch` runs once per work-item."""

    def __init__(
        self,
        function: types.FunctionType,
        options: Options,
        name: str = "",
        constants: Mapping[str, object] | None = None,
    ) -> None:
        self.py_func = function
        self.__name__, self.__doc__ = name or function.__name__, function.__doc__
        self._parameters = Parameters(function, self.__name__)
        self._constants = constants or {}
        self._specialised: dict[Hashable, Kernel] = {}
        self.options = options
        self._capture: Capture | None = None
        self._loaded: dict[tuple, Loaded] = {}
        self._lock = threading.RLock()

    def __repr__(self) -> str:
        return f"<kernel {self.__name__}>"

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return reduce_decorated(self, self.py_func, functools.partial(Kernel, options=self.options))

    def __call__(self, *arguments: object, **keywords: object) -> None:
        raise TypeError(f"run a kernel with dk.launch({self.__name__}, shape, *arguments)")

    def __getitem__(self, grid: object) -> None:
        self()

    @property
    def parameters(self) -> Parameters:
        if self._parameters.code is not self.py_func.__code__:  # a notebook's autoreload
            self._parameters, self._specialised = Parameters(self.py_func, self.__name__), {}
        return self._parameters

    def specialised(self, given: Mapping[str, object]) -> Kernel:
        """The kernel with its constexpr parameters fixed at these values."""
        if not (names := self._parameters.constants):
            return self
        key = tuple([self.key_of(name, given[name]) for name in names])
        if (found := self._specialised.get(key)) is None:
            if len(self._specialised) >= _MOST_SPECIALISED:
                self._specialised.clear()
            constants = {name: detached(given[name]) for name in names}
            found = Kernel(self.py_func, self.options, self.__name__, constants)
            self._specialised[key] = found
        return found

    def key_of(self, parameter: str, value: object) -> Hashable:
        try:
            return key_of(value)
        except TypeError as error:
            error.args = (f"{self.__name__}: argument {parameter}: {error}",)
            raise

    def captured(self) -> Capture:
        with self._lock:
            if self._capture is None or not self._capture.snapshot.unchanged():
                self._loaded = {}
                self._capture = Capture(self.py_func, self._constants)
            return self._capture

    def variant(
        self,
        device: Device,
        rank: int,
        signature: tuple,
        checked: bool | None,
        tiling: Tiling | None,
    ) -> Loaded:
        """`checked` is True to check everything, and None where no index needs a check."""
        key = (device.context, device.tuning, rank, signature, checked, tiling)
        loaded = self._loaded.get(key)
        if loaded is not None and (not (seen := loaded.capture.snapshot) or seen.unchanged()):
            return loaded
        with self._lock:
            capture = self.captured()
            if key not in self._loaded:
                loaded = self._load(capture, device, rank, signature, checked, tiling)
                if isinstance(loaded.launcher, _Awaited):
                    return loaded
                self._loaded[key] = loaded
            return self._loaded[key]

    def _load(
        self, capture: Capture, device: Device, rank: int, signature: tuple, checked: bool | None,
        tiling: Tiling | None,
    ) -> Loaded:  # fmt: skip
        name, limits, options = self.__name__, device.limits, self.options
        arguments, floats = described(signature, device, options.floats)
        errors = checked or options.checks_errors
        indices = checked or (options.checks_indices and checked is not None)
        request = Request(
            _symbol(name), capture.program, rank, arguments, floats, indices, errors,
            options.vectorise, tiling,
        )  # fmt: skip
        # A GPU's compiler would refuse it without a word, and after a long time.
        if (needed := _argument_bytes(rank, arguments, errors)) > limits.argument_bytes:
            raise ValueError(
                f"{name} has {needed:,} bytes of arguments, and {device.filter_string} takes "
                f"{limits.argument_bytes:,}; give it fewer arrays, or leave the fusing to dk.jit"
            )
        on_host = device.kind == "cpu" and device.tuning == "cpu"
        target = "spirv-host" if on_host else device.target
        pointers = sum(argument.kind == "array" for argument in arguments)
        if (binary := lookup.obtain(name, request, capture.places, target)) is None:
            return Loaded(_Awaited(), capture, False, list(range(pointers)))
        code, facts = binary
        exchanged = facts.exchanged_bytes * limits.exchange_slots
        if (needed := facts.local_bytes + exchanged) > limits.local_bytes:
            share = f" ({exchanged:,} for its group operations)" * bool(exchanged)
            raise UnfitError(
                f"{name} needs {needed:,} bytes of local memory{share}, and "
                f"{device.filter_string} has {limits.local_bytes:,}"
            )
        if facts.uses_float64 and not limits.float64:
            raise TypeError(f"{name} computes in float64, which {device.filter_string} lacks")
        if facts.uses_float64 and facts.names_float64 and floats in ("float32", "python"):
            warnings.warn_explicit(
                f"{name} has no float64 argument but computes in float64, which is slow or "
                "missing on GPUs; look for a float64 constant or cast",
                PrecisionWarning,
                *capture.places[0],
            )
        records = bool(facts.prints) + facts.may_fail
        launcher = self._build(device, code, facts, pointers + records)
        return Loaded(
            launcher,
            capture,
            facts.needs_groups,
            facts.written,
            facts.prints,
            facts.may_fail,
            facts.variables,
        )

    def _build(self, device: Device, code: bytes, facts: Facts, pointers: int) -> Launcher:
        # int64 and uint64 may compile to the same code, and yet are passed differently.
        build = device.context, hashlib.sha256(code).digest(), facts.formats
        if (launcher := _built.get(build)) is None:
            try:
                launcher = _built[build] = device.load(
                    code,
                    facts.symbol,
                    facts.formats,
                    pointers,
                    self.options.sums,
                    cache.MachineCode(),
                )
            except CompileError as error:
                raise CompileError(
                    f"the driver of {device.filter_string} ({device.driver_version}) cannot build "
                    f"{self.__name__}: {error}"
                ) from None
            _recent.append(launcher)
        return launcher


@overload
def kernel(function: Callable[..., None], *, checked: bool = True) -> Kernel: ...
@overload
def kernel(*, checked: bool = True) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(
    function: Callable[..., None] | None = None, *, checked: bool = True
) -> Kernel | Callable[[Callable[..., None]], Kernel]:
    """Mark `function(item, *arguments)` as a kernel. It is compiled at its first launch.

    An index outside its array touches nothing and raises IndexError, unless `checked` is False.
    A parameter annotated with `dl.constexpr` is a compile-time constant: each value compiles anew.
    """
    if function is None:
        return functools.partial(kernel, checked=checked)
    plain = python_function(function)
    if plain is None:
        raise TypeError(f"kernel: expected a Python function, got {type(function).__name__}")
    made = Kernel(plain, Options(checked, checks_errors=True, floats="python"))
    text.remember(plain)
    return made


def builtin_kernel(function: Any) -> Kernel:
    return Kernel(function, Options())


def serial_kernel(function: Any, name: str = "", sums: int = 0) -> Kernel:
    """A built-in kernel whose work-items each do a long job, so the driver need not vectorise."""
    return Kernel(function, Options(vectorise=False, sums=sums), name)


def with_numbas_types(function: Callable[..., None], checked: bool = True) -> Kernel:
    made = kernel(function, checked=checked)
    made.options = made.options._replace(floats="numba")
    return made


@functools.lru_cache(maxsize=1024)
def adopt(foreign: Any) -> Kernel:
    """Our kernel for one of numba-dpex's."""
    if not hasattr(foreign, "py_func"):
        raise TypeError(
            "launch: expected a function decorated with @dk.kernel or @dpex.kernel, "
            f"got {type(foreign).__name__}"
        )
    return with_numbas_types(foreign)
