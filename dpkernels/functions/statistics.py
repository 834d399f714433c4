"""Reductions that are made of sums and scans."""

import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from dpkernels.core.placement import placed
from dpkernels.core.tracer import as_constant
from dpkernels.functions import reductions
from dpkernels.functions.arranging import along, moveaxis
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import astype, equal, not_equal, where
from dpkernels.functions.elementwise.op import fixed
from dpkernels.functions.reductions import reduced_axes, reduced_shape
from dpkernels.functions.scans import cumulative_prod
from dpkernels.functions.views import reshape
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array, Axes, Shape


@placed("x")
def prod(
    x: Array, /, axis: Axes | None = None, dtype: DTypeLike = None, *, keepdims: bool = False
) -> Array:
    """The product over the axes."""
    axes = reduced_axes("prod", x, axis)
    moved = moveaxis(x, axes, range(-len(axes), 0))
    rows = (*reduced_shape(x.shape, axes, False), math.prod(x.shape[n] for n in axes))
    running = cumulative_prod(
        reshape(moved, rows), axis=-1, dtype=dtype, include_initial=not rows[-1]
    )
    return reshape(catalogue.copy(along(running, -1, -1)), reduced_shape(x.shape, axes, keepdims))


square_root = fixed(lambda x: where(x == 0, 0, catalogue.sqrt(where(x == 0, 1, x))), "norm")
_wide_square = fixed(lambda x: x.astype("f8") ** 2, "norm")
_scaled_square = fixed(lambda x, scale: (x / scale) ** 2, "norm")
as_scale = fixed(lambda top: where(catalogue.isfinite(top) & (top > 0), top, 1), "norm")


def length(
    parts: Sequence[Array], axes: Shape | None = None, keepdims: bool = False, over: float = 1.0
) -> Array:
    """sqrt(sum of the parts' squares / over), whose gradient at 0 is 0. So that no square overflows
    or vanishes, they are taken in float64 or, where that is no wider, of scaled numbers."""
    dtype = np.result_type(np.float32, *(x.dtype for x in parts))
    parts = [x for x in parts if x.size] or parts[:1]

    def root(squares: Iterable[Array]) -> Array:
        sums = (reductions.sum(x, axes, keepdims) for x in squares)
        return square_root(catalogue.divide(functools.reduce(catalogue.add, sums), over))

    if not parts[0].size:
        return astype(root(parts), dtype)
    if dtype == np.float32 and arrays.device_of(parts[0]).limits.float64:
        return astype(root(map(_wide_square, parts)), dtype)
    tops = (
        reductions.max(catalogue.absolute(as_constant(x)), axes, axes is not None) for x in parts
    )
    scale = as_scale(astype(functools.reduce(catalogue.maximum, tops), dtype))
    found = root(_scaled_square(x, scale) for x in parts)
    return catalogue.multiply(found, reshape(scale, found.shape))


@placed("x")
def count_nonzero(x: Array, /, axis: Axes | None = None, *, keepdims: bool = False) -> Array:
    """How many elements along the axes are not zero."""
    return reductions.sum(x if x.dtype == bool else not_equal(x, 0), axis, keepdims)


@placed("x")
def any(x: Array, /, axis: Axes | None = None, *, keepdims: bool = False) -> Array:
    return not_equal(count_nonzero(x, axis, keepdims=keepdims), 0)


@placed("x")
def all(x: Array, /, axis: Axes | None = None, *, keepdims: bool = False) -> Array:
    return equal(count_nonzero(equal(x, 0), axis, keepdims=keepdims), 0)
