"""Finding, choosing and counting elements."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import overload

import numpy as np

from dpkernels.core.placement import placed
from dpkernels.core.tracer import as_constant
from dpkernels.everyday.grids import ix_
from dpkernels.functions import arranging, creation, reductions, statistics
from dpkernels.functions.arranging import (
    along,
    moveaxis,
    ravel,
    together,
)
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import (
    Operand,
    add,
    astype,
    divide,
    isnan,
    multiply,
    subtract,
)
from dpkernels.functions.indexing.assertions import expect
from dpkernels.functions.indexing.gathering import picked
from dpkernels.functions.indexing.segments import segment_sum, take
from dpkernels.functions.ordering import searching
from dpkernels.functions.ordering.sort import argsort
from dpkernels.functions.reductions import inexact_type
from dpkernels.functions.shapes import basic_index, stack
from dpkernels.functions.views import integers, reshape
from dpkernels.language.expression import Symbol
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array, Axes


@overload
def where(condition: Array, /) -> tuple[Array, ...]: ...
@overload
def where(condition: Symbol, x: Symbol | complex, y: Symbol | complex) -> Symbol: ...
@overload
def where(condition: Operand, x: Operand, y: Operand, out: Array | None = None) -> Array: ...
def where(  # type: ignore[misc]
    condition: Operand, x: Operand | None = None, y: Operand | None = None, out: Array | None = None
) -> Array | tuple[Array, ...]:
    """x where the condition holds, and y elsewhere. With the condition alone, this is `nonzero`."""
    if x is None and y is None:
        return searching.nonzero(condition)  # type: ignore[arg-type]
    return catalogue.where(condition, x, y, out)


def select(conditions: Sequence[Array], choices: Sequence[Operand], default: Operand = 0) -> Array:
    """For each element, the choice of the first condition that holds."""
    if len(conditions) != len(choices) or not len(choices):
        raise ValueError(f"select: got {len(conditions)} conditions and {len(choices)} choices")
    for condition, chosen in list(zip(conditions, choices))[::-1]:
        default = catalogue.where(condition, chosen, default)
    return default  # type: ignore[return-value]


@placed("x")
def flatnonzero(x: Array, /) -> Array:
    """The indices, in the flattened array, of the elements that are not zero."""
    return searching.nonzero(ravel(x))[0]


@placed("x")
def argwhere(x: Array, /) -> Array:
    """A row of indices for each element that is not zero."""
    return stack(searching.nonzero(x), 1)


@placed("condition", "x")
def compress(condition: Array, x: Array, axis: int | None = None) -> Array:
    """The slices along an axis for which a vector is true."""
    return take(x, flatnonzero(condition), axis)


@placed("indices")
def unravel_index(indices: Array, shape: Axes) -> tuple[Array, ...]:
    """Positions in a flattened array, as an index for each axis."""
    sizes, found = integers(shape), []
    inside = multiply(
        catalogue.greater_equal(indices, 0), catalogue.less(indices, math.prod(sizes))
    )
    rest = multiply(
        indices, expect(inside, f"unravel_index: an index is outside the shape {sizes}")
    )
    for size in sizes[::-1]:
        found.append(catalogue.remainder(rest, size))
        rest = catalogue.floor_divide(rest, size)
    return tuple(found[::-1])


def lexsort(keys: Sequence[Array], /) -> Array:
    """The order of vectors by the last of them, then by the one before it, and so on."""
    first, *others = (call := together("lexsort", list(keys))).arrays
    order = argsort(first)
    for key in others:
        order = picked(order, argsort(picked(key, order)))
    return call.result(order)


def _as_asked(found: Sequence[Array], flags: Sequence[bool]) -> Array | tuple[Array, ...]:
    return tuple(itertools.compress(found, (True, *flags))) if any(flags) else found[0]


def _numbered(x: Array) -> Array:
    """Each element's place among the distinct ones, where all NaNs are one."""
    found = searching.unique_all(x)
    numbers = statistics.count_nonzero(catalogue.logical_not(isnan(found.values)))
    return catalogue.minimum(found.inverse_indices, numbers)


@placed("x")
def unique(
    x: Array,
    /,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
) -> Array | tuple[Array, ...]:
    """The distinct elements, or slices along an axis, sorted. All NaNs count as one."""
    if axis is None:
        numbers = _numbered(x) if x.dtype.kind in "fc" else x
    else:
        rows = moveaxis(x, axis, 0)
        numbers = creation.zeros_like(reductions.sum(rows, range(1, x.ndim)), np.int64)
        for column in arranging.unstack(
            reshape(rows, (len(rows), math.prod(rows.shape[1:]))), axis=1
        ):
            numbers = _numbered(catalogue.muladd(numbers, len(rows), _numbered(column)))
    _, firsts, inverse, counts = searching.unique_all(numbers)
    flags = return_index, return_inverse, return_counts
    return _as_asked((take(x, firsts, axis), firsts, inverse, counts), flags)


@placed("a", "b")
def union1d(a: Array, b: Array, /) -> Array:
    """The distinct values of both, sorted."""
    return unique(arranging.concat([a, b], None))  # type: ignore[return-value]


@placed("a", "b")
def intersect1d(a: Array, b: Array, /) -> Array:
    """The distinct values that are in both, sorted."""
    return compress(searching.isin(values := searching.unique_values(a), b), values)


@placed("a", "b")
def setdiff1d(a: Array, b: Array, /) -> Array:
    """The distinct values of a that are not in b, sorted."""
    return compress(searching.isin(values := searching.unique_values(a), b, invert=True), values)


@placed("x", "bins")
def digitize(x: Array, bins: Array, right: bool = False) -> Array:
    """The bin of each element, for rising edges."""
    rises = catalogue.greater_equal(arranging.diff(as_constant(bins)), 0)
    expect(rises, "digitize: the bins must rise; flip falling ones")
    return searching.searchsorted(bins, x, "left" if right else "right")


@placed("x", "weights")
def bincount(
    x: Array, /, weights: Array | None = None, minlength: int = 0, *, length: int | None = None
) -> Array:
    """How often each integer occurs, or the sum of its weights. Under `jit`, give the result's
    `length`, which the integers must be below."""
    if x.ndim != 1 or (weights is not None and weights.shape != x.shape):
        raise ValueError(f"bincount: expected a vector, and weights of its shape, got {x.shape}")
    x = astype(x, np.int64) if x.dtype == bool or not x.size else x
    x = multiply(x, expect(catalogue.greater_equal(x, 0), "bincount: an integer is negative"))
    if length is None:
        length = int(arrays.asnumpy(reductions.max(x))) + 1 if x.size else 0
    terms = (
        creation.ones_like(x, np.int64)
        if weights is None
        else astype(weights, inexact_type(weights))
    )
    return segment_sum(terms, x, max(length, minlength))


def _edges(x: Array, bins: int | Array, ends: tuple[float, float] | None) -> Array:
    if isinstance(bins, str):
        raise ValueError(f"histogram: bins must be a number or the edges, got {bins!r}")
    if np.ndim(bins) if isinstance(bins, (list, tuple)) else getattr(bins, "ndim", 0):
        edges = creation.asarray(bins, device=arrays.device_of(x))  # type: ignore[arg-type]
        expect(
            catalogue.greater_equal(arranging.diff(as_constant(edges)), 0),
            "histogram: the edges must rise",
        )
        return edges
    if operator.index(bins) < 1:  # type: ignore[arg-type]
        raise ValueError(f"histogram: expected at least one bin, got {bins}")
    dtype, place = inexact_type(x), arrays.device_of(x)
    if ends is None:
        ends = (reductions.min(x), reductions.max(x)) if x.size else (0, 1)
    low, high = (creation.asarray(end, place.narrowed("f8"), place) for end in ends)
    span = subtract(high, low)
    is_proper = multiply(catalogue.isfinite(span), catalogue.greater_equal(span, 0))
    expect(is_proper, "histogram: the range must be finite, and must rise")
    margin = multiply(catalogue.equal(span, 0), 0.5)
    return creation.linspace(subtract(low, margin), add(high, margin), int(bins) + 1, dtype=dtype)  # type: ignore[arg-type]


def _bins_of(x: Array, edges: Array) -> Array:
    """Counted from 1. The last bin includes its upper edge."""
    is_at_end = catalogue.equal(x, along(edges, 0, -1))
    return subtract(searching.searchsorted(edges, x, "right"), is_at_end)


def _counted(
    samples: Sequence[Array], edges: Sequence[Array], density: bool, weights: Array | None
) -> Array:
    """With a further bin at each end of each axis, for what lies outside."""
    if len({x.shape for x in (*samples, *([] if weights is None else [weights]))}) > 1:
        raise ValueError("histogram: the samples and the weights must have one shape")
    sizes, numbers = [x.size + 1 for x in edges], 0
    for x, each, size in zip(samples, edges, sizes):
        numbers = catalogue.muladd(
            numbers, size, _bins_of(ravel(as_constant(x)), as_constant(each))
        )
    terms = creation.ones_like(numbers) if weights is None else ravel(weights)  # type: ignore[arg-type]
    found = reshape(segment_sum(terms, numbers, math.prod(sizes)), sizes)  # type: ignore[arg-type]
    found = catalogue.copy(basic_index(found, (slice(1, -1),) * len(sizes)))
    if not density:
        return found
    volumes = functools.reduce(multiply, ix_(*map(arranging.diff, edges)))
    return divide(divide(found, reductions.sum(found)), volumes)


@placed("x", "weights")
def histogram(
    x: Array,
    /,
    bins: int | Array = 10,
    range: tuple[float, float] | None = None,
    density: bool = False,
    weights: Array | None = None,
) -> tuple[Array, Array]:
    """The count in each bin, and the edges."""
    edges = _edges(x, bins, range)
    return _counted([x], [edges], density, weights), edges


@placed("x", "y", "weights")
def histogram2d(
    x: Array,
    y: Array,
    bins: int | Array | Sequence[int | Array] = 10,
    range: Sequence[tuple[float, float]] | None = None,
    density: bool = False,
    weights: Array | None = None,
) -> tuple[Array, Array, Array]:
    """The count in each cell, as a float, and the edges along x and along y."""
    is_pair = isinstance(bins, (list, tuple)) and len(bins) == 2
    edges = list(map(_edges, (x, y), bins if is_pair else (bins, bins), range or (None, None)))  # type: ignore[arg-type]
    found = _counted([x, y], edges, density, weights)
    return astype(found, inexact_type(found)), edges[0], edges[1]
