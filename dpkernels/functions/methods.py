"""NumPy's operators, methods and indexing for traced arrays."""

import operator
from typing import Any

from dpkernels.core.tape import Tracer, in_place
from dpkernels.functions import reductions, shapes
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.fuse import anonymous
from dpkernels.functions.indexing.subscripts import index
from dpkernels.functions.matmul import matmul
from dpkernels.language.expression import Expression
from dpkernels.language.primitives import install_operators


def _operate(name: str, *operands: Any) -> Any:
    if name == "power" and type(operands[1]) is int and 1 <= operands[1] <= 4:
        return anonymous("power", Expression.trace(lambda x: x ** operands[1], 1))(operands[0])
    if name in ("equal", "not_equal") and isinstance(operands[1], (str, type(None))):
        return NotImplemented
    return catalogue.BY_NAME[name](*operands)


def _refuse_assignment(x: Tracer, index: Any, value: Any) -> None:
    raise TypeError(
        "a traced array cannot be assigned to; build a new one with dk.where or dk.concatenate"
    )


def _spread_out(given: tuple) -> Any:
    return given[0] if len(given) == 1 else given


_METHODS: dict[str, Any] = {
    "__getitem__": index,
    "__setitem__": _refuse_assignment,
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
    "sum": lambda x, axis=None, keepdims=False: reductions.sum(x, axis, keepdims),
    "mean": lambda x, axis=None, keepdims=False: reductions.mean(x, axis, keepdims),
    "max": lambda x, axis=None, keepdims=False: reductions.max(x, axis, keepdims),
    "min": lambda x, axis=None, keepdims=False: reductions.min(x, axis, keepdims),
}


def install() -> None:
    install_operators(Tracer, _operate)
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"):
        plain = getattr(operator, name)
        setattr(Tracer, f"__i{name}__", lambda x, other, plain=plain: in_place(x, plain(x, other)))
    for name, method in _METHODS.items():
        setattr(Tracer, name, method)
