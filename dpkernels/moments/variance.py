"""The variance and the standard deviation."""

import functools
import math

import numpy as np

from dpkernels.core.placement import placed
from dpkernels.core.tracer import as_constant
from dpkernels.functions import reductions
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import astype
from dpkernels.functions.elementwise.op import fixed
from dpkernels.functions.indexing.subscripts import index
from dpkernels.functions.reductions import inexact_type, reduced_axes, reduced_shape
from dpkernels.functions.statistics import length, square_root
from dpkernels.functions.views import reshape
from dpkernels.language import promotion
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array, Axes, Shape
from dpkernels.runtime.programs.numbers import derive
from dpkernels.transforms.jit.compiled import Compiled

_centred = fixed(lambda squares, total, count: squares - total * total / count, "var")
_offset = fixed(lambda x, first: x.astype("f8") - first.astype("f8"), "var")


def _squares_in_one_pass(x: Array) -> Array:
    """With d = x - x[0], it is sum(d**2) - sum(d)**2 / n. Cancellation magnifies an error by at
    most n, which float64 has room for."""
    offsets = _offset(x, as_constant(index(x, (0,) * x.ndim)))
    squares, total = reductions.sum(catalogue.square(offsets)), reductions.sum(offsets)
    return _centred(squares, total, float(x.size))


@functools.partial(Compiled, static_argnums=(2, 3, 4), is_users=False, inlines=True)
def _spread(x: Array, freedom: float, axes: Shape, keepdims: bool, root: bool) -> Array:
    """Compiled, so that the squares are summed as they are made."""
    if x.dtype.kind == "c":
        parts = [
            _spread(part(x), freedom, axes, keepdims, root)
            for part in (catalogue.real, catalogue.imag)
        ]
        return (catalogue.hypot if root else catalogue.add)(*parts)
    wide = astype(x, promotion.working(dtype := inexact_type(x)))
    is_whole = len(axes) == x.ndim and x.size
    if is_whole and wide.dtype == np.float32 and arrays.device_of(x).limits.float64:
        found = catalogue.divide(_squares_in_one_pass(wide), freedom)
        found = square_root(found) if root else found
        return astype(reshape(found, reduced_shape(x.shape, axes, keepdims)), dtype)
    deviations = catalogue.subtract(wide, reductions.mean(wide, axes, True))
    if root:
        return astype(length([deviations], axes, keepdims, freedom), dtype)
    squares = reductions.sum(catalogue.square(deviations), axes, keepdims)
    return astype(catalogue.divide(squares, freedom), dtype)


def _freedom(name: str, count: int, correction: float, ddof: float) -> float:
    if correction and ddof:
        raise ValueError(f"{name}: correction and ddof are one option; give only one")
    return float(max(count - correction - ddof, 0))


def _variation(
    name: str, x: Array, axis: Axes | None, correction: float, ddof: float, keepdims: bool
) -> Array:
    axes = reduced_axes(name, x, axis)
    freedom = derive(_freedom, name, math.prod(x.shape[n] for n in axes), correction, ddof)
    return _spread(x, freedom, axes, bool(keepdims), name == "std")


@placed("x")
def var(
    x: Array,
    /,
    axis: Axes | None = None,
    *,
    correction: float = 0.0,
    ddof: float = 0,
    keepdims: bool = False,
) -> Array:
    """The variance over the axes. `ddof` is NumPy's name for `correction`."""
    return _variation("var", x, axis, correction, ddof, keepdims)


@placed("x")
def std(
    x: Array,
    /,
    axis: Axes | None = None,
    *,
    correction: float = 0.0,
    ddof: float = 0,
    keepdims: bool = False,
) -> Array:
    """The standard deviation over the axes. `ddof` is NumPy's name for `correction`."""
    return _variation("std", x, axis, correction, ddof, keepdims)
