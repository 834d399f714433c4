"""Gathers and scatters along an axis, over `take_rows` and `sum_rows`."""

import math

import numpy as np

from dpkernels.core.placement import placed
from dpkernels.functions.arranging import flat_unless, moveaxis, ravel
from dpkernels.functions.creation import iota
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import Operand, astype
from dpkernels.functions.elementwise.evaluation import broadcast_shape
from dpkernels.functions.elementwise.op import fixed
from dpkernels.functions.indexing.grouping import RowIndex, checked_records
from dpkernels.functions.indexing.segments import sum_rows, take_rows
from dpkernels.functions.indexing.sorting import (
    MAX_KEYS,
    PAST_THE_LIMIT,
    POSITION_BITS,
    POSITION_MASK,
)
from dpkernels.functions.views import broadcast_to, checked_axes, reshape
from dpkernels.language import promotion
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array, Shape

_record = fixed(
    lambda row, length, place, position: (row * length + place) << POSITION_BITS | position,
    "index_along",
)


def _index_into(shape: Shape, places: Array) -> RowIndex:
    """For valid places along the last axis of an array, with which their other axes broadcast."""
    device, rows = arrays.device_of(places), (*shape[:-1], 1)
    result = broadcast_shape("take_along_axis", [rows, places.shape])
    if math.prod(shape) >= MAX_KEYS or math.prod(result) > POSITION_MASK:
        raise ValueError(
            f"{math.prod(result):,} indices into an array of shape {shape} are {PAST_THE_LIMIT}"
        )
    row, position = (reshape(iota(math.prod(each), device), each) for each in (rows, result))
    return RowIndex(ravel(_record(row, shape[-1], places, position)), math.prod(shape))


def picked(x: Array, places: Array) -> Array:
    """`take_along_axis` on the last axis, for places that are known to be valid."""
    taken = take_rows(ravel(x), _index_into(x.shape, places))
    return reshape(taken, np.broadcast_shapes((*x.shape[:-1], 1), places.shape))


def scattered(values: Array, places: Array, length: int) -> Array:
    """Its transpose: rows of `length` zeros, to which the values are added."""
    shape = (*places.shape[:-1], length)
    return reshape(sum_rows(ravel(values), _index_into(shape, places)), shape)


def checked_places(caller: str, name: str, indices: Array, length: int, wrap: bool) -> Array:
    records = checked_records(indices, length, wrap, caller, name)
    return catalogue.right_shift(reshape(records, indices.shape), POSITION_BITS)


@placed("x", "indices")
def take_along_axis(x: Array, indices: Array, /, axis: int | None = -1) -> Array:
    """Pick elements along an axis, with other indices for each row, as `np.take_along_axis`."""
    x, axis = flat_unless("take_along_axis", x, axis)
    if indices.ndim != x.ndim:
        raise ValueError(
            f"take_along_axis: x and indices need as many axes, got {x.shape} and {indices.shape}"
        )
    places = checked_places("take_along_axis", "indices", indices, x.shape[axis], True)
    return moveaxis(picked(moveaxis(x, axis, -1), moveaxis(places, axis, -1)), -1, axis)


@placed("x", "indices", "updates")
def index_add(x: Array, indices: Array, updates: Operand, axis: int = 0) -> Array:
    """A new array: `x` with the updates added where `dk.take(x, indices, axis)` would read.

    Repeated indices add up, in a fixed order.
    """
    (axis,), device = checked_axes("index_add", axis, x.ndim), arrays.device_of(x)
    if not np.can_cast(
        kind := promotion.promote([x.dtype, promotion.type_of(updates)]), x.dtype, "same_kind"
    ):
        raise TypeError(f"index_add: x holds {x.dtype}, and the sums would be {kind}")
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    spread = broadcast_to(
        arrays.asarray(updates, x.dtype, device), (*before, *indices.shape, *after)
    )
    rows = moveaxis(reshape(spread, (*before, indices.size, *after)), axis, 0)
    sums = sum_rows(rows, RowIndex.of("index_add", "indices", indices, x.shape[axis], wrap=True))
    return catalogue.add(x, moveaxis(astype(sums, x.dtype), 0, axis))
