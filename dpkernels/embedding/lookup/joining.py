"""For `vmap`: the batches of many examples, end to end as one lookup."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from dpkernels.core.registry import custom_op
from dpkernels.core.rules import keeps_leading_axes
from dpkernels.embedding.lookup.bags import Bags, expect_valid_offsets
from dpkernels.embedding.lookup.layout import NONE, Block, Lookup
from dpkernels.functions.elementwise.catalogue import contiguous
from dpkernels.functions.indexing.alarm import Alarm
from dpkernels.functions.indexing.grouping import RowIndex
from dpkernels.functions.indexing.segments import take_rows
from dpkernels.functions.indexing.sorting import POSITION_BITS, POSITION_MASK
from dpkernels.functions.views import folded, stacked, unfolded
from dpkernels.kernels.kernel import builtin_kernel, serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Memory
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array


@serial_kernel
def count_positions(item: Item, offsets: Memory, count: int, firsts: Memory, out: Memory) -> None:
    group, total = item.get_id(0), 0
    for example in range(offsets.shape[1]):
        firsts[group, example] = total
        total += min(max(offsets[group, example, offsets.shape[2] - 1], 0), count)
    out[group, out.shape[1] - 1] = total


@builtin_kernel
def join_offsets(
    item: Item, offsets: Memory, least: int, count: int, firsts: Memory, out: Memory, alarm: Memory
) -> None:
    group, example = divmod(item.get_id(0), offsets.shape[1])
    bag, bags = item.get_id(1), offsets.shape[2] - 1
    own = offsets[group, example, bag]
    if bag < bags:
        out[group, example * bags + bag] = firsts[group, example] + own
    following = offsets[group, example, bag + 1] if bag < bags else count
    if own > following or (bag == 0 and own != 0) or (bag == bags and own < least):
        alarm[0] = 1


@builtin_kernel
def move_padding_last(
    item: Item, count: int, firsts: Memory, joined: Memory, origins: Memory, places: Memory
) -> None:
    group, example = divmod(item.get_id(0), firsts.shape[1])
    origin, total = example * count + item.get_id(1), joined[group, joined.shape[1] - 1]
    place = firsts[group, example] + item.get_id(1)
    end = firsts[group, example + 1] if example + 1 < firsts.shape[1] else total
    if place >= end:
        place = total + origin - end
    origins[group, place] = origin << POSITION_BITS | place
    places[group, origin] = place << POSITION_BITS | origin


def _expect_valid(lookup: Lookup, count: int, offsets: Array) -> None:
    host = arrays.asnumpy(offsets)
    for example in np.ndindex(host.shape[:-1]):
        end = min(max(host[example][-1], 0), count) if lookup.open_ended else count
        expect_valid_offsets(f"{lookup.caller}, example {list(example)}", host[example], end)


@custom_op("dk::_joined_offsets", prepared=True)
def _joined_offsets(offsets: Array, count: int, lookup: Lookup) -> tuple[Array, Array, Array]:
    """Those of (..., examples, bags + 1) as one list. If the examples end in padding, also the
    records that move all of it to the end, and those that move it back."""
    (*outer, size, entries), device = offsets.shape, arrays.device_of(offsets)
    if size * count > POSITION_MASK:
        raise ValueError(
            f"{lookup.caller}: {size:,} examples of {count:,} indices are past the limit of "
            "2**31 - 1 in all"
        )
    groups, moved = math.prod(outer), size * count * lookup.open_ended
    given, alarm = arrays.view(contiguous(offsets), (groups, size, entries)), Alarm(device)
    lengths = (size, size * (entries - 1) + 1, moved, moved)
    firsts, *found = (arrays.empty((groups, length), np.int64, device) for length in lengths)
    launch(count_positions, groups, given, count, firsts, found[0])
    ends = (0 if lookup.open_ended else count, count)
    launch(join_offsets, (groups * size, entries), given, *ends, firsts, found[0], alarm.flag)
    if lookup.open_ended:
        launch(move_padding_last, (groups * size, count), count, firsts, *found)
    alarm.check(functools.partial(_expect_valid, lookup, count), offsets)
    joined, origins, places = (arrays.view(each, (*outer, each.shape[1])) for each in found)
    return joined, origins, places


@_joined_offsets.register_reference
def _reference(offsets: np.ndarray, count: int, lookup: Lookup) -> tuple:
    joined = np.cumsum([0, *np.diff(offsets).ravel()])
    ignored = (np.arange(count * lookup.open_ended) >= offsets[:, -1:]).ravel()
    origins = np.argsort(ignored, kind="stable")
    moves = (each << POSITION_BITS | np.arange(each.size) for each in (origins, origins.argsort()))
    return joined, *moves


keeps_leading_axes(_joined_offsets)
_joined_offsets.register_samples(
    lambda: [
        (
            np.array([[0, 2, last], [0, 0, 5], [0, last, last]]),
            5,
            Lookup("sample", (), (), 0, -1, last < 5),
        )
        for last in (5, 3)
    ]
)


@functools.lru_cache(maxsize=64)
def _repeated(lookup: Lookup, size: int, bags: int, elements: int) -> Lookup:
    """Each example's tables lie `elements` after those of the one before."""
    unpooled, keys = lookup.pooling == NONE, lookup.keys * (elements > 0)
    outputs = 0 if unpooled else math.prod(lookup.shape)
    blocks = (
        Block(
            first_bag + n * bags, count, out_start + n * outputs, out_step,
            table._replace(start=table.start + n * elements, first_key=table.first_key + n * keys),
        )
        for n in range(size)
        for first_bag, count, out_start, out_step, table in lookup.blocks
    )  # fmt: skip
    shape = (size * lookup.shape[0], lookup.shape[1]) if unpooled else (size, *lookup.shape)
    caller = lookup.caller.partition(",")[0] + ", with the examples of vmap end to end"
    return dataclasses.replace(lookup, caller=caller, blocks=tuple(blocks), shape=shape)


class Joined(NamedTuple):
    size: int
    each: int  # an example's positions
    bags: Bags
    origins: RowIndex | None
    places: RowIndex | None

    @staticmethod
    def of(size: int, batched: bool, bags: Bags, elements: int) -> Joined:
        """`elements` is the size of each example's own tables, or 0 if all read the same."""
        lookup, count = bags.lookup, bags.indices.shape[-1]
        offsets, *moves = _joined_offsets(stacked(size, batched, bags.offsets), count, lookup)
        origins, places = (RowIndex(x, size * count) if lookup.open_ended else None for x in moves)
        indices = Joined(size, count, bags, origins, places).positions(batched, bags.indices)
        whole = _repeated(lookup, size, bags.offsets.shape[-1] - 1, elements)
        return Joined(size, count, Bags(whole, contiguous(indices), offsets), origins, places)

    def positions(self, batched: bool, x: Array | None) -> Any:
        """An array with a row for each position, in the order of the joined lookup."""
        x = folded(self.size, batched, x)
        return x if x is None or self.origins is None else take_rows(x, self.origins)

    def by_example(self, x: Array) -> Array:
        """The inverse of `positions`."""
        return unfolded(
            self.size, self.each, x if self.places is None else take_rows(x, self.places)
        )

    def output(self, x: Array) -> Array:
        return self.by_example(x) if self.bags.lookup.pooling == NONE else x

    def gradient(self, batched: bool, x: Array) -> Array:
        unpooled = self.bags.lookup.pooling == NONE
        return self.positions(batched, x) if unpooled else stacked(self.size, batched, x)


def own_elements(batched: bool, tables: Array) -> int:
    return math.prod(tables.shape[1:]) * batched
