"""NumPy's operators, methods and indexing for traced arrays."""

import functools
import operator
from typing import Any

import numpy as np

from dpkernels.core import hooks
from dpkernels.core.op import Op
from dpkernels.core.tracer import in_place, is_differentiated
from dpkernels.functions import reductions, shapes
from dpkernels.functions.elementwise import catalogue, evaluation
from dpkernels.functions.elementwise.op import anonymous
from dpkernels.functions.indexing.subscripts import index
from dpkernels.functions.products.matmul import matmul
from dpkernels.language.expression import NUMBERS, Expression
from dpkernels.language.primitives import BINARY_OPERATORS, ON_NUMBERS, install_operators
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Traced
from dpkernels.runtime.programs.numbers import Number, derive, example


@functools.cache
def _small_power(exponent: int) -> Op:
    return anonymous("power", Expression.trace(lambda x: x**exponent, 1), ("x",))


def _operate(name: str, *operands: Any) -> Any:
    if name in ("equal", "not_equal") and isinstance(operands[1], (str, type(None))):
        return NotImplemented
    if all(isinstance(example(each), NUMBERS) for each in operands):
        return derive(ON_NUMBERS[name], *operands)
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
    if is_differentiated(x) or is_differentiated(other):
        return in_place(x, plain(x, other))
    if name == "matmul":
        return catalogue.copy(plain(x, other), x)
    return catalogue.BY_NAME[BINARY_OPERATORS[name]](x, other, x)


def _spread_out(given: tuple) -> Any:
    return given[0] if len(given) == 1 else given


_METHODS: dict[str, Any] = {
    "__getitem__": index,
    "__setitem__": _assign,
    "__iter__": lambda x: (x[n] for n in range(len(x))),
    "__matmul__": lambda a, b: matmul(a, b),
    "__rmatmul__": lambda b, a: matmul(a, b),
    "T": property(lambda x: shapes.transpose(x)),
    "mT": property(lambda x: shapes.swap_axes(x, -1, -2)),
    "reshape": lambda x, *shape: shapes.reshape(x, _spread_out(shape)),
    "transpose": lambda x, *axes: shapes.transpose(x, _spread_out(axes) if axes else None),
    "swapaxes": shapes.swap_axes,
    "ravel": lambda x: shapes.reshape(x, (x.size,)),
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
    hooks.add, hooks.astype, hooks.copy = catalogue.add, catalogue.astype, catalogue.copy
    hooks.full, hooks.sum_to_shape = catalogue.full, reductions.sum_to_shape
    hooks.reshape, hooks.transpose, hooks.stack = shapes.reshape, shapes.transpose, shapes.stack
    hooks.basic_index, hooks.unslice = shapes.basic_index, shapes.unslice
    hooks.broadcast_to, hooks.matmul = shapes.broadcast_to, matmul
    hooks.launch_elementwise = evaluation.launch_task
    install_operators(Traced, _operate)
    install_operators(Number, _operate)
    for name in (*BINARY_OPERATORS, "matmul"):
        setattr(
            Traced, f"__i{name}__", functools.partialmethod(lambda x, n, y: _update(n, x, y), name)
        )
    for name, method in _METHODS.items():
        setattr(Traced, name, method)
