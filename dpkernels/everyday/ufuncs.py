"""The methods of NumPy's ufuncs, for our elementwise ops of two operands."""

import itertools
import math
from collections.abc import Callable

from numpy.typing import DTypeLike

from dpkernels.core.placement import placed
from dpkernels.everyday import without_nan
from dpkernels.functions import arranging, creation, reductions, scans, statistics
from dpkernels.functions.arranging import (
    along,
    moveaxis,
)
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import (
    Operand,
    astype,
)
from dpkernels.functions.elementwise.op import ElementwiseOp
from dpkernels.functions.indexing.assignment import at
from dpkernels.functions.reductions import reduced_axes, reduced_shape
from dpkernels.functions.shapes import concatenate, split, stack
from dpkernels.functions.views import reshape
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array, Axes

_REDUCTIONS: dict[str, Callable[..., Array]] = {
    "add": reductions.sum, "multiply": statistics.prod, "maximum": reductions.max,
    "minimum": reductions.min, "logical_and": statistics.all, "logical_or": statistics.any,
    "fmax": without_nan.nanmax, "fmin": without_nan.nanmin,
}  # fmt: skip
_SCANS = {"add": scans.cumsum, "multiply": scans.cumprod}
_IDENTITIES = {
    "bitwise_and": -1, "bitwise_or": 0, "bitwise_xor": 0, "logical_xor": 0, "hypot": 0,
    "logaddexp": -math.inf,
}  # fmt: skip
_UPDATES = {"add": "add", "multiply": "multiply", "minimum": "min", "maximum": "max"}
_MOST_IN_TURN = 1024  # steps of an op that is not associative


def _name_of(op: ElementwiseOp, method: str) -> str:
    if op.expression.inputs != 2 or op.expression.returns_tuple:
        raise ValueError(
            f"{op.__name__}.{method} needs a function of two operands, with one result"
        )
    return op.__name__


@placed("a", "b")
def outer(op: ElementwiseOp, a: Array, b: Array, /) -> Array:
    """For each element of a with each of b."""
    _name_of(op, "outer")
    return op(reshape(a, a.shape + (1,) * b.ndim), b)


def _running(op: ElementwiseOp, x: Array) -> Array:
    """Along the first axis."""
    x = astype(x, op(along(x, 0, slice(0)), along(x, 0, slice(0))).dtype)
    if op.__name__ in _REDUCTIONS or op.__name__ in _IDENTITIES:
        return moveaxis(scans.by_doubling(op, moveaxis(x, 0, -1)), -1, 0)
    if len(x) > _MOST_IN_TURN:
        raise ValueError(
            f"{op.__name__} is not associative, so this would take {len(x):,} separate "
            "launches; write the loop with dk.scan"
        )
    return stack(list(itertools.accumulate(arranging.unstack(x), op))) if len(x) else x


def _in_pairs(op: ElementwiseOp, x: Array) -> Array:
    """Along the first axis, for an op that is associative and commutative."""
    found = creation.full((1, *x.shape[1:]), _IDENTITIES[op.__name__], device=arrays.device_of(x))
    x = (
        concatenate([astype(found, op(along(x, 0, slice(0)), along(x, 0, slice(0))).dtype), x])
        if not len(x)
        else x
    )
    while len(x) > 1:
        first, second, odd = split(x, [len(x) // 2, len(x) // 2 * 2])
        x = concatenate([paired := op(first, second), astype(odd, paired.dtype)])
    return along(astype(x, op(x, x).dtype), 0, 0)


@placed("x")
def reduce(
    op: ElementwiseOp,
    x: Array,
    /,
    axis: Axes | None = 0,
    dtype: DTypeLike = None,
    *,
    keepdims: bool = False,
) -> Array:
    """The elements along the axes, combined."""
    name, axes = _name_of(op, "reduce"), reduced_axes("reduce", x, axis)
    x = x if dtype is None else astype(x, dtype)
    if name in _REDUCTIONS:
        found = _REDUCTIONS[name](x, axes, keepdims=keepdims)
        return found if dtype is None else astype(found, dtype)
    length, rest = math.prod(x.shape[n] for n in axes), reduced_shape(x.shape, axes, False)
    if name not in _IDENTITIES and (len(axes) > 1 or not length):
        raise ValueError(f"{name}.reduce needs one axis that is not empty, got {axes} of {x.shape}")
    rows = reshape(moveaxis(x, axes, range(len(axes))), (length, *rest))
    found = _in_pairs(op, rows) if name in _IDENTITIES else along(_running(op, rows), 0, -1)
    return catalogue.copy(reshape(found, reduced_shape(x.shape, axes, keepdims)))


@placed("x")
def accumulate(op: ElementwiseOp, x: Array, /, axis: int = 0, dtype: DTypeLike = None) -> Array:
    """The running results along an axis."""
    if (name := _name_of(op, "accumulate")) in _SCANS:
        return _SCANS[name](x, axis, dtype)
    return moveaxis(
        _running(op, moveaxis(x if dtype is None else astype(x, dtype), axis, 0)), 0, axis
    )


def update_at(op: ElementwiseOp, x: Array, index: object, values: Operand, /) -> None:
    """In place, once for each time that the index names an element."""
    if (name := _name_of(op, "at")) not in _UPDATES:
        raise TypeError(f"{name}.at is not available; `at` works for {', '.join(_UPDATES)}")
    catalogue.copy(getattr(at(x)[index], _UPDATES[name])(values), x)


def install() -> None:
    for name, method in (
        ("outer", outer),
        ("reduce", reduce),
        ("accumulate", accumulate),
        ("at", update_at),
    ):
        setattr(ElementwiseOp, name, method)
