"""Grouping positions by an integer key: the basis of every sum that would need atomics."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from dpkernels import language as dl
from dpkernels.core.registry import custom_op
from dpkernels.core.rules import keeps_leading_axes
from dpkernels.functions.elementwise.catalogue import contiguous
from dpkernels.functions.elementwise.op import fixed
from dpkernels.functions.indexing.alarm import Alarm, expect_in_range, expect_integers
from dpkernels.functions.indexing.sorting import (
    MAX_KEYS,
    PAST_THE_LIMIT,
    POSITION_BITS,
    POSITION_MASK,
    sort_records,
)
from dpkernels.functions.views import reshape, stacked
from dpkernels.kernels.kernel import builtin_kernel, serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Lanes, Memory
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array


@builtin_kernel
def make_records(
    item: Item, ids: Memory, count: int, lowest: int, records: Memory, alarm: Memory
) -> None:
    at = item.get_id(0)
    key: Lanes = dl.int64(ids[at])
    if key < lowest or key >= count or (key < 0 and ids[at] > 0):
        alarm[0], key = 1, 0
    records[at] = (key + count if key < 0 else key) << POSITION_BITS | at


@custom_op("dk::_checked_records", prepared=True)
def checked_records(ids: Array, count: int, wrap: bool, caller: str, name: str) -> Array:
    """Unsorted records for an array of keys below `count`. `wrap` admits NumPy's negative ones."""
    expect_integers(caller, name, ids)
    if count > MAX_KEYS:
        raise ValueError(f"{caller}: {name} can index at most {MAX_KEYS:,} rows, got {count:,}")
    flat = arrays.describe(contiguous(ids)).flat(0, ids.size)
    records, alarm = arrays.empty(ids.size, np.int64, flat.device), Alarm(flat.device)
    launch(make_records, ids.size, flat, count, -count * wrap, records, alarm.flag)
    explain = functools.partial(expect_in_range, caller, name, -count * wrap, count)
    alarm.check(explain, ids, relied_on=not count)  # a bad key becomes 0, if there is such a row
    return records


@builtin_kernel
def join_records(
    item: Item, records: Memory, size: int, length: int, rows: int, step: int, out: Memory
) -> None:
    line, at = item.get_id(0), item.get_id(1)
    example, key = line % size, records[line * length + at] >> POSITION_BITS
    key = key + example * step if key < rows else rows + (size - 1) * step
    out[line * length + at] = key << POSITION_BITS | example * length + at


@custom_op("dk::_joined_records", prepared=True)
def _joined_records(records: Array, rows: int, apart: bool) -> Array:
    """Those of (..., examples, n) as one index. Each example has rows of its own if `apart`."""
    *outer, size, length = records.shape
    if size * length > POSITION_MASK or size * rows * apart >= MAX_KEYS:
        raise ValueError(
            f"vmap: {size:,} examples of {length:,} indices into {rows:,} rows are "
            f"{PAST_THE_LIMIT} in all"
        )
    out = arrays.allocate((*outer, size * length), records.dtype, arrays.device_of(records))
    source, target = (arrays.describe(x).flat(0, x.size) for x in (contiguous(records), out))
    extent = (math.prod(outer) * size, length)
    launch(join_records, extent, source, size, length, rows, rows * apart, target)
    return out


@_joined_records.register_reference
def _joined_reference(records: np.ndarray, rows: int, apart: bool) -> np.ndarray:
    *outer, size, length = records.shape
    keys, step = records >> POSITION_BITS, rows * apart
    keys = np.where(keys < rows, keys + step * np.arange(size)[:, None], rows + (size - 1) * step)
    return keys.reshape(*outer, size * length) << POSITION_BITS | np.arange(size * length)


keeps_leading_axes(_joined_records)
_joined_records.register_samples(
    lambda rng: [(rng.integers(0, 6, (3, 7)) << POSITION_BITS, 5, apart) for apart in (True, False)]
)
_renumbered = fixed(
    lambda records, length: (records & ~POSITION_MASK) + (records & POSITION_MASK) % length,
    "renumber_records",
)


@checked_records.register_batch
def _checked_batch(size: int, batched: tuple, ids: Array, *options: object) -> Array:
    length = math.prod(ids.shape[1:])
    return _renumbered(reshape(checked_records(ids, *options), (size, length)), max(length, 1))


checked_records.register_reference(
    lambda ids, count, *_: (
        ids.ravel().astype(np.int64) % count << POSITION_BITS | np.arange(ids.size)
    )
)
checked_records.register_samples(
    lambda rng: [(rng.integers(-5, 5, (3, 7)), 5, True, "take", "ids")]
)


@serial_kernel
def find_starts(item: Item, records: Memory, starts: Memory) -> None:
    key, low, high = item.get_id(0), 0, records.size
    while low < high:
        middle = (low + high) >> 1
        if records[middle] >> POSITION_BITS < key:
            low = middle + 1
        else:
            high = middle
    starts[key] = low


class Groups(NamedTuple):
    """The positions with key k are those of `records[starts[k]:starts[k + 1]]`."""

    records: Array
    starts: Array


class RowIndex(NamedTuple):
    """Checked row numbers, kept apart from the caller's array. Padding has the number `rows`."""

    records: Array
    rows: int
    groups: Groups | None = None

    @staticmethod
    def of(caller: str, name: str, ids: Array, rows: int, wrap: bool = False) -> RowIndex:
        return RowIndex(checked_records(ids, rows, wrap, caller, name), rows)

    @property
    def size(self) -> int:
        return self.records.size

    def joined(self, size: int, batched: bool, apart: bool = True) -> RowIndex:
        """For a batch rule: all examples' positions end to end, and if `apart` their rows too."""
        records = _joined_records(stacked(size, batched, self.records), self.rows, apart)
        return RowIndex(records, self.rows * size if apart else self.rows)

    def grouped(self) -> Groups:
        """For the body of an op."""
        if self.groups is not None:
            return self.groups
        records = arrays.empty_like(self.records)
        arrays.copy_bytes(arrays.describe(records), arrays.describe(self.records))
        return self._groups_of(sort_records(records, min(self.rows + 1, MAX_KEYS)))

    def in_order(self) -> RowIndex:
        """With its groups, for row numbers that never fall."""
        return self._replace(groups=self._groups_of(self.records))

    def _groups_of(self, ordered: Array) -> Groups:
        starts = arrays.empty(self.rows + 1, np.int64, arrays.device_of(ordered))
        launch(find_starts, self.rows + 1, ordered, starts)
        return Groups(ordered, starts)

    def to_numpy(self) -> np.ndarray:
        return arrays.asnumpy(self.records) >> POSITION_BITS
