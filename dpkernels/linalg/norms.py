"""Norms. At a zero vector, their gradient is zero."""

import functools
import math
from collections.abc import Callable

from dpkernels.core.placement import placed
from dpkernels.core.tracer import as_constant
from dpkernels.functions import reductions, statistics
from dpkernels.functions.arranging import moveaxis
from dpkernels.functions.elementwise.catalogue import (
    absolute,
    astype,
    divide,
    equal,
    multiply,
    power,
    where,
)
from dpkernels.functions.elementwise.op import fixed
from dpkernels.functions.reductions import inexact_type, reduced_axes, reduced_shape
from dpkernels.functions.views import checked_axes, reshape
from dpkernels.language import promotion
from dpkernels.linalg.decompositions import svdvals
from dpkernels.linalg.systems import inv
from dpkernels.runtime.geometry import Array, Axes
from dpkernels.transforms.jit.compiled import Compiled

_root = fixed(lambda x, exponent: where(x == 0, 0, where(x == 0, 1, x) ** exponent), "norm")


def _magnitudes(x: Array) -> Array:
    return absolute(x) if x.dtype.kind == "c" else astype(x, inexact_type(x))


def _largest(x: Array, axis: Axes | None, keepdims: bool = False) -> Array:
    """Of no magnitudes, 0."""
    return (reductions.max if x.size else reductions.sum)(x, axis, keepdims)


@functools.partial(Compiled, static_argnums=(1, 2, 3), is_users=False, inlines=True)
def _vector_norm(x: Array, axes: tuple, keepdims: bool, ord: float) -> Array:
    dtype = (x := _magnitudes(x)).dtype
    x = astype(x, promotion.working(dtype))
    if ord == 2:
        found = statistics.length([x], axes, keepdims)
    elif ord == 0:
        found = statistics.count_nonzero(x, axes, keepdims=keepdims)
    elif ord in _OF_MAGNITUDES:
        found = _OF_MAGNITUDES[ord](absolute(x), axes, keepdims)
    else:
        extreme = _largest if ord > 0 or not x.size else reductions.min
        scale = statistics.as_scale(extreme(absolute(as_constant(x)), axes, True))
        found = reductions.sum(power(absolute(divide(x, scale)), ord), axes, keepdims)
        found = _root(found, 1 / ord) if ord > 0 else power(found, 1 / ord)
        found = multiply(found, reshape(scale, found.shape))
    return astype(found, dtype)


_OF_MAGNITUDES: dict[float, Callable[..., Array]] = {
    1: reductions.sum,
    math.inf: _largest,
    -math.inf: reductions.min,
}


@placed("x")
def vector_norm(
    x: Array, /, *, axis: Axes | None = None, keepdims: bool = False, ord: float = 2
) -> Array:
    """The norm of order `ord` over the axes; by default, over all."""
    if isinstance(ord, str):
        raise ValueError(f"vector_norm: ord must be a number, got {ord!r}")
    return _vector_norm(x, reduced_axes("vector_norm", x, axis), bool(keepdims), float(ord))


@placed("x")
def matrix_norm(x: Array, /, *, keepdims: bool = False, ord: float | str = "fro") -> Array:
    """Each matrix's norm of order "fro", "nuc", 1, 2, inf or their negatives."""
    if x.ndim < 2:
        raise ValueError(f"matrix_norm: expected matrices, got the shape {x.shape}")
    if ord in ("fro", "f"):
        return vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    if ord in ("nuc", 2, -2):
        sizes = svdvals(x)
    elif ord in (1, -1, math.inf, -math.inf):
        sizes = vector_norm(x, axis=-2 if ord in (1, -1) else -1, ord=1)
    else:
        raise ValueError(f"matrix_norm: ord must be 'fro', 'nuc', or ±1, ±2 or ±inf, got {ord!r}")
    found = (reductions.sum if isinstance(ord, str) else _largest if ord > 0 else reductions.min)(
        sizes, -1
    )
    return reshape(found, (*found.shape, 1, 1)) if keepdims else found


@placed("x")
def norm(
    x: Array, ord: float | str | None = None, axis: Axes | None = None, keepdims: bool = False
) -> Array:
    """As `np.linalg.norm`: a matrix norm if `ord` is given and there are two axes."""
    axes = checked_axes("norm", range(x.ndim) if axis is None else axis, x.ndim)
    if ord is None or len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)  # type: ignore[arg-type]
    if len(axes) != 2:
        raise ValueError(f"norm: ord={ord!r} needs one or two axes, got {len(axes)}")
    found = matrix_norm(moveaxis(x, axes, (-2, -1)), ord=ord)
    return reshape(found, reduced_shape(x.shape, axes, keepdims))


@placed("x")
def cond(x: Array, p: float | str | None = None) -> Array:
    """Each matrix's condition number, in the norm of order `p`; by default, 2."""
    if p not in (None, 2, -2):
        return multiply(matrix_norm(x, ord=p), matrix_norm(inv(x), ord=p))
    values = svdvals(x)
    ends = [extreme(values, -1) for extreme in (reductions.max, reductions.min)]
    top, bottom = ends[::-1] if p == -2 else ends
    return where(equal(bottom, 0), math.inf, divide(top, bottom))
