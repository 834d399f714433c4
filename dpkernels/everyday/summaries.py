"""Quantiles, averages and covariances."""

import math

import numpy as np

from dpkernels.core.placement import placed
from dpkernels.core.tracer import as_constant
from dpkernels.everyday.joining import vstack
from dpkernels.functions import arranging, creation, reductions, statistics
from dpkernels.functions.arranging import (
    expand_dims,
    moveaxis,
)
from dpkernels.functions.dtypes import result_type
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import (
    Operand,
    add,
    astype,
    divide,
    isnan,
    multiply,
    subtract,
    where,
)
from dpkernels.functions.elementwise.op import fixed
from dpkernels.functions.indexing.assertions import expect
from dpkernels.functions.indexing.gathering import picked
from dpkernels.functions.ordering.sort import sort
from dpkernels.functions.products.matmul import matmul
from dpkernels.functions.reductions import inexact_type, reduced_axes, reduced_shape
from dpkernels.functions.views import reshape, transpose
from dpkernels.language import promotion
from dpkernels.language.expression import Symbol
from dpkernels.plumbing.choices import choice
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array, Axes

_METHODS = ("linear", "lower", "higher", "nearest", "midpoint")


def _neighbours(q: Symbol, count: Symbol) -> tuple[Symbol, Symbol, Symbol]:
    """The sorted elements on both sides of a quantile, and how far it lies between them."""
    place = catalogue.clip(where(q == q, q, 0), 0, 1) * catalogue.maximum(count - 1, 0)
    below = catalogue.floor(place)
    return below.astype("i8"), catalogue.ceil(place).astype("i8"), place - below


def _blend(low: Symbol, high: Symbol, share: Symbol) -> Symbol:
    is_plain = catalogue.isfinite(high - low)
    step = where(is_plain, high - low, 0)
    near = where(share < 0.5, low + step * share, high - step * (1 - share))
    far = where(is_plain, 0, low) * (1 - share) + where(is_plain, 0, high) * share
    return where(is_plain, near, where(low == high, low, far))


_places, _between = fixed(_neighbours, "quantile"), fixed(_blend, "quantile")


def _quantiles(
    name: str, x: Array, q: Operand, axis: Axes | None, method: str, keepdims: bool
) -> Array:
    method, axes = choice(name, "method", method, _METHODS), reduced_axes(name, x, axis)
    place, length = arrays.device_of(x), math.prod(x.shape[n] for n in axes)
    q = creation.asarray(q, place.narrowed("f8"), place)
    q = divide(q, 100) if name.endswith("percentile") else q
    if not name.endswith("median"):
        inside = multiply(catalogue.greater_equal(q, 0), catalogue.less_equal(q, 1))
        expect(inside, f"{name}: q must be from 0 to {100 if name.endswith('percentile') else 1}")
    shape = (*q.shape, *reduced_shape(x.shape, axes, keepdims))
    if not x.size:
        return creation.full(shape, math.nan, inexact_type(x), device=place)
    rows = sort(reshape(moveaxis(x, axes, range(-len(axes), 0)), (-1, length)))
    count = statistics.count_nonzero(catalogue.logical_not(isnan(rows)), -1, keepdims=True)
    below, above, share = _places(reshape(q, (1, q.size)), astype(count, q.dtype))
    if method == "nearest":
        below = astype(catalogue.round(add(below, share)), np.int64)
    found = picked(rows, above if method == "higher" else below)
    if method in ("linear", "midpoint"):
        dtype = inexact_type(x)
        share = astype(share, promotion.working(dtype)) if method == "linear" else 0.5
        found = astype(
            _between(astype(found, dtype), astype(picked(rows, above), dtype), share), dtype
        )
    if x.dtype.kind == "f" and not name.startswith("nan"):
        found = where(catalogue.less(count, length), math.nan, found)
    return reshape(transpose(found), shape)


@placed("x")
def median(x: Array, /, axis: Axes | None = None, *, keepdims: bool = False) -> Array:
    """The middle element over the axes, or the mean of the middle two."""
    return _quantiles("median", x, 0.5, axis, "midpoint", keepdims)


@placed("x", "q")
def quantile(
    x: Array,
    /,
    q: Operand,
    axis: Axes | None = None,
    *,
    method: str = "linear",
    keepdims: bool = False,
) -> Array:
    """The quantiles q over the axes. The result has the axes of q first.

    `method` is "linear", "lower", "higher", "nearest" or "midpoint".
    """
    return _quantiles("quantile", x, q, axis, method, keepdims)


@placed("x", "q")
def percentile(
    x: Array,
    /,
    q: Operand,
    axis: Axes | None = None,
    *,
    method: str = "linear",
    keepdims: bool = False,
) -> Array:
    """`quantile`, with q from 0 to 100."""
    return _quantiles("percentile", x, q, axis, method, keepdims)


@placed("x")
def nanmedian(x: Array, /, axis: Axes | None = None, *, keepdims: bool = False) -> Array:
    """`median` of the elements that are not NaN."""
    return _quantiles("nanmedian", x, 0.5, axis, "midpoint", keepdims)


@placed("x", "q")
def nanquantile(
    x: Array,
    /,
    q: Operand,
    axis: Axes | None = None,
    *,
    method: str = "linear",
    keepdims: bool = False,
) -> Array:
    """`quantile` of the elements that are not NaN."""
    return _quantiles("nanquantile", x, q, axis, method, keepdims)


@placed("x", "q")
def nanpercentile(
    x: Array,
    /,
    q: Operand,
    axis: Axes | None = None,
    *,
    method: str = "linear",
    keepdims: bool = False,
) -> Array:
    """`percentile` of the elements that are not NaN."""
    return _quantiles("nanpercentile", x, q, axis, method, keepdims)


@placed("x")
def ptp(x: Array, /, axis: Axes | None = None, *, keepdims: bool = False) -> Array:
    """The maximum less the minimum."""
    return subtract(reductions.max(x, axis, keepdims), reductions.min(x, axis, keepdims))


@placed("x", "weights")
def average(
    x: Array, /, axis: Axes | None = None, weights: Array | None = None, *, keepdims: bool = False
) -> Array:
    """The weighted mean. The weights have the shape of x, or of its one reduced axis."""
    if weights is None:
        return reductions.mean(x, axis, keepdims)
    if weights.shape != x.shape:
        if not isinstance(axis, int) or weights.shape != (x.shape[axis],):
            raise ValueError(
                f"average: weights of shape {weights.shape} do not fit {x.shape} along axis {axis}"
            )
        weights = moveaxis(reshape(weights, (-1, *[1] * (x.ndim - 1))), 0, axis)
    dtype = arrays.device_of(x).narrowed(result_type(x, weights, 1.0))
    weights = astype(weights, promotion.working(dtype))
    whole = reductions.sum(weights, axis, keepdims)
    expect(catalogue.not_equal(whole, 0), "average: the weights sum to zero")
    return astype(divide(reductions.sum(multiply(x, weights), axis, keepdims), whole), dtype)


@placed("x", "y")
def cov(
    x: Array,
    /,
    y: Array | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
) -> Array:
    """The covariances of variables, each of which is a row, or without `rowvar` a column."""
    given = [each for each in (x, y) if each is not None]
    if any(each.ndim > 2 for each in given):
        raise ValueError(f"cov: expected vectors or matrices, got {[each.shape for each in given]}")
    rows = vstack([each if rowvar else transpose(each) for each in given])
    rows = astype(rows, promotion.working(inexact_type(rows)))
    rows = subtract(rows, reductions.mean(rows, 1, True))
    freedom = max(rows.shape[1] - (int(not bias) if ddof is None else ddof), 0)
    other = catalogue.conj(rows) if rows.dtype.kind == "c" else rows
    return arranging.squeeze(divide(matmul(rows, transpose(other)), float(freedom)))


@placed("x", "y")
def corrcoef(x: Array, /, y: Array | None = None, rowvar: bool = True) -> Array:
    """Pearson's correlations, for the arguments of `cov`."""
    if not (found := cov(x, y, rowvar)).ndim:
        return divide(found, found)
    spreads = catalogue.sqrt(catalogue.real(arranging.diagonal(found)))
    found = divide(divide(found, spreads), expand_dims(spreads, 1))
    if found.dtype.kind == "c":
        return found
    # Rounding may pass 1. The derivative is that of the value before it is held.
    return add(found, as_constant(subtract(catalogue.clip(found, -1, 1), found)))


amax = reductions.max
amin = reductions.min
