"""What traced arrays have, and dpnp's lack: a namespace, NumPy's protocols and a few methods.

What dpnp does, it goes on doing.
"""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import NoReturn

import numpy as np
from numpy.typing import DTypeLike

from dpkernels.core.tracer import open_levels
from dpkernels.functions import statistics
from dpkernels.functions.elementwise.catalogue import equal
from dpkernels.language.primitives import BINARY_OPERATORS, OTHER_OPERATORS
from dpkernels.numpy_protocols import traced_arrays
from dpkernels.runtime import arrays, backend
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.recording import current_recording
from dpkernels.runtime.traced import CURES, Traced

Function = Callable[..., object]
_BINARY = [
    *(f"__{side}{name}__" for name in (*BINARY_OPERATORS, "matmul") for side in ("", "r", "i")),
    *(f"__{name}__" for name in ("lt", "le", "gt", "ge", "eq", "ne") if name in OTHER_OPERATORS),
]
# dpnp 0.15 has these only for some arguments, and for others it raises without a message.
_PARTIAL = ("cumsum", "cumprod", "trace", "diagonal", "repeat")
_LACKING = ("mT", "ptp", "__divmod__", "__imatmul__")
_ON_THE_HOST: dict[str, Function] = {
    "tolist": lambda x: arrays.asnumpy(x).tolist(),
    "__format__": lambda x, form: format(arrays.asnumpy(x), form),
    "__round__": lambda x, *digits: round(arrays.asnumpy(x).item(), *digits),
    "__contains__": lambda x, value: bool(statistics.any(equal(x, value))),
    "__iter__": lambda x: (x[n] for n in range(len(x))),
}


class _Memory:
    """Keeps an array alive for a NumPy view of it."""

    def __init__(self, x: Array) -> None:
        found, self._array = arrays.describe(x), x
        self.__array_interface__ = {
            "version": 3,
            "data": (found.pointer, not found.writable),
            "shape": found.shape,
            "strides": tuple(step * found.dtype.itemsize for step in found.strides),
            "typestr": found.dtype.str,
        }


def _as_numpy(x: Array, dtype: DTypeLike = None, copy: bool | None = None) -> np.ndarray:
    """A CPU's memory is the host's, so NumPy can share it."""
    if (device := arrays.device_of(x)).kind != "cpu":
        raise TypeError(
            f"NumPy cannot use an array on {device.filter_string}; copy it with dk.asnumpy(x)"
        )
    if open_levels.get() or current_recording() or not x.size:
        return arrays.asnumpy(x, dtype)  # which refuses what a transformation must follow
    device.synchronize()
    return (np.array if copy else np.asarray)(_Memory(x), dtype)


def _array_function(
    x: Array, function: Function, types: object, given: tuple, options: dict
) -> object:
    if traced_arrays.counterpart(function.__name__, function.__module__):
        return traced_arrays.array_function(x, function, types, given, options)
    return function.__wrapped__(*given, **options)  # type: ignore[attr-defined]


def _beside_numpy(own: Function, name: str) -> Function:
    """dpnp's and CuPy's operators refuse NumPy's arrays and lists."""

    @functools.wraps(own)
    def operate(x: Array, *others: object) -> object:
        return (getattr(Traced, name) if type(others[0]) in (np.ndarray, list) else own)(x, *others)

    return operate


def _with_host_indices(own: Function) -> Function:
    """dpnp's subscripts refuse NumPy's arrays and lists too, and lists as values."""

    @functools.wraps(own)
    def subscript(x: Array, key: object, *values: object) -> object:
        parts = (*(key if type(key) is tuple else (key,)), *values)
        if any(type(part) in (np.ndarray, list, tuple, range) for part in parts):
            return getattr(Traced, own.__name__)(x, key, *values)
        return own(x, key, *values)

    return subscript


def _namespace_beside(own: Function | None) -> Function:
    """Inside a transformation it is ours, as that of the traced arrays which it meets there."""

    def namespace(x: Array, /, *, api_version: str | None = None) -> ModuleType:
        is_ours = own is None or open_levels.get() or current_recording()
        return (traced_arrays.namespace if is_ours else own)(x, api_version=api_version)  # type: ignore[misc, return-value]

    return namespace


def _refuse(name: str, x: Array) -> NoReturn:
    raise AttributeError(f"an array of dpkernels has no {name}; {CURES[name]}")


def _extend(kind: type) -> None:
    if "at" in vars(kind):
        return
    members: dict[str, object] = {x: property(functools.partial(_refuse, x)) for x in CURES}
    members |= {x: _beside_numpy(getattr(kind, x), x) for x in _BINARY if hasattr(kind, x)}
    if kind.__module__.startswith("dpnp"):
        own = getattr(kind, "__array_namespace__", None)
        members |= {name: vars(Traced)[name] for name in _PARTIAL if own is None}
        members |= {x: _with_host_indices(getattr(kind, x)) for x in ("__getitem__", "__setitem__")}
        members |= {name: vars(Traced)[name] for name in _LACKING if not hasattr(kind, name)}
        members |= {
            "__array_namespace__": _namespace_beside(own),
            "__array__": _as_numpy,
            "__array_function__": _array_function,
            "__array_ufunc__": traced_arrays.array_ufunc,
        }
        members |= {name: each for name, each in _ON_THE_HOST.items() if name not in vars(kind)}
    else:
        members |= {name: each for name, each in _ON_THE_HOST.items() if not hasattr(kind, name)}
    for name, member in members.items():
        setattr(kind, name, member)


def install() -> None:
    backend.array_class_hooks.append(_extend)
    for library in filter(None, map(sys.modules.get, ("dpnp", "cupy"))):
        _extend(library.ndarray)
