"""NumPy's operators, methods and indexing for traced arrays."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dpkernels.core.op import Op
from dpkernels.core.placement import is_on_host, on_device, shares_memory
from dpkernels.core.tracer import innermost, is_differentiated
from dpkernels.functions import reductions, views
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.op import anonymous
from dpkernels.functions.indexing.subscripts import index
from dpkernels.functions.products.matmul import matmul
from dpkernels.language.expression import NUMBERS, Expression
from dpkernels.language.primitives import BINARY_OPERATORS, ON_NUMBERS, install_operators
from dpkernels.plumbing import trees
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array, Traced, in_c_order
from dpkernels.runtime.programs.numbers import Number, derive, example
from dpkernels.transforms.updates import in_place

_UPDATES = {f"__i{name}__": name for name in (*BINARY_OPERATORS, "matmul")}


@functools.cache
def _small_power(exponent: int) -> Op:
    return anonymous("power", Expression.trace(lambda x: x**exponent, 1), ("x",))


def _operate(name: str, *operands: Any) -> Any:
    if name in ("equal", "not_equal") and isinstance(operands[1], (str, type(None))):
        return NotImplemented
    if all(isinstance(example(each), NUMBERS) for each in operands):
        found = derive(ON_NUMBERS[name], *operands)
        is_flag = type(found) is Number and type(found.example) is bool
        return found.pinned() if is_flag and found.recording.pins_flags else found
    if name == "power" and type(operands[1]) is int and 1 <= operands[1] <= 4:
        return _small_power(operands[1])(operands[0])
    return catalogue.BY_NAME[name](*operands)


def _assign(x: Traced, given: object, value: Any) -> None:
    parts = given if isinstance(given, tuple) else (given,)
    basic = all(
        each is None or each is ... or isinstance(each, (slice, int, np.integer)) for each in parts
    )
    if is_differentiated(x) or is_differentiated(value) or not basic or bool in map(type, parts):
        raise TypeError(
            "a traced array cannot be assigned to in a gradient, or through an index array; build "
            "a new one with dk.where or dk.concatenate"
        )
    target = index(x, given)
    if isinstance(example(value), NUMBERS):
        value = derive(x.dtype.type, value)
    elif value is not target:
        value = catalogue.astype(arrays.asarray(value, device=x.home), x.dtype)
    catalogue.copy(value, target)


def _update(name: str, x: Traced, other: object) -> Any:
    """`x += other` and its kin. In a derivative that rebinds the name; otherwise it writes."""
    plain = getattr(operator, f"__{name}__")
    if x.is_number:
        return plain(x, other)
    if is_differentiated(x) or is_differentiated(other):
        return in_place(x, other, plain)
    if name == "matmul":
        return catalogue.copy(plain(x, other), x)
    return catalogue.BY_NAME[BINARY_OPERATORS[name]](x, other, x)


def _is_in_c_order(x: Array) -> bool:
    strides = arrays.describe(innermost(x)).strides
    return in_c_order(x.shape, strides[len(strides) - x.ndim :])


def _ravel(x: Traced) -> Array:
    is_view = x.home.ravels_in_place or _is_in_c_order(x)
    return views.reshape(x if is_view else catalogue.copy(x), (x.size,))


def _numpy_copies(name: str, x: Array, given: tuple, result: Traced) -> bool:
    """Where a device's array gives a view."""
    if name == "__getitem__":
        return not result.ndim and not any(part is ... for part in trees.leaves(given))
    flattens = name == "ravel" or any(each is np.ravel for each in given[:1])
    return flattens and not _is_in_c_order(x)


def as_numpy_would(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    """For a traced array that stands for one of NumPy's. Those give numbers where a device gives
    arrays without axes, and an element is a copy."""

    def call(x: Traced, *given: object, **options: object) -> Any:
        if not getattr(x, "on_host", False):
            return method(x, *given, **options)
        operands = [each for each in trees.leaves((given, options)) if hasattr(each, "shape")]
        moved, rest, named = trees.substituted((x, given, options), on_device)

        def finished(result: object) -> object:
            if result is moved and not x.is_number:
                return x
            if not isinstance(result, Traced) or not all(map(is_on_host, operands)):
                return result
            is_view = shares_memory(result, (moved, rest))
            if is_view and (x.is_number or _numpy_copies(name, x, given, result)):
                result, is_view = catalogue.copy(result), False
            updates = name in _UPDATES and not x.is_number
            return result.twin(True, not result.ndim and not is_view and not updates)  # type: ignore[attr-defined]

        return trees.substituted(method(moved, *rest, **named), finished)

    return call


def _spread_out(given: tuple) -> Any:
    return given[0] if len(given) == 1 else given


_METHODS: dict[str, Any] = {
    "__getitem__": index,
    "__setitem__": _assign,
    "__matmul__": lambda a, b: matmul(a, b),
    "__rmatmul__": lambda b, a: matmul(a, b),
    "T": property(lambda x: views.transpose(x)),
    "mT": property(lambda x: views.swap_axes(x, -1, -2)),
    "reshape": lambda x, *shape: views.reshape(x, _spread_out(shape)),
    "transpose": lambda x, *axes: views.transpose(x, _spread_out(axes) if axes else None),
    "swapaxes": views.swap_axes,
    "ravel": _ravel,
    "astype": lambda x, dtype: (
        catalogue.copy(x) if x.dtype == dtype else catalogue.astype(x, dtype)
    ),
    "copy": lambda x: catalogue.copy(x),
    "sum": lambda x, *given, **options: reductions.sum(x, *given, **options),
    "mean": lambda x, *given, **options: reductions.mean(x, *given, **options),
    "max": lambda x, axis=None, keepdims=False: reductions.max(x, axis, keepdims),
    "min": lambda x, axis=None, keepdims=False: reductions.min(x, axis, keepdims),
}


def install() -> None:
    install_operators(Number, _operate)
    install_operators(operators := type("Operators", (), {}), _operate)
    found = {name: each for name, each in vars(operators).items() if callable(each)}
    found |= {method: functools.partial(_update, name) for method, name in _UPDATES.items()}
    install_methods({**found, **_METHODS})
    setattr(Traced, "__iter__", lambda x: (x[n] for n in range(len(x))))  # noqa: B010


def install_methods(methods: Mapping[str, Callable[..., Any] | property]) -> None:
    for name, method in methods.items():
        if isinstance(method, property) and method.fget:
            setattr(Traced, name, property(as_numpy_would(method.fget, name)))
        elif callable(method):
            setattr(Traced, name, as_numpy_would(method, name))
