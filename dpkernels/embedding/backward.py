"""The backward pass: each row's gradient G = sum over its lookups p of c * s[p] * g[bag of p].

Lookups are sorted by row, so that one team sums each row in a fixed order, with no atomics, and
applies it at once. A row that takes most of the lookups would stall its team, so chunks of the
sorted order that lie inside one row are summed beforehand, in parallel.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from dpkernels import language as dl
from dpkernels.embedding.bags import Bags, bag_span, conclude
from dpkernels.embedding.forward import flat
from dpkernels.embedding.layout import (
    BAGS,
    FIRST_KEY,
    NO_PADDING,
    OUT_START,
    OUT_STEP,
    ROWS,
    START,
    WIDTH,
    Tiling,
)
from dpkernels.functions import promotion
from dpkernels.functions.alarm import Alarm
from dpkernels.functions.elementwise import contiguous
from dpkernels.functions.grouping import POSITION_BITS, POSITION_MASK, sort_records
from dpkernels.jit.kernel import Kernel, serial_kernel
from dpkernels.jit.launch import launch
from dpkernels.runtime import arrays

_CHUNK = 64
_SPAN = {"cpu": 256, "gpu": 4}  # sorted positions whose rows one team updates
_BAG_TEAM = {"cpu": 1, "gpu": 8}
_AHEAD = 8
# The columns of `details`, which has a row per lookup.
_SOURCE, _ADDRESS, _ROW_WIDTH = range(3)


class Update(NamedTuple):
    """What to do with a row's gradient: "store" it, or take an "sgd" or "adagrad" step."""

    rule: str
    lr: float = 0.0
    eps: float = 0.0
    l2: float = 0.0
    decoupled: float = 0.0


def _bag_factor(indices: Any, first: int, end: int, mean: bool, padding: int, dtype: Any) -> Any:
    length = end - first
    if mean and padding != NO_PADDING:
        for at in range(first, end):
            length -= indices[at] == padding
    return dl.cast(1, dtype) / (max(length, 1) if mean else 1)


@functools.cache
def _listing_kernel(weighted: bool, team: int) -> Kernel:
    @serial_kernel
    def list_lookups(
        item: Any, indices: Any, offsets: Any, weights: Any, blocks: Any, mean: bool, padding: int,
        skipped_key: int, records: Any, details: Any, factors: Any, alarm: Any,
    ) -> None:  # fmt: skip
        block, sample, member = item.get_id(0), item.get_id(1) // team, item.get_id(1) % team
        if sample >= blocks[block, BAGS]:
            return
        first, end = bag_span(blocks, block, sample, offsets, indices.size)
        factor = _bag_factor(indices, first, end, mean, padding, factors.dtype)
        source = blocks[block, OUT_START] + sample * blocks[block, OUT_STEP]
        rows, start, width = blocks[block, ROWS], blocks[block, START], blocks[block, WIDTH]
        first_key = blocks[block, FIRST_KEY]
        for at in range(first + member, end, team):
            index = indices[at]
            if index < 0 or index >= rows:
                alarm[0] = 1
            records[at] = (skipped_key if index == padding else first_key + index) << POSITION_BITS | at
            details[at, _SOURCE], details[at, _ADDRESS] = source, start + index * width
            details[at, _ROW_WIDTH] = 0 if index == padding else width
            factors[at] = factor * weights[at] if weighted else factor

    return list_lookups


@functools.cache
def _row_kernels(width: int, rule: str, tuning: str) -> tuple[Kernel, Kernel]:
    lanes, team, exact = Tiling.of(width, tuning)
    span, on_cpu, one_pass = _SPAN[tuning], tuning == "cpu", width <= lanes * team
    stores, adagrad, cooperates = rule == "store", rule == "adagrad", team > 1

    def add_lookup(total: Any, at: int, column: int, grad: Any, records: Any, details: Any, factors: Any) -> Any:
        if on_cpu:
            coming = dl.load(records, min(at + _AHEAD, records.size - 1), 1) & POSITION_MASK
            dl.prefetch(grad, dl.load(details, 3 * coming + _SOURCE, 1) + column, lanes)
            later = dl.load(records, min(at + 2 * _AHEAD, records.size - 1), 1) & POSITION_MASK
            dl.prefetch(details, 3 * later)
            dl.prefetch(factors, later)
        position = dl.load(records, at, 1) & POSITION_MASK
        source = dl.load(details, 3 * position + _SOURCE, 1) + column
        values = dl.load(grad, source, lanes, 1, lanes if exact else width - column)
        return dl.fma(values, dl.load(factors, position, 1), total)

    @serial_kernel
    def sum_whole_chunks(item: Any, grad: Any, records: Any, details: Any, factors: Any, partials: Any) -> None:
        chunk, member = item.get_id(0) // team, item.get_id(0) % team
        first = chunk * _CHUNK
        if records[first] >> POSITION_BITS != records[first + _CHUNK - 1] >> POSITION_BITS:
            return
        if details[records[first] & POSITION_MASK, _ROW_WIDTH] != width:
            return
        for column in range(member * lanes, width, team * lanes):
            total = dl.full(lanes, 0, partials.dtype)
            for at in range(first, first + _CHUNK):
                total = add_lookup(total, at, column, grad, records, details, factors)
            dl.store(partials, chunk * width + column, total, 1, lanes if exact else width - column)

    def sum_row(at: int, column: int, grad: Any, records: Any, details: Any, factors: Any, partials: Any) -> Any:
        beyond = (dl.load(records, at, 1) | POSITION_MASK) + 1
        total = dl.full(lanes, 0, partials.dtype)
        while at < records.size and dl.load(records, at, 1) < beyond:
            whole = at & (_CHUNK - 1) == 0 and at + _CHUNK <= records.size
            if whole and dl.load(records, at + _CHUNK - 1, 1) < beyond:
                start = at // _CHUNK * width + column
                total += dl.load(partials, start, lanes, 1, lanes if exact else width - column)
                at += _CHUNK
            else:
                total = add_lookup(total, at, column, grad, records, details, factors)
                at += 1
        return total

    @serial_kernel
    def update_rows(
        item: Any, grad: Any, records: Any, details: Any, factors: Any, partials: Any,
        weights: Any, momenta: Any, lr: float, eps: float, l2: float, decoupled: float,
    ) -> None:  # fmt: skip
        first, member = item.get_id(0) // team * span, item.get_id(0) % team
        for at in range(first, min(first + span, records.size)):
            key, position = records[at] >> POSITION_BITS, records[at] & POSITION_MASK
            if (at > 0 and records[at - 1] >> POSITION_BITS == key) or details[position, _ROW_WIDTH] != width:
                continue
            if on_cpu:
                coming = records[min(at + _AHEAD, records.size - 1)]
                dl.prefetch(weights, details[coming & POSITION_MASK, _ADDRESS], lanes)
                if adagrad:
                    dl.prefetch(momenta, coming >> POSITION_BITS)
            address, rate = details[position, _ADDRESS], lr
            total = dl.full(lanes, 0, partials.dtype)
            if adagrad:
                # m += mean((G + l2 w)^2). The first member alone reads and writes m.
                momentum = momenta[key] if member == 0 else 0.0
                for column in range(member * lanes, width, team * lanes):
                    total = sum_row(at, column, grad, records, details, factors, partials)
                    decayed = total + l2 * dl.load(weights, address + column, lanes, 1, lanes if exact else width - column)
                    momentum += dl.lane_sum(decayed * decayed) / width
                if cooperates:
                    momentum = dl.group_sum(item, momentum)
                if member == 0:
                    momenta[key] = momentum
                rate = lr / (math.sqrt(momentum) + eps) if momentum != 0 or eps != 0 else 0.0
            for column in range(member * lanes, width, team * lanes):
                count = lanes if exact else width - column
                if not (adagrad and one_pass):
                    total = sum_row(at, column, grad, records, details, factors, partials)
                if stores:
                    dl.store(weights, address + column, total, 1, count)
                else:
                    row = dl.load(weights, address + column, lanes, 1, count)
                    dl.store(weights, address + column, (1 - rate * l2 - lr * decoupled) * row - rate * total, 1, count)

    return sum_whole_chunks, update_rows


class SortedLookups(NamedTuple):
    records: Any
    details: Any
    factors: Any


def sort_lookups(bags: Bags, weights: Any, dtype: np.dtype) -> SortedLookups:
    """Check a batch and order it by row. Nothing of the caller's is written."""
    lookup, count, device = bags.lookup, bags.indices.size, arrays.device_of(bags.indices)
    listed = SortedLookups(
        arrays.empty(count, np.int64, device),
        arrays.empty((count, 3), np.int64, device),
        arrays.empty(count, promotion.working(dtype), device),
    )
    alarm, team = Alarm(device), _BAG_TEAM[device.tuning]
    inputs = (bags.indices, bags.offsets, None if weights is None else contiguous(weights))
    for blocks, most in lookup.by_width(device).values():
        launch(
            _listing_kernel(weights is not None, team), (blocks.shape[0], most * team),
            *inputs, blocks, lookup.mean, lookup.padding, lookup.keys, *listed, alarm.flag,
        )  # fmt: skip
    conclude(bags, alarm)
    return listed._replace(records=sort_records(listed.records, lookup.keys + 1))


def apply_gradient(
    grad: Any, bags: Bags, lookups: SortedLookups, update: Update, weights: Any, momenta: Any = None
) -> None:
    source, count = flat(grad), lookups.records.size
    device, tuning = source.device, source.device.tuning
    for width in bags.lookup.by_width(device):
        chunks, team = count // _CHUNK, Tiling.of(width, tuning).team
        partials = arrays.empty(chunks * width, lookups.factors.dtype, device)
        whole_chunks, rows = _row_kernels(width, update.rule, tuning)
        launch(whole_chunks, chunks * team, source, *lookups, partials)
        launch(
            rows, -(-count // _SPAN[tuning]) * team,
            source, *lookups, partials, flat(weights), momenta, *update[1:],
            local_size=team if team > 1 and update.rule == "adagrad" else None,
        )  # fmt: skip


@functools.cache
def _dot_kernel(width: int, tuning: str) -> Kernel:
    lanes, _, exact = Tiling.of(width, tuning)
    team = _BAG_TEAM[tuning]

    @serial_kernel
    def dot_rows(
        item: Any, grad: Any, weights: Any, indices: Any, offsets: Any, blocks: Any,
        mean: bool, padding: int, out: Any, alarm: Any,
    ) -> None:  # fmt: skip
        block, sample, member = item.get_id(0), item.get_id(1) // team, item.get_id(1) % team
        if sample >= blocks[block, BAGS]:
            return
        first, end = bag_span(blocks, block, sample, offsets, indices.size)
        factor = _bag_factor(indices, first, end, mean, padding, out.dtype)
        source, start = blocks[block, OUT_START] + sample * blocks[block, OUT_STEP], blocks[block, START]
        for at in range(first + member, end, team):
            dl.prefetch(weights, start + indices[min(at + _AHEAD, indices.size - 1)] * width, lanes)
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


def sample_weight_gradient(grad: Any, weights: Any, bags: Bags) -> Any:
    """c * dot(g[bag of p], row(p)) for every position p."""
    lookup, device = bags.lookup, arrays.device_of(grad)
    out, alarm = arrays.empty(bags.indices.size, promotion.working(weights.dtype), device), Alarm(device)
    inputs = (flat(grad), flat(weights), bags.indices, bags.offsets)
    for width, (blocks, most) in lookup.by_width(device).items():
        extent = (blocks.shape[0], most * _BAG_TEAM[device.tuning])
        launch(_dot_kernel(width, device.tuning), extent, *inputs, blocks, lookup.mean, lookup.padding, out, alarm.flag)
    conclude(bags, alarm)
    return out
