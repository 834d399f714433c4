"""A stable radix sort of *records*, `key << POSITION_BITS | position`, by the key's bits in use."""

import numpy as np

from dpkernels import language as dl
from dpkernels.kernels.kernel import serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Lanes, Memory
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array

POSITION_BITS = 31
POSITION_MASK = (1 << POSITION_BITS) - 1
MAX_KEYS = 1 << (63 - POSITION_BITS)
PAST_THE_LIMIT = "past the limit of 2**31 - 1 indices and 2**32 - 1 rows"
_DIGIT_BITS = 14
_DIGITS = 1 << _DIGIT_BITS
_MAX_BLOCKS = 32
# On a GPU, a work-group has a member for each digit, and takes that many records at a time.
_GROUP_BITS = 8
_GROUP = 1 << _GROUP_BITS
_WORDS = _GROUP // 32
_MOST_GROUPS = 1024


@serial_kernel
def count_digits(
    item: Item, records: Memory, span: int, shift: int, mask: int, counts: Memory
) -> None:
    block = item.get_id(0)
    for digit in range(mask + 1):
        counts[block, digit] = 0
    for at in range(block * span, min((block + 1) * span, records.size)):
        counts[block, records[at] >> shift & mask] += 1


@serial_kernel
def place_by_digit(
    item: Item, records: Memory, span: int, shift: int, mask: int, counts: Memory, out: Memory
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


@serial_kernel
def count_digits_together(
    item: Item, records: Memory, span: int, shift: int, counts: Memory
) -> None:
    block, member = item.get_id(0) // _GROUP, item.get_local_id(0)
    tally = dl.local_array(_GROUP, dl.int32)
    tally[member] = 0
    dl.barrier(item)
    for at in range(block * span + member, min((block + 1) * span, records.size), _GROUP):
        dl.atomic_add(tally, records[at] >> shift & (_GROUP - 1), 1)
    dl.barrier(item)
    counts[member, block] = tally[member]


def _sum_before(item: Item, shared: Memory, value: Lanes) -> int:
    """The sum of the values of the group's earlier members."""
    member, total = item.get_local_id(0), value
    for level in range(_GROUP_BITS):
        shared[member] = total
        dl.barrier(item)
        total += shared[max(member - (1 << level), 0)] * (member >= 1 << level)
        dl.barrier(item)
    return total - value


@serial_kernel
def add_up_counts(item: Item, counts: Memory, totals: Memory) -> None:
    """Each digit's count in a block becomes that in all earlier blocks."""
    digit, member = item.get_id(0) // _GROUP, item.get_local_id(0)
    share, mine = (counts.shape[1] + _GROUP - 1) // _GROUP, 0
    first, end = member * share, min((member + 1) * share, counts.shape[1])
    for block in range(first, end):
        mine += counts[digit, block]
    seen = _sum_before(item, dl.local_array(_GROUP, dl.int32), mine)
    for block in range(first, end):
        counts[digit, block], seen = seen, seen + counts[digit, block]
    if member == _GROUP - 1:
        totals[digit] = seen


def _bits_set(word: Lanes) -> int:
    word = dl.int64(dl.uint32(word))
    word -= word >> 1 & 0x55555555
    word = (word & 0x33333333) + (word >> 2 & 0x33333333)
    return ((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24 & 63


@serial_kernel
def place_together(
    item: Item, records: Memory, span: int, shift: int, counts: Memory, totals: Memory, out: Memory
) -> None:
    """Members mark their bit in their digit's mask, and the bits below it give a record's rank."""
    block, member = item.get_id(0) // _GROUP, item.get_local_id(0)
    cursors, masks = dl.local_array(_GROUP, dl.int32), dl.local_array(_WORDS * _GROUP, dl.int32)
    cursor = _sum_before(item, cursors, dl.int64(totals[member])) + counts[member, block]
    own_word, bit = member // 32, 1 << member % 32
    for first in range(block * span, min((block + 1) * span, records.size), _GROUP):
        for word in range(_WORDS):
            masks[word * _GROUP + member] = 0
        cursors[member] = cursor
        dl.barrier(item)
        live, record = first + member < records.size, records[min(first + member, records.size - 1)]
        digit = record >> shift & (_GROUP - 1)
        dl.atomic_add(masks, own_word * _GROUP + digit, dl.int32(bit * live))
        dl.barrier(item)
        place = cursors[digit] + _bits_set(masks[own_word * _GROUP + digit] & (bit - 1))
        for word in range(_WORDS):
            place += _bits_set(masks[word * _GROUP + digit]) * (word < own_word)
            cursor += _bits_set(masks[word * _GROUP + member])
        if live:
            out[place] = record
        dl.barrier(item)


def _sort_together(records: Array, bits: int) -> Array:
    device, size = arrays.device_of(records), records.size
    span = max(-(-size // (_MOST_GROUPS * _GROUP)), 1) * _GROUP
    blocks, spare = -(-size // span), arrays.empty_like(records)
    counts, totals = (arrays.empty(shape, np.int32, device) for shape in ((_GROUP, blocks), _GROUP))
    for shift in range(POSITION_BITS, POSITION_BITS + bits, _GROUP_BITS):
        common = (blocks * _GROUP, records, span, shift, counts)
        launch(count_digits_together, *common, local_size=_GROUP)
        launch(add_up_counts, _GROUP * _GROUP * bool(size), counts, totals, local_size=_GROUP)
        launch(place_together, *common, totals, spare, local_size=_GROUP)
        records, spare = spare, records
    return records


def sort_records(records: Array, keys: int) -> Array:
    """Sort records with keys below `keys`; ties keep their order. The input is reused."""
    device, bits = arrays.device_of(records), max((keys - 1).bit_length(), 1)
    if keys > MAX_KEYS or records.size > POSITION_MASK:
        raise ValueError(f"{records.size:,} indices into {keys:,} rows are {PAST_THE_LIMIT}")
    if device.tuning == "gpu":
        return _sort_together(records, bits)
    width = -(-bits // -(-bits // _DIGIT_BITS))
    blocks = max(min(device.limits.compute_units, _MAX_BLOCKS, records.size >> width), 1)
    counts, spare = arrays.empty((blocks, 1 << width), np.int32, device), arrays.empty_like(records)
    for shift in range(POSITION_BITS, POSITION_BITS + bits, width):
        common = (-(-records.size // blocks), shift, (1 << width) - 1, counts)
        launch(count_digits, blocks, records, *common)
        launch(place_by_digit, blocks, records, *common, spare)
        records, spare = spare, records
    return records
