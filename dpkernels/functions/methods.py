"""NumPy's operators, methods and indexing for traced arrays."""

import functools
import operator
from collections.abc import Callable, Mapping

import numpy as np

from dpkernels.core.op import Op
from dpkernels.core.placement import is_on_host, on_device, shares_memory
from dpkernels.core.tracer import innermost
from dpkernels.functions import reductions, views
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.op import anonymous
from dpkernels.functions.indexing.assignment import assign
from dpkernels.functions.indexing.subscripts import index
from dpkernels.functions.products.matmul import matmul
from dpkernels.language.expression import NUMBERS, Expression
from dpkernels.language.primitives import BINARY_OPERATORS, ON_NUMBERS, install_operators
from dpkernels.plumbing import trees
from dpkernels.plumbing.choices import choice
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array, in_c_order
from dpkernels.runtime.programs.numbers import Number, derive, example
from dpkernels.runtime.traced import Traced

_UPDATES = {f"__i{name}__": name for name in (*BINARY_OPERATORS, "matmul")}


@functools.cache
def _small_power(exponent: int) -> Op:
    return anonymous("power", Expression.trace(lambda x: x**exponent, 1), ("x",))


def _operate(name: str, *operands: object) -> object:
    if name in ("equal", "not_equal") and isinstance(operands[1], (str, type(None))):
        return NotImplemented
    if all(isinstance(example(each), NUMBERS) for each in operands):
        found = derive(ON_NUMBERS[name], *operands)
        is_flag = type(found) is Number and type(found.example) is bool
        return found.pinned() if is_flag and found.recording.pins_flags else found
    if name == "power" and type(operands[1]) is int and 1 <= operands[1] <= 4:
        return _small_power(operands[1])(operands[0])
    return catalogue.BY_NAME[name](*operands)


def _update(name: str, x: Traced, other: object) -> Array:
    """`x += other` and its kin, which leave a number as it is and give a new one."""
    plain = getattr(operator, f"__{name}__")
    if getattr(x, "is_number", False) or getattr(x, "is_weak", False):
        return plain(x, other)
    if isinstance(x, Traced):
        x.was_updated = True
    if name == "matmul":
        return catalogue.copy(matmul(x, other), x)
    return catalogue.BY_NAME[BINARY_OPERATORS[name]](x, other, x)


def _is_in_c_order(x: Array) -> bool:
    strides = arrays.describe(innermost(x)).strides
    return in_c_order(x.shape, strides[len(strides) - x.ndim :])


def _ravel(x: Traced, order: str = "C") -> Array:
    if choice("ravel", "order", order, ("c", "f")) == "f":
        return _ravel(views.transpose(x))
    is_view = arrays.device_of(x).ravels_in_place or _is_in_c_order(x)
    return views.reshape(x if is_view else catalogue.copy(x), (x.size,))


def _numpy_copies(name: str, x: Array, given: tuple, result: Traced) -> bool:
    """Where a device's array gives a view."""
    if name == "__getitem__":
        return not result.ndim and not any(part is ... for part in trees.leaves(given))
    flattens = name == "ravel" or any(each is np.ravel for each in given[:1])
    return flattens and not _is_in_c_order(x)


def as_numpy_would(method: Callable[..., object], name: str) -> Callable[..., object]:
    """For a traced array that stands for one of NumPy's. Those give numbers where a device gives
    arrays without axes, and an element is a copy."""

    def call(x: Traced, *given: object, **options: object) -> object:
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


def _spread_out(given: tuple) -> object:
    return given[0] if len(given) == 1 else given


_METHODS: dict[str, Callable[..., object] | property] = {
    "__getitem__": index,
    "__setitem__": assign,
    "__matmul__": lambda a, b: matmul(a, b),
    "__rmatmul__": lambda b, a: matmul(a, b),
    "T": property(lambda x: views.transpose(x)),
    "mT": property(lambda x: views.swap_axes(x, -1, -2)),
    "reshape": lambda x, *shape, **options: views.reshape(x, _spread_out(shape), **options),
    "transpose": lambda x, *axes: views.transpose(x, _spread_out(axes) if axes else None),
    "swapaxes": views.swap_axes,
    "ravel": _ravel,
    "astype": lambda x, dtype, *, copy=True: (
        catalogue.copy(x) if copy and x.dtype == dtype else catalogue.astype(x, dtype)
    ),
    "fill": lambda x, value: assign(x, ..., value),
    "copy": lambda x, order="C": catalogue.copy(x, order=order),
    "sum": lambda x, *given, **options: reductions.sum(x, *given, **options),
    "mean": lambda x, *given, **options: reductions.mean(x, *given, **options),
    "max": lambda x, *given, **options: reductions.max(x, *given, **options),
    "min": lambda x, *given, **options: reductions.min(x, *given, **options),
}


def install() -> None:
    install_operators(Number, _operate)
    install_operators(operators := type("Operators", (), {}), _operate)
    found = {name: each for name, each in vars(operators).items() if callable(each)}
    found |= {method: functools.partial(_update, name) for method, name in _UPDATES.items()}
    install_methods({**found, **_METHODS})
    setattr(Traced, "__iter__", lambda x: (x[n] for n in range(len(x))))  # noqa: B010


def install_methods(methods: Mapping[str, Callable[..., object] | property]) -> None:
    for name, method in methods.items():
        if isinstance(method, property) and method.fget:
            setattr(Traced, name, property(as_numpy_would(method.fget, name)))
        elif callable(method):
            if getattr(method, "__name__", "") == "<lambda>" or method is _ravel:
                method.__qualname__ = name  # for Python's message about a wrong argument
            setattr(Traced, name, as_numpy_would(method, name))
