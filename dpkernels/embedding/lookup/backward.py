"""The backward pass: each row's gradient G = sum over its lookups p of c * s[p] * g[bag of p].

Lookups are sorted by row, so that one team sums each row in a fixed order, with no atomics, and
applies it at once. A row that takes most of the lookups would stall its team, so chunks of the
sorted order that lie inside one row are summed beforehand, in parallel.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from dpkernels import language as dl
from dpkernels.embedding.lookup.bags import Bags, conclude, find_bag
from dpkernels.embedding.lookup.forward import flat
from dpkernels.embedding.lookup.layout import (
    FIRST_KEY,
    MEAN,
    NO_PADDING,
    NONE,
    ROWS,
    START,
    WIDTH,
    Tiling,
    plans,
)
from dpkernels.embedding.lookup.updates import MOMENTS, Trained, Update, advance, row_writer
from dpkernels.functions.elementwise.catalogue import contiguous
from dpkernels.functions.indexing import runs
from dpkernels.functions.indexing.alarm import Alarm
from dpkernels.functions.indexing.runs import CHUNK
from dpkernels.functions.indexing.sorting import POSITION_BITS, POSITION_MASK, sort_records
from dpkernels.kernels.kernel import Kernel, builtin_kernel, serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language import promotion
from dpkernels.language.types import Item, Lanes, Memory
from dpkernels.plumbing.interrupts import uninterrupted
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array

_SPAN = {"cpu": 256, "gpu": 4}  # sorted positions whose rows one team updates
_BAG_TEAM = {"cpu": 1, "gpu": 8}
_AHEAD = 8
# The columns of `details`: where a bag's gradient lies, where its table's key 0 would, its width.
_SOURCE, _ORIGIN, _ROW_WIDTH = range(3)


def _bag_factor(
    indices: Memory, first: int, end: int, pooling: int, padding: int, dtype: np.dtype
) -> Lanes:
    length, mean = end - first, pooling == MEAN
    if mean and padding != NO_PADDING:
        for at in range(first, end):
            length -= indices[at] == padding
    return dl.cast(1, dtype) / (max(length, 1) if mean else 1)


@serial_kernel
def list_lookups(
    item: Item, indices: Memory, offsets: Memory, blocks: Memory, pooling: int, padding: int,
    skipped_key: int, records: Memory, details: Memory, scales: Memory, owners: Memory,
    alarm: Memory, weighted: dl.constexpr, team: dl.constexpr,
) -> None:  # fmt: skip
    block, bag, member, first, end, source = find_bag(
        item, team, blocks, offsets, indices.size, pooling
    )
    if bag < 0:
        return
    rows, first_key = blocks[block, ROWS], blocks[block, FIRST_KEY]
    if member == 0:
        scales[bag] = _bag_factor(indices, first, end, pooling, padding, scales.dtype)
        details[bag, _SOURCE] = source
        details[bag, _ORIGIN] = blocks[block, START] - first_key * blocks[block, WIDTH]
        details[bag, _ROW_WIDTH] = blocks[block, WIDTH]
    for at in range(first + member, end, team):
        index = dl.load(indices, at, 1)
        if index < 0 or index >= rows:
            alarm[0] = 1
        key = skipped_key if index == padding else first_key + index
        dl.store(records, at, key << POSITION_BITS | (at if weighted else bag))
        if weighted:
            owners[at] = bag


@builtin_kernel
def skip_the_rest(
    item: Item, offsets: Memory, skipped_key: int, records: Memory, owners: Memory
) -> None:
    at = item.get_id(0)
    if at >= offsets[offsets.size - 1]:
        records[at] = skipped_key << POSITION_BITS
        if at < owners.size:
            owners[at] = 0


@functools.cache
def _row_kernels(
    width: int, rule: str, rounds_at_random: bool, weighted: bool, scheduled: bool, tuning: str
) -> tuple[Kernel, Kernel]:
    lanes, team, exact = Tiling.of(width, tuning)
    span, on_cpu, one_pass = _SPAN[tuning], tuning == "cpu", width <= lanes * team
    rowwise, own_moments, cooperates = rule == "rowwise", MOMENTS.get(rule, 0), team > 1
    write = row_writer(rule, lanes, rounds_at_random)

    def bag_of(records: Memory, owners: Memory, at: int) -> int:
        low = dl.load(records, min(at, records.size - 1), 1) & POSITION_MASK
        return dl.load(owners, low, 1) if weighted else low

    def add_lookup(total: Lanes, at: int, column: int, lookups: tuple) -> Lanes:
        grad, records, details, scales, owners, factors = lookups
        if on_cpu:
            coming = dl.load(details, 3 * bag_of(records, owners, at + _AHEAD) + _SOURCE, 1)
            dl.prefetch(grad, coming + column, lanes, True)
        bag = bag_of(records, owners, at)
        scale = dl.load(scales, bag, 1)
        if weighted:
            scale *= dl.load(factors, dl.load(records, at, 1) & POSITION_MASK, 1)
        source = dl.load(details, 3 * bag + _SOURCE, 1) + column
        return dl.fma(
            dl.load(grad, source, lanes, 1, lanes if exact else width - column), scale, total
        )

    sum_chunk, sum_run = runs.summers(add_lookup, lanes, exact)

    @serial_kernel
    def sum_whole_chunks(
        item: Item,
        grad: Memory,
        records: Memory,
        details: Memory,
        scales: Memory,
        owners: Memory,
        factors: Memory,
        partials: Memory,
        skipped_key: int,
    ) -> None:
        chunk, member = item.get_id(0) // team, item.get_id(0) % team
        if (
            not runs.is_one_run(records, chunk)
            or records[chunk * CHUNK] >> POSITION_BITS == skipped_key
        ):
            return
        if details[bag_of(records, owners, chunk * CHUNK), _ROW_WIDTH] == width:
            for column in range(member * lanes, width, team * lanes):
                sum_chunk(
                    chunk,
                    column,
                    width,
                    (grad, records, details, scales, owners, factors),
                    partials,
                )

    def update_rows(
        item: Item, grad: Memory, records: Memory, details: Memory, scales: Memory, owners: Memory,
        factors: Memory, partials: Memory, skipped_key: int, weights: Memory, moments: Memory,
        counters: Memory, lr_factor: Memory, lr: float, eps: float, l2: float, decoupled: float,
        first_share: float, second_share: float,
    ) -> None:  # fmt: skip
        if scheduled:
            lr *= lr_factor[0]
        targets = (weights, moments, counters, lr, eps, l2, decoupled, first_share, second_share)
        first, member = item.get_id(0) // team * span, item.get_id(0) % team
        lookups, fetched = (grad, records, details, scales, owners, factors), first
        for at in range(first, min(first + span, records.size)):
            key = dl.load(records, at, 1) >> POSITION_BITS
            if at > 0 and dl.load(records, at - 1, 1) >> POSITION_BITS == key:
                continue
            bag = bag_of(records, owners, at)
            if key == skipped_key or details[bag, _ROW_WIDTH] != width:
                continue
            address, rate, end = (
                details[bag, _ORIGIN] + key * width,
                lr,
                runs.end_of_run(records, at),
            )
            if on_cpu:  # the rows that follow, on the guess that they are in the same table
                earlier = -1
                for ahead in range(max(fetched, at), min(at + 4 * _AHEAD, records.size)):
                    coming = dl.load(records, ahead, 1) >> POSITION_BITS
                    if coming != earlier:
                        start = address + (coming - key) * width
                        dl.prefetch(weights, start, lanes)
                        if rowwise:
                            dl.prefetch(moments, coming)
                        if own_moments:
                            for moment in range(own_moments):
                                dl.prefetch(moments, moment * weights.size + start, lanes)
                    earlier = coming
                fetched = at + 4 * _AHEAD
            total = dl.full(lanes, 0, partials.dtype)
            if rowwise:
                # m += mean((G + l2 w)^2). The first member alone reads and writes m.
                momentum = moments[key] if member == 0 else 0.0
                for column in range(member * lanes, width, team * lanes):
                    row = dl.load(
                        weights, address + column, lanes, 1, lanes if exact else width - column
                    )
                    total = sum_run(at, end, column, width, lookups, partials)
                    decayed = dl.fma(row, l2, total)
                    momentum += dl.lane_sum(decayed * decayed) / width
                if cooperates:
                    momentum = dl.group_sum(item, momentum)
                if member == 0:
                    moments[key] = momentum
                rate = lr / (math.sqrt(momentum) + eps) if momentum != 0 or eps != 0 else 0.0
            for column in range(member * lanes, width, team * lanes):
                if not (rowwise and one_pass):
                    total = sum_run(at, end, column, width, lookups, partials)
                write(total, address + column, lanes if exact else width - column, rate, targets)

    return sum_whole_chunks, serial_kernel(update_rows, sums=32)


class SortedLookups(NamedTuple):
    """A record pairs a row with its bag, or, if there are sample weights, with its position."""

    records: Array
    details: Array
    scales: Array  # each bag's c
    owners: Array | None  # each position's bag
    factors: Array | None


def sort_lookups(bags: Bags, factors: Array | None, dtype: np.dtype) -> SortedLookups:
    """Check a batch and order it by row. Nothing of the caller's is written."""
    lookup, count, device = bags.lookup, bags.indices.size, arrays.device_of(bags.indices)
    weighted = factors is not None
    bag_count = count if lookup.pooling == NONE else bags.offsets.size - 1
    if bag_count > POSITION_MASK:
        raise ValueError(f"{lookup.caller}: a gradient takes at most {POSITION_MASK:,} bags")
    listed = SortedLookups(
        arrays.empty(count, np.int64, device),
        arrays.empty((max(bag_count, 1), 3), np.int64, device),
        arrays.empty(bag_count, promotion.working(dtype), device),
        arrays.empty(count, np.int32, device) if weighted else None,
        contiguous(factors) if weighted else None,
    )
    alarm, team = Alarm(device), _BAG_TEAM[device.tuning]
    for plan in plans(lookup, device):
        launch(
            list_lookups, plan.range(team), *bags[1:], plan.blocks,
            lookup.pooling, lookup.padding, lookup.keys, *listed[:-1], alarm.flag, weighted, team,
        )  # fmt: skip
    if lookup.open_ended:
        owners = listed.owners if weighted else arrays.empty(0, np.int32, device)
        launch(skip_the_rest, count, bags.offsets, lookup.keys, listed.records, owners)
    conclude(bags, alarm, relied_on=True)
    return listed._replace(records=sort_records(listed.records, lookup.keys + 1))


def apply_gradient(
    grad: Array, bags: Bags, lookups: SortedLookups, update: Update, trained: Trained
) -> None:
    source, count = flat(grad), lookups.records.size
    device, tuning = source.device, source.device.tuning
    chunks, widths = count // CHUNK, [plan.width for plan in plans(bags.lookup, device)]
    # Whatever may fail does so before the first row changes: all memory, then all compiling.
    partials = arrays.empty(chunks * max(widths, default=0), lookups.scales.dtype, device)
    inputs = (source, *lookups, partials, bags.lookup.keys)
    weights, moments, counters, rounds_at_random, rate = trained
    targets = (flat(weights), moments, counters, rate, *update[1:])

    def update_widths(running: bool) -> None:
        if counters is not None:
            launch(advance, int(running), update.rule == "adam", counters)
        for width in widths:
            whole_chunks, rows = _row_kernels(
                width,
                update.rule,
                rounds_at_random,
                lookups.owners is not None,
                rate is not None,
                tuning,
            )
            team = Tiling.of(width, tuning).team
            group = team if team > 1 and update.rule == "rowwise" else None
            launch(whole_chunks, running * chunks * team, *inputs)
            items = running * -(-count // _SPAN[tuning]) * team
            launch(rows, items, *inputs, *targets, local_size=group)

    if len(widths) < 2 and counters is None:
        update_widths(running=True)
        return
    update_widths(running=False)
    with uninterrupted():
        update_widths(running=True)


@functools.cache
def _dot_kernel(width: int, tuning: str) -> Kernel:
    lanes, _, exact = Tiling.of(width, tuning)
    team = _BAG_TEAM[tuning]

    @serial_kernel
    def dot_rows(
        item: Item, grad: Memory, weights: Memory, indices: Memory, offsets: Memory, blocks: Memory,
        pooling: int, padding: int, out: Memory, alarm: Memory,
    ) -> None:  # fmt: skip
        block, _, member, first, end, source = find_bag(
            item, team, blocks, offsets, indices.size, pooling
        )
        factor, start = (
            _bag_factor(indices, first, end, pooling, padding, out.dtype),
            blocks[block, START],
        )
        for at in range(first + member, end, team):
            if team == 1:
                dl.prefetch(
                    weights, start + indices[min(at + _AHEAD, indices.size - 1)] * width, lanes
                )
            index, total = indices[at], dl.full(lanes, 0, out.dtype)
            if index < 0 or index >= blocks[block, ROWS]:
                alarm[0] = 1
            elif index != padding:
                for column in range(0, width, lanes):
                    count = lanes if exact else width - column
                    row = dl.load(weights, start + index * width + column, lanes, 1, count)
                    total = dl.fma(row, dl.load(grad, source + column, lanes, 1, count), total)
            out[at] = factor * dl.lane_sum(total)

    return dot_rows


def sample_weight_gradient(grad: Array, weights: Array, bags: Bags) -> Array:
    """c * dot(g[bag of p], row(p)) for every position p."""
    lookup, device = bags.lookup, arrays.device_of(grad)
    out, alarm = (
        arrays.empty(bags.indices.size, promotion.working(weights.dtype), device),
        Alarm(device),
    )
    if lookup.open_ended:
        arrays.fill(arrays.describe(out))
    inputs = (flat(grad), flat(weights), bags.indices, bags.offsets)
    for plan in plans(lookup, device):
        kernel, extent = (
            _dot_kernel(plan.width, device.tuning),
            plan.range(_BAG_TEAM[device.tuning]),
        )
        launch(
            kernel, extent, *inputs, plan.blocks, lookup.pooling, lookup.padding, out, alarm.flag
        )
    conclude(bags, alarm)
    return out
