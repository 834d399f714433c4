"""Stable sorts: by the keys' words from the lowest, and at last by the row."""

import numpy as np

from dpkernels import language as dl
from dpkernels.core.placement import placed
from dpkernels.core.registry import custom_op
from dpkernels.core.rules import keeps_leading_axes
from dpkernels.functions.arranging import flat_unless, moveaxis
from dpkernels.functions.creation import iota
from dpkernels.functions.elementwise.op import fixed
from dpkernels.functions.indexing.gathering import picked
from dpkernels.functions.indexing.sorting import (
    MAX_KEYS,
    POSITION_BITS,
    POSITION_MASK,
    sort_records,
)
from dpkernels.functions.ordering.keys import compared, flat, key_type, keyer, with_ties
from dpkernels.functions.views import reshape
from dpkernels.kernels.kernel import builtin_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Memory
from dpkernels.runtime.geometry import Array


@builtin_kernel
def key_records(
    item: Item, x: Memory, shift: int, flips: int, records: Memory, key_of: dl.constexpr
) -> None:
    position = records[item.get_id(0)] & POSITION_MASK
    word = (dl.int64(key_of(x[position])) >> shift ^ flips) & (MAX_KEYS - 1)
    records[item.get_id(0)] = word << POSITION_BITS | position


_by_row = fixed(
    lambda record, length: (
        (record & POSITION_MASK) // length << POSITION_BITS | record & POSITION_MASK
    ),
    "argsort",
)
_column = fixed(lambda record, length: (record & POSITION_MASK) % length, "argsort")


@custom_op("dk::_argsort", prepared=True)
def argsort_rows(x: Array, descending: bool) -> Array:
    if x.size > POSITION_MASK:
        raise ValueError(f"sort: {x.size:,} elements are past the limit of 2**31 - 1")
    source, length = flat(x), max(x.shape[-1], 1)
    records, bits = iota(x.size, source.device), np.iinfo(key_type(x.dtype)).bits
    for shift in range(0, bits, 32):
        sign = (shift + 32 == bits) << 31
        launch(key_records, x.size, source, shift, sign ^ -descending, records, keyer(x.dtype))
        records = sort_records(records, MAX_KEYS)
    records = sort_records(_by_row(records, length), x.size // length)
    return reshape(_column(records, length), x.shape)


argsort_rows.register_reference(
    lambda x, descending: np.argsort(-x if descending else x, -1, "stable")
)
argsort_rows.register_samples(lambda rng: [(with_ties(rng, 3, 77), flag) for flag in (False, True)])
keeps_leading_axes(argsort_rows)


@placed("x")
def argsort(
    x: Array, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Array:
    """The indices that sort an array along an axis. The sort is always stable."""
    x, axis = flat_unless("argsort", x, axis)
    return moveaxis(argsort_rows(compared("argsort", x, axis), descending), -1, axis)


@placed("x")
def sort(
    x: Array, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Array:
    """A sorted copy along an axis. The sort is always stable, and NaN is the largest value."""
    x, axis = flat_unless("sort", x, axis)
    order = argsort_rows(compared("sort", x, axis), descending)
    return moveaxis(picked(moveaxis(x, axis, -1), order), -1, axis)
