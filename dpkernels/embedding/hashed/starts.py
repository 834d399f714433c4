"""The values that a row starts with, which follow from its id. A lookup of an id that has no row
gives them too, so it need not add one."""

import functools
from typing import NamedTuple

import numpy as np

from dpkernels import language as dl
from dpkernels.core.registry import custom_op
from dpkernels.embedding.hashed.slots import (
    ELEMENT,
    KEY,
    STREAM,
    WIDTH,
    Index,
    rows_of,
    sample_index,
    table_of,
)
from dpkernels.embedding.lookup import pooling
from dpkernels.embedding.lookup.bags import Bags, find_bag
from dpkernels.embedding.lookup.forward import carefully_added, flat
from dpkernels.embedding.lookup.layout import FIRST_KEY, MEAN, Tiling, plans
from dpkernels.embedding.quantized.formats import RowFormat
from dpkernels.embedding.quantized.pooling import pool
from dpkernels.kernels.kernel import Kernel, serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Lanes, Memory
from dpkernels.random.hashing import GOLDEN, mixed
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array

_LANES, _TEAM = {"cpu": 16, "gpu": 1}, {"cpu": 1, "gpu": 32}
_STEPS = np.arange(1, 129, dtype=np.uint64) * GOLDEN


class Starts(NamedTuple):
    bound: float
    halves: bool  # whether they are rounded to float16


def streams_of(seed: int, tables: int) -> list[int]:
    states = (np.random.SeedSequence([seed, n]).generate_state(1, np.uint64) for n in range(tables))
    return [int(each.view(np.int64)[0]) for each in states]


def _start(
    identity: int, stream: int, column: int, bound: float, lanes: dl.constexpr, halves: dl.constexpr
) -> Lanes:
    """SplitMix64, seeded by the id. The last term turns -0 into 0."""
    state = mixed(dl.uint64(identity) + dl.uint64(stream)) + dl.uint64(column) * GOLDEN
    draws = dl.int32(mixed(state + dl.load(_STEPS, 0, lanes)) >> dl.uint64(40))
    values = dl.float32(dl.int32(draws - 2**23)) * dl.float32(bound / 2**23) + dl.float32(0)
    return dl.from_half_bits(dl.to_half_bits(values)) if halves else values


@serial_kernel
def write_starts(
    item: Item, keys: Memory, places: Memory, ids: Memory, bound: float, shift: int, out: Memory,
    lanes: dl.constexpr,
) -> None:  # fmt: skip
    key = keys[item.get_id(0)]
    table = table_of(places, key)
    width = places[table, WIDTH]
    first = shift + places[table, ELEMENT] + (key - places[table, KEY]) * width
    for column in range(item.get_id(1) * lanes, width, item.get_range(1) * lanes):
        values = _start(ids[item.get_id(0)], places[table, STREAM], column, bound, lanes, False)
        dl.store(out, first + column, values, 1, width - column)


def start_rows(
    out: Array, keys: Array, ids: Array, index: Index, bound: float, shift: int = 0
) -> None:
    """Of an array that is laid out as the weights are, from its element `shift` on."""
    tuning = arrays.device_of(out).tuning
    given = (keys, index.places, ids, bound, shift, out)
    launch(write_starts, (keys.size, _TEAM[tuning]), *given, _LANES[tuning])


@functools.cache
def _kernels(width: int, weighted: bool, halves: bool, tuning: str) -> tuple[Kernel, Kernel]:
    lanes, team = _LANES[tuning], Tiling.of(width, tuning).team

    @serial_kernel
    def add_starts(
        item: Item, ids: Memory, offsets: Memory, blocks: Memory, pooling: int, places: Memory,
        rows: Memory, missing: Memory, bound: float, factors: Memory, out: Memory,
    ) -> None:  # fmt: skip
        if missing[0] == 0:
            return
        block, _, member, first, end, target = find_bag(
            item, team, blocks, offsets, ids.size, pooling
        )
        length = max(end - first, 1) if pooling == MEAN else 1
        while first < end and dl.load(rows, first, 1) != 0:
            first += 1
        if first == end:
            return
        stream = places[table_of(places, blocks[block, FIRST_KEY]), STREAM]
        for column in range(member * lanes, width, team * lanes):
            total = lost = dl.full(lanes, 0.0)
            for at in range(first, end):
                if dl.load(rows, at, 1) == 0:
                    values = _start(ids[at], stream, column, bound, lanes, halves)
                    values = values * factors[at] if weighted else values
                    total, lost = carefully_added(total, lost, values)
            known = dl.load(out, target + column, lanes, 1, width - column)
            dl.store(out, target + column, known + total / length, 1, width - column)

    @serial_kernel
    def dot_starts(
        item: Item, ids: Memory, offsets: Memory, blocks: Memory, pooling: int, places: Memory,
        rows: Memory, missing: Memory, bound: float, grad: Memory, out: Memory,
    ) -> None:  # fmt: skip
        block, _, member, first, end, source = find_bag(
            item, team, blocks, offsets, ids.size, pooling
        )
        stream = places[table_of(places, blocks[block, FIRST_KEY]), STREAM]
        for at in range(first + member, end, team):
            if rows[at] == 0:
                total = dl.full(lanes, 0.0)
                for column in range(0, width, lanes):
                    values = _start(ids[at], stream, column, bound, lanes, halves)
                    total += values * dl.load(grad, source + column, lanes, 1, width - column)
                out[at] = dl.lane_sum(total) / (end - first if pooling == MEAN else 1)

    return add_starts, dot_starts


def _for_strangers(
    dots: bool,
    index: Index,
    starts: Starts,
    bags: Bags,
    found: tuple,
    other: Array | None,
    out: Array,
) -> None:
    """`other` is the sample weights, or for `dots` the gradient."""
    device, given = arrays.device_of(out), None if other is None else flat(other)
    for plan in plans(bags.lookup, device):
        kernel = _kernels(plan.width, other is not None, starts.halves, device.tuning)[dots]
        extent = plan.range(Tiling.of(plan.width, device.tuning).team)
        batch = (*bags[1:], plan.blocks, bags.lookup.pooling)
        launch(kernel, extent, *batch, index.places, *found, starts.bound, given, flat(out))


@custom_op("dk::_pool_by_id", prepared=True)
def pool_by_id(
    factors: Array | None, stored: Array, bits: int | None, index: Index, starts: Starts, bags: Bags
) -> Array:
    """`stored` holds the weights, or with `bits` quantised rows. The bags' indices are ids."""
    found = rows_of(index, bags)
    known = bags._replace(indices=found[0])
    if bits is None:
        out = pooling.pooled(stored, factors, known, np.float32)
    else:
        out = pool(stored, (RowFormat(bits),), factors, known, np.float32)
    _for_strangers(False, index, starts, bags, found, factors, out)
    return out


@custom_op("dk::_factor_gradient_by_id", prepared=True)
def factor_gradient_by_id(
    grad: Array, stored: Array, bits: None, index: Index, starts: Starts, bags: Bags
) -> Array:
    found = rows_of(index, bags)
    out = pooling.factor_gradient(grad, stored, bags._replace(indices=found[0]))
    _for_strangers(True, index, starts, bags, found, grad, out)
    return out


def _sample(rng: np.random.Generator, shape: tuple[int, ...]) -> list[tuple]:
    weights = rng.standard_normal(40, np.float32) * (np.arange(40) >= 8)
    index, bags = sample_index()
    given = (weights, None, index, Starts(0.5, False), bags)
    return [(rng.standard_normal(shape, np.float32), *given)]


pool_by_id.register_samples(lambda rng: _sample(rng, (5,)))
factor_gradient_by_id.register_samples(lambda rng: _sample(rng, (3, 8)))
