"""Sending each lookup to the rank that holds its row, and adding up what comes back.

A *route* is one feature on one rank that has rows of its table. Every bag goes down each route of
its feature, with those of its indices that the rank holds. Buffers are ordered by rank, then route.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dpkernels import language as dl
from dpkernels.embedding.lookup.bags import Bags, conclude
from dpkernels.embedding.lookup.forward import flat
from dpkernels.embedding.lookup.layout import Block, Lookup, Table
from dpkernels.embedding.sharding.planner import ShardingPlan
from dpkernels.embedding.storage import Shard
from dpkernels.functions.indexing.alarm import Alarm
from dpkernels.kernels.kernel import Kernel, serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.runtime import arrays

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
def count_held(item: Any, indices: Any, offsets: Any, legs: Any, lengths: Any, alarm: Any) -> None:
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
    item: Any, indices: Any, offsets: Any, legs: Any, starts: Any, rows: Any, origins: Any
) -> None:
    leg, sample = item.get_id(0), item.get_id(1)
    if sample < legs[leg, _BAGS]:
        bag, cursor = legs[leg, _FIRST_BAG] + sample, starts[legs[leg, _SLOT] + sample]
        low, high = legs[leg, _FIRST_ROW], legs[leg, _END_ROW]
        for at in range(offsets[bag], offsets[bag + 1]):
            if low <= indices[at] < high:
                rows[cursor], origins[cursor] = indices[at] - low, at
                cursor += 1


@functools.cache
def _partial_kernel(collects: bool, lanes: int) -> Kernel:
    """Add a block's partial sums into the output, or copy the output's gradient out to each."""

    @serial_kernel
    def move_partials(
        item: Any, offsets: Any, legs: Any, bounds: Any, mean: bool, partials: Any, whole: Any
    ) -> None:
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

    return move_partials


class Outgoing:
    """One rank's batch, checked and bucketed by destination."""

    def __init__(
        self, bags: Bags, routes: Sequence[Route], features: int, ranks: int, index_type: Any
    ) -> None:
        self.bags, self._device = bags, arrays.device_of(bags.indices)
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
        self._legs = arrays.upload(
            np.array([leg for listed in legs for leg in listed], np.int64), self._device
        )
        self._bounds = arrays.upload(np.cumsum([0, *map(len, legs)]), self._device)
        self._most = max(block.bags for block in blocks)
        self._bucket(slot, index_type)

    def _bucket(self, slots: int, index_type: Any) -> None:
        bags, device, extent = self.bags, self._device, (self._legs.shape[0], self._most)
        lengths, alarm = arrays.empty(slots, np.int32, device), Alarm(device)
        launch(count_held, extent, bags.indices, bags.offsets, self._legs, lengths, alarm.flag)
        conclude(bags, alarm)
        self.lengths = arrays.asnumpy(lengths)
        starts = running_total(self.lengths)
        self.index_counts = np.diff(starts[running_total(self.bag_counts)])
        self.rows = arrays.empty(bags.indices.size, index_type, device)
        self.origins = arrays.empty(bags.indices.size, np.int64, device)
        launch(
            bucket_held,
            extent,
            *bags[1:],
            self._legs,
            arrays.upload(starts, device),
            self.rows,
            self.origins,
        )

    def _move(self, collects: bool, partials: Any, whole: Any) -> None:
        lookup, lanes = self.bags.lookup, _LANES[self._device.tuning]
        extent = (
            len(lookup.blocks),
            self._most,
            -(-max(b.table.width for b in lookup.blocks) // lanes),
        )
        launch(
            _partial_kernel(collects, lanes),
            extent,
            self.bags.offsets,
            self._legs,
            self._bounds,
            lookup.mean,
            partials,
            flat(whole),
        )

    def collect(self, partials: np.ndarray) -> Any:
        out = arrays.empty(self.bags.lookup.shape, np.float32, self._device)
        self._move(True, arrays.upload(partials, self._device), out)
        return out

    def spread(self, grad: Any) -> Any:
        partials = arrays.empty(int(self.partial_counts.sum()), np.float32, self._device)
        self._move(False, partials, grad)
        return partials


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
