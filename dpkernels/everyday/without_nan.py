"""Reductions that pass over NaN."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from dpkernels.core.placement import placed
from dpkernels.core.tracer import as_constant
from dpkernels.functions import reductions, scans, statistics
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import (
    astype,
    divide,
    isnan,
    subtract,
    where,
)
from dpkernels.functions.elementwise.op import fixed
from dpkernels.functions.indexing.assertions import expect
from dpkernels.functions.ordering import extremes
from dpkernels.functions.reductions import inexact_type
from dpkernels.language import promotion
from dpkernels.runtime.geometry import Array, Axes

_filled = fixed(lambda x, fill: where(x != x, fill, x), "without_nan")


def _with(fill: float, x: Array) -> Array:
    return _filled(x, fill) if x.dtype.kind in "fc" else x


def _count(x: Array, axis: Axes | None, keepdims: bool) -> Array:
    return statistics.count_nonzero(catalogue.logical_not(isnan(x)), axis, keepdims=keepdims)


def _share(total: Array, count: Array) -> Array:
    return divide(total, astype(count, np.finfo(total.dtype).dtype))


@placed("x")
def nansum(
    x: Array, /, axis: Axes | None = None, dtype: DTypeLike = None, *, keepdims: bool = False
) -> Array:
    """`sum`, with NaN as 0."""
    return reductions.sum(_with(0, x), axis, keepdims, dtype=dtype)


@placed("x")
def nanprod(
    x: Array, /, axis: Axes | None = None, dtype: DTypeLike = None, *, keepdims: bool = False
) -> Array:
    """`prod`, with NaN as 1."""
    return statistics.prod(_with(1, x), axis, dtype, keepdims=keepdims)


@placed("x")
def nancumsum(x: Array, /, axis: int | None = None, dtype: DTypeLike = None) -> Array:
    """`cumsum`, with NaN as 0."""
    return scans.cumsum(_with(0, x), axis, dtype)


@placed("x")
def nancumprod(x: Array, /, axis: int | None = None, dtype: DTypeLike = None) -> Array:
    """`cumprod`, with NaN as 1."""
    return scans.cumprod(_with(1, x), axis, dtype)


@placed("x")
def nanmean(x: Array, /, axis: Axes | None = None, *, keepdims: bool = False) -> Array:
    """The mean of the elements that are not NaN. If there are none, it is NaN."""
    wide = astype(x, promotion.working(dtype := inexact_type(x)))
    return astype(_share(nansum(wide, axis, keepdims=keepdims), _count(x, axis, keepdims)), dtype)


def _variance(x: Array, axis: Axes | None, ddof: float, keepdims: bool) -> Array:
    wide = astype(x, promotion.working(inexact_type(x)))
    deviations = where(isnan(x), 0, subtract(wide, nanmean(wide, axis, keepdims=True)))
    sizes = catalogue.absolute(deviations) if x.dtype.kind == "c" else deviations
    freedom = subtract(_count(x, axis, keepdims), ddof)
    found = _share(reductions.sum(catalogue.square(sizes), axis, keepdims), freedom)
    return where(catalogue.greater(freedom, 0), found, math.nan)


@placed("x")
def nanvar(
    x: Array, /, axis: Axes | None = None, *, ddof: float = 0, keepdims: bool = False
) -> Array:
    """The variance of the elements that are not NaN."""
    return astype(_variance(x, axis, ddof, keepdims), np.finfo(inexact_type(x)).dtype)


@placed("x")
def nanstd(
    x: Array, /, axis: Axes | None = None, *, ddof: float = 0, keepdims: bool = False
) -> Array:
    """The standard deviation of the elements that are not NaN."""
    found = statistics.square_root(_variance(x, axis, ddof, keepdims))
    return astype(found, np.finfo(inexact_type(x)).dtype)


def _extreme(
    reduce: Callable[..., Array], fill: float, x: Array, axis: Axes | None, keepdims: bool
) -> Array:
    found = reduce(_with(fill, x), axis, keepdims)
    return where(_count(x, axis, keepdims), found, math.nan) if x.dtype.kind == "f" else found


@placed("x")
def nanmax(x: Array, /, axis: Axes | None = None, *, keepdims: bool = False) -> Array:
    """The largest element that is not NaN. If there is none, the result is NaN."""
    return _extreme(reductions.max, -math.inf, x, axis, keepdims)


@placed("x")
def nanmin(x: Array, /, axis: Axes | None = None, *, keepdims: bool = False) -> Array:
    """The least element that is not NaN. If there is none, the result is NaN."""
    return _extreme(reductions.min, math.inf, x, axis, keepdims)


def _place(name: str, best: Array, x: Array, axis: int | None, keepdims: bool) -> Array:
    expect(catalogue.logical_not(isnan(best)), f"{name}: a slice holds nothing but NaN")
    return extremes.argmax(catalogue.equal(x, best), axis, keepdims=keepdims)


@placed("x")
def nanargmax(x: Array, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The first index of `nanmax`. A slice that is all NaN raises ValueError."""
    return _place("nanargmax", nanmax(as_constant(x), axis, keepdims=True), x, axis, keepdims)


@placed("x")
def nanargmin(x: Array, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The first index of `nanmin`. A slice that is all NaN raises ValueError."""
    return _place("nanargmin", nanmin(as_constant(x), axis, keepdims=True), x, axis, keepdims)
