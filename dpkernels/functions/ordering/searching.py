"""Binary search, and what it gives beside a sort or a running count."""

import math
import operator
from typing import NamedTuple

import numpy as np

from dpkernels import language as dl
from dpkernels.core.placement import placed
from dpkernels.core.registry import custom_op
from dpkernels.core.tracer import as_constant, is_array
from dpkernels.functions import creation, reductions
from dpkernels.functions.arranging import along, diff, expand_dims, flat_unless, ravel
from dpkernels.functions.dtypes import result_type
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import Operand, astype, not_equal
from dpkernels.functions.indexing.alarm import expect_integers
from dpkernels.functions.indexing.gathering import picked, scattered
from dpkernels.functions.indexing.segments import take
from dpkernels.functions.ordering.keys import compared, flat, keyer, with_ties
from dpkernels.functions.ordering.sort import argsort, sort
from dpkernels.functions.scans import cumsum
from dpkernels.functions.shapes import concatenate, split
from dpkernels.functions.views import broadcast_to, reshape, stacked
from dpkernels.kernels.kernel import serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Memory
from dpkernels.plumbing.choices import choice
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array


@serial_kernel
def search_sorted(
    item: Item, rows: Memory, length: int, values: Memory, count: int, right: bool, out: Memory,
    key_of: dl.constexpr,
) -> None:  # fmt: skip
    first, low, high = item.get_id(0) // count * length, 0, length
    wanted = key_of(values[item.get_id(0)])
    while low < high:
        middle = (low + high) >> 1
        key = key_of(rows[first + middle])
        if key < wanted or (right and key == wanted):
            low = middle + 1
        else:
            high = middle
    out[item.get_id(0)] = low


@custom_op("dk::_searchsorted", prepared=True)
def _search(rows: Array, values: Array, right: bool) -> Array:
    """`values` starts with the leading axes of `rows`."""
    if rows.dtype != values.dtype or values.shape[: rows.ndim - 1] != rows.shape[:-1]:
        raise ValueError(f"searchsorted: values {values.shape} do not fit rows {rows.shape}")
    out, count = arrays.empty_like(values, np.int64), math.prod(values.shape[rows.ndim - 1 :])
    given = (flat(rows), rows.shape[-1], flat(values), count, right, flat(out))
    launch(search_sorted, values.size, *given, key_of=keyer(rows.dtype))
    return out


@_search.register_batch
def _search_batch(size: int, batched: tuple, rows: Array, values: Array, right: bool) -> Array:
    shared = not batched[0] and rows.ndim == 1
    rows = rows if shared else stacked(size, batched[0], rows)
    return _search(rows, stacked(size, batched[1], values), right)


_search.register_reference(
    lambda rows, values, right: np.searchsorted(rows, values, "right" if right else "left")
)
_search.register_samples(
    lambda rng: [
        (np.sort(with_ties(rng, 30)), with_ties(rng, 3, 7), flag) for flag in (False, True)
    ]
)


def _as_arrays(first: Operand, second: Operand) -> list[Array]:
    """Numbers stay weak, unless an integer type could not hold them."""
    model = first if hasattr(first, "shape") else second
    device = arrays.device_of(model)  # type: ignore[arg-type]
    dtype = result_type(first, second) if model.dtype.kind in "fc" else None  # type: ignore[union-attr]
    return [arrays.asarray(x, None if is_array(x) else dtype, device) for x in (first, second)]


@placed("x1", "x2", "sorter")
def searchsorted(
    x1: Array, x2: Operand, /, side: str = "left", sorter: Array | None = None
) -> Array:
    """Where each element of x2 would go in the sorted vector x1, to the `side` of equal ones."""
    if x1.ndim != 1:
        raise ValueError(f"searchsorted: x1 must have one axis, got the shape {x1.shape}")
    if sorter is not None and sorter.shape != x1.shape:
        raise ValueError(f"searchsorted: sorter has shape {sorter.shape}, and x1 {x1.shape}")
    right = choice("searchsorted", "side", side, ("left", "right")) == "right"
    rows, values = _as_arrays(x1 if sorter is None else take(x1, sorter), x2)
    dtype = arrays.device_of(rows).narrowed(result_type(rows, values))
    if dtype.kind == "f" and {rows.dtype.kind, values.dtype.kind} == {"i", "u"}:
        # No type holds both, so values that the rows' type lacks go to its ends.
        dtype, is_signed = np.dtype(f"{rows.dtype.kind}8"), rows.dtype.kind == "i"
        found = _search(astype(rows, dtype), astype(values, dtype), right)
        beyond = catalogue.less(astype(values, np.int64), 0)
        return catalogue.where(beyond, rows.size * is_signed, found)
    rows = compared("searchsorted", astype(rows, dtype), 0)
    return _search(rows, astype(as_constant(values), dtype), right)


@placed("x1", "x2")
def isin(x1: Operand, x2: Operand, /, *, invert: bool = False) -> Array:
    """Whether each element of x1 is among those of x2."""
    values, members = _as_arrays(x1, x2)
    if not members.size:
        return creation.full_like(values, invert, bool)
    if "c" in (values.dtype.kind, members.dtype.kind):
        numbers = unique_all(
            as_constant(concatenate([ravel(values), ravel(members)]))
        ).inverse_indices
        own, members = split(numbers, [values.size])
        return isin(reshape(own, values.shape), members, invert=invert)
    members = sort(as_constant(members), None)
    places = ravel(catalogue.minimum(searchsorted(members, values), members.size - 1))
    nearest = reshape(picked(members, places), values.shape)
    return (not_equal if invert else catalogue.equal)(nearest, as_constant(values))


def _owners(counts: Array) -> Array:
    """Each index of a vector, as often as it says there. The total is read on the host."""
    ends = cumsum(counts, dtype=np.int64)
    total = int(arrays.asnumpy(along(ends, 0, -1))) if ends.size else 0
    return _search(ends, creation.iota(total, arrays.device_of(ends)), True)


@placed("x")
def nonzero(x: Array, /) -> tuple[Array, ...]:
    """The indices of the elements that are not zero, as an array for each axis."""
    if not x.ndim:
        raise ValueError("nonzero: expected an array with at least one axis")
    rest, found = _owners(ravel(not_equal(x, 0))), []
    for size in x.shape[:0:-1]:
        found.append(catalogue.remainder(rest, max(size, 1)))
        rest = catalogue.floor_divide(rest, max(size, 1))
    return (rest, *found[::-1])


@placed("x", "repeats")
def repeat(x: Array, repeats: int | Array, /, axis: int | None = None) -> Array:
    """Each element along an axis, `repeats` times in a row."""
    x, axis = flat_unless("repeat", x, axis)
    if not is_array(repeats):
        if (count := operator.index(repeats)) < 0:  # type: ignore[arg-type]
            raise ValueError(f"repeat: repeats must not be negative, got {repeats}")
        head, tail = x.shape[: axis + 1], x.shape[axis + 1 :]
        copies = catalogue.copy(broadcast_to(expand_dims(x, axis + 1), (*head, count, *tail)))
        return reshape(copies, (*head[:-1], head[-1] * count, *tail))
    counts = broadcast_to(repeats, x.shape[axis])
    expect_integers("repeat", "repeats", counts)
    if counts.size and (least := arrays.asnumpy(reductions.min(counts))) < 0:
        raise ValueError(f"repeat: repeats must not be negative, got {least}")
    return take(x, _owners(counts), axis)


class UniqueAll(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCounts(NamedTuple):
    values: Array
    counts: Array


class UniqueInverse(NamedTuple):
    values: Array
    inverse_indices: Array


def lexical_order(x: Array) -> Array:
    """`argsort`, with complex numbers by their real parts, and then by their imaginary ones."""
    if x.dtype.kind != "c":
        return argsort(x)
    order = argsort(catalogue.imag(x))
    return picked(order, argsort(picked(catalogue.real(x), order)))


@placed("x")
def unique_all(x: Array, /) -> UniqueAll:
    """The sorted distinct values, their first indices, the inverse and the counts.

    Each NaN counts as a value of its own.
    """
    order = lexical_order(ravel(x))
    ordered = picked(ravel(x), order)
    changes = not_equal(along(ordered, 0, slice(1, None)), along(ordered, 0, slice(-1)))
    is_first = concatenate([creation.ones_like(along(order, 0, slice(1)), bool), changes])
    starts, numbers = _owners(is_first), catalogue.subtract(cumsum(is_first), 1)
    inverse = reshape(scattered(numbers, order, x.size), x.shape)
    counts = diff(starts, append=x.size)
    return UniqueAll(picked(ordered, starts), picked(order, starts), inverse, counts)


def unique_values(x: Array, /) -> Array:
    """The distinct values, sorted."""
    return unique_all(x).values


def unique_counts(x: Array, /) -> UniqueCounts:
    """The distinct values, and how often each occurs."""
    return UniqueCounts(*unique_all(x)[::3])


def unique_inverse(x: Array, /) -> UniqueInverse:
    """The distinct values, and each element's place among them."""
    return UniqueInverse(*unique_all(x)[::2])
