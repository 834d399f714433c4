"""Combining the updates that go to one place, so that only the last of them need be written."""

import math
from typing import NamedTuple

import numpy as np

from dpkernels.core.registry import custom_op
from dpkernels.functions.elementwise.catalogue import astype, copy, invert, negative, where
from dpkernels.functions.elementwise.op import fixed
from dpkernels.functions.indexing.grouping import RowIndex
from dpkernels.functions.indexing.segments import max_rows, sum_rows, take_rows
from dpkernels.functions.indexing.sorting import (
    MAX_KEYS,
    POSITION_BITS,
    POSITION_MASK,
    sort_records,
)
from dpkernels.functions.views import reshape
from dpkernels.kernels.kernel import serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Memory
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array


class Links(NamedTuple):
    """Records whose keys are positions with the same place: the last, and the one before. Where
    there is none before, the key is the number of positions."""

    last: Array
    before: Array


@serial_kernel
def link_equal_keys(item: Item, ordered: Memory, last: Memory, before: Memory) -> None:
    at = item.get_id(0)
    key, position = ordered[at] >> POSITION_BITS, ordered[at] & POSITION_MASK
    low, high = at + 1, ordered.size
    if low < high and ordered[low] >> POSITION_BITS != key:
        high = low
    while low < high:
        middle = (low + high) >> 1
        if ordered[middle] >> POSITION_BITS == key:
            low = middle + 1
        else:
            high = middle
    last[position] = (ordered[low - 1] & POSITION_MASK) << POSITION_BITS | position
    earlier = ordered.size
    if at > 0 and ordered[at - 1] >> POSITION_BITS == key:
        earlier = ordered[at - 1] & POSITION_MASK
    before[position] = earlier << POSITION_BITS | position


@custom_op("dk::_links", prepared=True)
def links(records: Array, rows: int) -> Links:
    ordered = sort_records(copy(records), min(rows + 1, MAX_KEYS))
    found = Links(arrays.empty_like(records), arrays.empty_like(records))
    launch(link_equal_keys, records.size, ordered, *found)
    return found


_within_example = fixed(
    lambda records, count, whole: (
        where(records >> POSITION_BITS == whole, count, (records >> POSITION_BITS) % count)
        << POSITION_BITS
        | (records & POSITION_MASK) % count
    ),
    "renumber_records",
)


@links.register_batch
def _links_batch(size: int, batched: tuple, records: Array, rows: int) -> Links:
    joined, count = RowIndex(records, rows).joined(size, True), max(records.shape[1], 1)
    found = links(joined.records, joined.rows)
    return Links(*(reshape(_within_example(x, count, x.size), records.shape) for x in found))


@links.register_reference
def _links_reference(records: np.ndarray, rows: int) -> tuple[np.ndarray, ...]:
    keys, count = records >> POSITION_BITS, records.size
    same = [np.flatnonzero(keys == key) for key in keys]
    last, before = [x[-1] for x in same], [max(x[x < n], default=count) for n, x in enumerate(same)]
    return tuple(np.array(x, np.int64) << POSITION_BITS | np.arange(count) for x in (last, before))


links.register_samples(
    lambda rng: [(rng.integers(0, 9, 21).astype(np.int64) << POSITION_BITS | np.arange(21), 9)]
)

only_last = fixed(
    lambda records, last, rows: where(
        last >> POSITION_BITS == last & POSITION_MASK, records, rows << POSITION_BITS
    ),
    "only_last",
)
_times_linked = fixed(
    lambda total, other, link, count: total * where(link >> POSITION_BITS < count, other, 1), "at"
)
_jumped = fixed(
    lambda link, onward, count: where(
        link >> POSITION_BITS < count, onward & ~POSITION_MASK | link & POSITION_MASK, link
    ),
    "jumped_links",
)


def _products(values: Array, before: Array) -> Array:
    """Each round doubles the number of factors that a position has, and how far its link goes."""
    count = len(values)
    for _ in range(math.ceil(math.log2(max(count, 1)))):
        index, link = RowIndex(before, count), reshape(before, (count, *[1] * (values.ndim - 1)))
        values = _times_linked(values, take_rows(values, index), link, count)
        before = _jumped(before, take_rows(before, index), count)
    return values


def combined(how: str, values: Array, found: Links) -> Array:
    """At the last position of each place, all its rows of `values` in one."""
    index, dtype = RowIndex(found.last, len(values)), values.dtype
    values = astype(values, np.uint8) if dtype.kind == "b" else values
    if how == "minimum":
        turned = negative if dtype.kind == "f" else invert
        return astype(turned(max_rows(turned(values), index)), dtype)
    if how == "multiply":
        return astype(_products(values, found.before), dtype)
    return astype((sum_rows if how == "add" else max_rows)(values, index), dtype)
