"""Grouping positions by an integer key: the basis of every sum that would otherwise need atomics.

A *record* is `key << POSITION_BITS | position`, so sorted records are in a stable order.
"""

from typing import Any, NamedTuple

import numpy as np

from dpkernels import language as dl
from dpkernels.functions.elementwise.catalogue import contiguous
from dpkernels.functions.indexing.alarm import Alarm, expect_integers, out_of_range
from dpkernels.kernels.kernel import kernel, serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.runtime import arrays

POSITION_BITS = 31
POSITION_MASK = (1 << POSITION_BITS) - 1
MAX_KEYS = 1 << (63 - POSITION_BITS)
_DIGIT_BITS = 14
_DIGITS = 1 << _DIGIT_BITS
_MAX_BLOCKS = 32


@serial_kernel
def count_digits(item: Any, records: Any, span: int, shift: int, mask: int, counts: Any) -> None:
    block = item.get_id(0)
    for digit in range(mask + 1):
        counts[block, digit] = 0
    for at in range(block * span, min((block + 1) * span, records.size)):
        counts[block, records[at] >> shift & mask] += 1


@serial_kernel
def place_by_digit(
    item: Any, records: Any, span: int, shift: int, mask: int, counts: Any, out: Any
) -> None:
    block, cursors, seen = item.get_id(0), dl.private_array(_DIGITS, dl.int32), 0
    for digit in range(mask + 1):
        for other in range(counts.shape[0]):
            if other == block:
                cursors[digit] = seen
            seen += counts[other, digit]
    for at in range(block * span, min((block + 1) * span, records.size)):
        record = records[at]
        digit = record >> shift & mask
        dl.store(out, cursors[digit], record)
        dl.prefetch(out, cursors[digit] + 8)
        cursors[digit] += 1


def sort_records(records: Any, keys: int) -> Any:
    """Sort records that are in order of position, with keys below `keys`. The input is reused."""
    device = arrays.device_of(records)
    if keys > MAX_KEYS or records.size > POSITION_MASK:
        raise ValueError(f"cannot group {records.size:,} positions by {keys:,} keys")
    if device.tuning == "gpu":
        return device._call_library("sort", records) if records.size else records
    # On a CPU, dpnp's merge sort is many times slower than a radix sort of the bits in use.
    bits = max((keys - 1).bit_length(), 1)
    width = -(-bits // -(-bits // _DIGIT_BITS))
    blocks = max(min(device._limits.compute_units, _MAX_BLOCKS, records.size >> width), 1)
    counts, spare = arrays.empty((blocks, 1 << width), np.int32, device), arrays.empty_like(records)
    for shift in range(POSITION_BITS, POSITION_BITS + bits, width):
        common = (-(-records.size // blocks), shift, (1 << width) - 1, counts)
        launch(count_digits, blocks, records, *common)
        launch(place_by_digit, blocks, records, *common, spare)
        records, spare = spare, records
    return records


@kernel
def make_records(item: Any, ids: Any, count: int, lowest: int, records: Any, alarm: Any) -> None:
    at = item.get_id(0)
    key: Any = dl.int64(ids[at])
    if key < lowest or key >= count or (key < 0 and ids[at] > 0):
        alarm[0], key = 1, 0
    records[at] = (key + count if key < 0 else key) << POSITION_BITS | at


def checked_records(caller: str, name: str, ids: Any, count: int, wrap: bool = False) -> Any:
    """Unsorted records for an array of keys below `count`. `wrap` admits NumPy's negative ones."""
    expect_integers(caller, name, ids)
    if count > MAX_KEYS:
        raise ValueError(f"{caller}: {name} can index at most {MAX_KEYS:,} rows, got {count:,}")
    flat = arrays.describe(contiguous(ids)).flat(0, ids.size)
    records, alarm = arrays.empty(ids.size, np.int64, flat.device), Alarm(flat.device)
    launch(make_records, ids.size, flat, count, -count * wrap, records, alarm.flag)
    if alarm.rang():
        raise out_of_range(caller, name, ids, -count * wrap, count)
    return records


@serial_kernel
def find_starts(item: Any, records: Any, starts: Any) -> None:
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

    records: Any
    starts: Any

    @staticmethod
    def of(records: Any, count: int) -> "Groups":
        """Consumes unsorted records."""
        records = sort_records(records, count)
        starts = arrays.empty(count + 1, np.int64, arrays.device_of(records))
        launch(find_starts, count + 1, records, starts)
        return Groups(records, starts)
