"""Sending each lookup to the rank that holds its row, and adding up what comes back.

A *route* is one feature on one rank that has rows of its table. Every bag goes down each route of
its feature, with those of its indices that the rank holds. Buffers are ordered by rank, then route.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dpkernels import language as dl
from dpkernels.core.registry import custom_op
from dpkernels.embedding.lookup.bags import Bags, conclude, in_single_bags
from dpkernels.embedding.lookup.forward import flat
from dpkernels.embedding.lookup.layout import MEAN, Block, Lookup, Table, fixed_batch
from dpkernels.embedding.sharding.planner import ShardingPlan
from dpkernels.embedding.storage import Shard
from dpkernels.functions.indexing.alarm import Alarm
from dpkernels.kernels.kernel import serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Memory
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array

# A *leg* is one block of the caller's bags on one route. These are the columns of their matrix.
_FIRST_BAG, _BAGS, _OUT_START, _OUT_STEP, _WIDTH, _ROWS, _FIRST_ROW, _END_ROW, _SLOT, _PARTIAL = (
    range(10)
)
_LANES = {"cpu": 16, "gpu": 1}


class Route(NamedTuple):
    rank: int
    feature: int
    shard: Shard


def routes_of(plan: ShardingPlan, feature_table_map: Sequence[int]) -> list[Route]:
    readers: dict[int, list[int]] = {}
    for feature, table in enumerate(feature_table_map):
        readers.setdefault(table, []).append(feature)
    return [
        Route(rank, feature, shard)
        for rank in range(plan.ranks)
        for shard in plan._shards(rank)
        for feature in readers.get(shard.table, ())
    ]


@serial_kernel
def count_held(
    item: Item, indices: Memory, offsets: Memory, legs: Memory, lengths: Memory, alarm: Memory
) -> None:
    leg, sample = item.get_id(0), item.get_id(1)
    if sample < legs[leg, _BAGS]:
        bag, held = legs[leg, _FIRST_BAG] + sample, 0
        low, high, rows = legs[leg, _FIRST_ROW], legs[leg, _END_ROW], legs[leg, _ROWS]
        for at in range(max(offsets[bag], 0), min(offsets[bag + 1], indices.size)):
            held += (low <= indices[at]) & (indices[at] < high)
            if indices[at] < 0 or indices[at] >= rows:
                alarm[0] = 1
        lengths[legs[leg, _SLOT] + sample] = held


@serial_kernel
def bucket_held(
    item: Item,
    indices: Memory,
    offsets: Memory,
    legs: Memory,
    starts: Memory,
    rows: Memory,
    origins: Memory,
) -> None:
    leg, sample = item.get_id(0), item.get_id(1)
    if sample < legs[leg, _BAGS]:
        bag, cursor = legs[leg, _FIRST_BAG] + sample, starts[legs[leg, _SLOT] + sample]
        low, high = legs[leg, _FIRST_ROW], legs[leg, _END_ROW]
        for at in range(offsets[bag], offsets[bag + 1]):
            if low <= indices[at] < high:
                rows[cursor], origins[cursor] = indices[at] - low, at
                cursor += 1


@serial_kernel
def move_partials(
    item: Item,
    offsets: Memory,
    legs: Memory,
    bounds: Memory,
    mean: bool,
    partials: Memory,
    whole: Memory,
    collects: dl.constexpr,
    lanes: dl.constexpr,
) -> None:
    """Add a block's partial sums into the output, or copy the output's gradient out to each."""
    block, sample, column = item.get_id(0), item.get_id(1), item.get_id(2) * lanes
    first = bounds[block]
    width, bag = legs[first, _WIDTH], legs[first, _FIRST_BAG] + sample
    if sample >= legs[first, _BAGS] or column >= width:
        return
    length = max(offsets[bag + 1] - offsets[bag], 1) if mean else 1
    place, count = (
        legs[first, _OUT_START] + sample * legs[first, _OUT_STEP] + column,
        width - column,
    )
    total = dl.full(lanes, 0.0) if collects else dl.load(whole, place, lanes, 1, count) / length
    for leg in range(first, bounds[block + 1]):
        if collects:
            total += dl.load(
                partials, legs[leg, _PARTIAL] + sample * width + column, lanes, 1, count
            )
        else:
            dl.store(partials, legs[leg, _PARTIAL] + sample * width + column, total, 1, count)
    if collects:
        dl.store(whole, place, total / length, 1, count)


@custom_op("dk::_bucket_indices")
def _bucket(legs: Array, bags: Bags, slots: int, dtype: type) -> tuple[Array, ...]:
    """Each slot's count of held indices, those rows within their shard, and their positions."""
    device, count = arrays.device_of(legs), bags.indices.size
    extent = (len(legs), max(block.bags for block in bags.lookup.blocks))
    lengths, alarm = arrays.empty(slots, np.int32, device), Alarm(device)
    launch(count_held, extent, bags.indices, bags.offsets, legs, lengths, alarm.flag)
    conclude(bags, alarm, relied_on=True)
    starts = arrays.upload(running_total(arrays.asnumpy(lengths)), device)
    rows, origins = (arrays.empty(count, each, device) for each in (dtype, np.int64))
    launch(bucket_held, extent, bags.indices, bags.offsets, legs, starts, rows, origins)
    return lengths, rows, origins


@custom_op("dk::_move_partials")
def _move(source: Array, legs: tuple, bags: Bags, partials: int, collects: bool) -> Array:
    """Add up that many elements of partial sums, or spread a gradient over them."""
    lookup, device = bags.lookup, arrays.device_of(source)
    lanes, widest = _LANES[device.tuning], max(block.table.width for block in lookup.blocks)
    extent = (len(lookup.blocks), max(block.bags for block in lookup.blocks), -(-widest // lanes))
    given, made = ((partials,), lookup.shape) if collects else (lookup.shape, (partials,))
    if source.shape != given:
        raise ValueError(f"{lookup.caller}: expected an array of shape {given}, got {source.shape}")
    out = arrays.empty(made, np.float32, device)
    ends = map(flat, (source, out) if collects else (out, source))
    launch(
        move_partials, extent, bags.offsets, *legs, lookup.pooling == MEAN, *ends, collects, lanes
    )
    return out


def _sample(rng: np.random.Generator) -> "Outgoing":
    lookup = fixed_batch("sample", (Table(0, 6, 8, 0),), 3, MEAN)
    bags = Bags(lookup, *map(arrays.asarray, (rng.integers(0, 6, 9), np.array([0, 3, 3, 9]))))
    return Outgoing(bags, routes_of(ShardingPlan(((6, 8),), 2, ("row",)), [0]), 1, 2, np.int32)


@_bucket.register_samples
def _bucket_samples(rng: np.random.Generator) -> list[tuple]:
    outgoing = _sample(rng)
    return [(outgoing.legs[0], outgoing.bags, 6, np.int32)]


@_move.register_samples
def _move_samples(rng: np.random.Generator) -> list[tuple]:
    outgoing = _sample(rng)
    return [(rng.standard_normal(48, np.float32), outgoing.legs, outgoing.bags, 48, True)]


class Outgoing:
    """One rank's batch, checked and bucketed by destination."""

    def __init__(
        self, bags: Bags, routes: Sequence[Route], features: int, ranks: int, index_type: type
    ) -> None:
        self.bags = bags = in_single_bags(bags)
        device = arrays.device_of(bags.indices)
        blocks = bags.lookup.blocks
        each = len(blocks) // features
        self.batch_sizes = [
            sum(b.bags for b in blocks[n * each : (n + 1) * each]) for n in range(features)
        ]
        self.bag_counts, self.partial_counts = np.zeros(ranks, np.int64), np.zeros(ranks, np.int64)
        legs: list[list[tuple]] = [[] for _ in blocks]
        slot = partial = 0
        for rank, feature, (_, first_row, rows) in routes:
            for number in range(feature * each, (feature + 1) * each):
                block, table = blocks[number], blocks[number].table
                legs[number].append(
                    (
                        *block[:-1],
                        table.width,
                        table.rows,
                        first_row,
                        first_row + rows,
                        slot,
                        partial,
                    )
                )
                slot, partial = slot + block.bags, partial + block.bags * table.width
                self.bag_counts[rank] += block.bags
                self.partial_counts[rank] += block.bags * table.width
        matrix = np.array([leg for listed in legs for leg in listed], np.int64)
        self.legs = tuple(
            arrays.upload(each, device) for each in (matrix, np.cumsum([0, *map(len, legs)]))
        )
        lengths, self.rows, self.origins = _bucket(self.legs[0], bags, slot, index_type)
        self.lengths = arrays.asnumpy(lengths)
        self.index_counts = np.diff(running_total(self.lengths)[running_total(self.bag_counts)])

    def collect(self, partials: np.ndarray) -> Array:
        received = arrays.upload(partials, arrays.device_of(self.rows))
        return _move(received, self.legs, self.bags, int(self.partial_counts.sum()), True)

    def spread(self, grad: Array) -> Array:
        return _move(grad, self.legs, self.bags, int(self.partial_counts.sum()), False)


def running_total(counts: np.ndarray) -> np.ndarray:
    totals = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=totals[1:])
    return totals


def incoming(caller: str, tables: Sequence[Table], sizes: np.ndarray) -> Lookup:
    """The lookup for `sizes[source rank, route]` received bags, whose sums go back in that
    order."""
    blocks, bag, start = [], 0, 0
    for row in sizes.tolist():
        for table, count in zip(tables, row):
            blocks.append(Block(bag, count, start, table.width, table))
            bag, start = bag + count, start + count * table.width
    return Lookup(caller, tuple(blocks), (start,))
