"""The k largest of each row, in about one read of it.

A row is dealt out into blocks, and its k largest lie in the k blocks with the largest maxima. A
*rank* is a value's key above its place counted backwards, so no two are equal, and of equal values
the first wins.
"""

import math
import operator

import numpy as np

from dpkernels import language as dl
from dpkernels.core.placement import placed
from dpkernels.core.registry import custom_op
from dpkernels.core.rules import keeps_leading_axes
from dpkernels.functions import teams
from dpkernels.functions.arranging import along, moveaxis
from dpkernels.functions.elementwise.catalogue import copy
from dpkernels.functions.indexing.gathering import picked, scattered
from dpkernels.functions.indexing.sorting import POSITION_BITS, POSITION_MASK
from dpkernels.functions.ordering.keys import flat, key_type, keyer
from dpkernels.functions.ordering.sort import argsort_rows
from dpkernels.kernels.kernel import builtin_kernel, serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Lanes, Memory
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array

_MOST = 1024  # for a larger k, a whole sort is as quick
_TALLY_BITS = 21  # three counts share an int64; there are about sqrt(k * length) ranks to count
_TALLY_MASK = (1 << _TALLY_BITS) - 1
_RUN_LANES, _RUNS_AT_ONCE = 16, 16
_LANE = np.arange(32, dtype=np.int32)


def _rank(key: Lanes, place: Lanes) -> Lanes:
    return (dl.cast(key, dl.int64) + 2**31) << POSITION_BITS | (POSITION_MASK - place)


def _place(rank: int) -> int:
    return POSITION_MASK - (rank & POSITION_MASK)


@serial_kernel
def block_maxima(
    item: Item, x: Memory, length: int, out: Memory, key_of: dl.constexpr, lanes: dl.constexpr
) -> None:
    row, first, blocks = item.get_id(0), item.get_id(1) * lanes, out.shape[1]
    lane, best = dl.load(_LANE, 0, lanes), dl.full(lanes, -(2**31), dl.int32)
    found = dl.full(lanes, first, dl.int32)
    for at in range(first, length, blocks):
        key = key_of(dl.load(x, row * length + at, lanes, 1, length - at))
        better = (key > best) & (lane < dl.int32(length - at))
        best, found = dl.where(better, key, best), dl.where(better, dl.int32(at), found)
    ranks = _rank(best, dl.cast(found + lane, dl.int64))
    dl.store(out, row * blocks + first, ranks, 1, blocks - first)


@serial_kernel
def run_maxima(
    item: Item, x: Memory, length: int, turns: int, out: Memory, key_of: dl.constexpr
) -> None:
    """For blocks of neighbours, which a CPU reads in order. The first place stands for a block."""
    row, first = item.get_id(0), item.get_id(1) * _RUNS_AT_ONCE
    lane, least = dl.load(_LANE, 0, _RUN_LANES), dl.full(_RUN_LANES, -(2**31), dl.int32)
    for block in range(first, min(first + _RUNS_AT_ONCE, out.shape[1])):
        best, end = least, min((block + 1) * turns, length)
        whole = end - end % _RUN_LANES
        for at in range(block * turns, whole, _RUN_LANES):
            best = max(best, key_of(dl.load(x, row * length + at, _RUN_LANES)))
        if whole < end:
            key = key_of(dl.load(x, row * length + whole, _RUN_LANES, 1, end - whole))
            best = max(best, dl.where(lane < dl.int32(end - whole), key, least))
        out[row, block] = _rank(dl.lane_max(best), block * turns)


@builtin_kernel
def block_members(
    item: Item,
    x: Memory,
    length: int,
    period: int,
    step: int,
    winners: Memory,
    out: Memory,
    key_of: dl.constexpr,
) -> None:
    row, (turn, winner) = item.get_id(0), divmod(item.get_id(1), winners.shape[1])
    at = _place(winners[row, winner]) % period + turn * step
    rank = _rank(key_of(x[row * length + min(at, length - 1)]), at)
    out[row, item.get_id(1)] = rank if at < length else -1


@builtin_kernel
def put_in_order(
    item: Item, x: Memory, length: int, winners: Memory, values: Memory, places: Memory
) -> None:
    row, k, above = item.get_id(0), winners.shape[1], 0
    own = winners[row, item.get_id(1)]
    for other in range(k):
        above += dl.load(winners, row * k + other, 1) > own
    values[row * k + above], places[row * k + above] = (
        x[row * length + _place(own)],
        _place(own),
    )


@serial_kernel
def select_ranks(
    item: Item, rows: int, team: int, ranks: Memory, out: Memory, cooperates: dl.constexpr
) -> None:
    """Finds the bound that just k ranks reach, two bits at a time. Those come in any order."""
    lanes = 1 if cooperates else 16
    row, member, length = item.get_id(0) // team, item.get_id(0) % team, ranks.shape[1]
    first, end, bound, shift, reached = row * length, (row + 1) * length, 0, 61, -1
    while reached != out.shape[1] and shift >= -1:
        tallies, step = dl.full(lanes, 0, dl.int64), 1 << max(shift, 0)
        for at in range(first + member * lanes, end, team * lanes):
            excess = dl.load(ranks, at, lanes, 1, end - at, -1) - bound
            tallies += dl.where(excess >= step, dl.int64(1), dl.int64(0))
            tallies += dl.where(excess >= 2 * step, dl.int64(1 << _TALLY_BITS), dl.int64(0))
            tallies += dl.where(excess >= 3 * step, dl.int64(1 << 2 * _TALLY_BITS), dl.int64(0))
        tally = dl.group_sum(item, tallies) if cooperates else dl.lane_sum(tallies)
        for digit in range(3):
            if (tally >> digit * _TALLY_BITS & _TALLY_MASK) >= out.shape[1]:
                bound, reached = bound + step, tally >> digit * _TALLY_BITS & _TALLY_MASK
        shift -= 2
    taken = dl.local_array(1, dl.int32) if cooperates else dl.private_array(1, dl.int32)
    if member == 0:
        taken[0] = 0
    if cooperates:
        dl.barrier(item)
    for at in range(member, length, team):
        if ranks[row, at] >= bound:
            if cooperates:
                out[row, dl.atomic_add(taken, 0, 1)] = ranks[row, at]
            else:
                out[row, taken[0]], taken[0] = ranks[row, at], taken[0] + 1


def _selected(ranks: Array, k: int) -> Array:
    device, rows = arrays.device_of(ranks), len(ranks)
    out, team = (
        arrays.empty((rows, k), np.int64, device),
        1 if device.tuning == "cpu" else teams.LARGEST_TEAM,
    )
    teams.launch_teams(select_ranks, rows, team, device.tuning, ranks, out, team > 1)
    return out


@custom_op("dk::_top_k", prepared=True)
def _top_of_rows(x: Array, k: int) -> tuple[Array, Array]:
    (*stack, length), source = x.shape, flat(x)
    if not 0 < k <= _MOST or key_type(x.dtype) is np.int64 or length > POSITION_MASK:
        places = copy(along(argsort_rows(x, True), -1, slice(k)))
        return picked(x, places), places
    device, rows, turns = source.device, math.prod(stack), math.isqrt(length // k)
    if in_runs := device.tuning == "cpu" and turns >= _RUN_LANES:
        turns = round(turns / _RUN_LANES) * _RUN_LANES
    blocks, lanes = -(-length // turns), 32 if device.tuning == "cpu" else 1
    key_of, spacing = keyer(x.dtype), (length, 1) if in_runs else (blocks, blocks)
    maxima, members = (arrays.empty((rows, n), np.int64, device) for n in (blocks, turns * k))
    if in_runs:
        extent = rows, -(-blocks // _RUNS_AT_ONCE)
        launch(run_maxima, extent, source, length, turns, maxima, key_of)
    else:
        launch(block_maxima, (rows, -(-blocks // lanes)), source, length, maxima, key_of, lanes)
    winners = _selected(maxima, k)
    launch(block_members, members.shape, source, length, *spacing, winners, members, key_of)
    values, places = (arrays.empty((*stack, k), kind, device) for kind in (x.dtype, np.int64))
    launch(
        put_in_order, (rows, k), source, length, _selected(members, k), flat(values), flat(places)
    )
    return values, places


@_top_of_rows.register_reference
def _reference(x: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    places = np.argsort(-x, -1, "stable")[..., :k]
    return np.take_along_axis(x, places, -1), places


_top_of_rows.register_vjp(lambda grad, out, x, k: (scattered(grad[0], out[1], x.shape[-1]), None))
_top_of_rows.register_jvp(lambda tangents, out, x, k: (picked(tangents[0], out[1]), None))
_top_of_rows.register_samples(lambda rng: [(rng.permutation(231).reshape(3, 77).astype("f4"), 5)])
keeps_leading_axes(_top_of_rows)


@placed("x")
def top_k(x: Array, k: int, *, axis: int = -1) -> tuple[Array, Array]:
    """The k largest along an axis, largest first, and their indices. Ties keep their order."""
    if x.dtype.kind == "c":
        raise TypeError("top_k: complex numbers have no order")
    rows = moveaxis(x, axis, -1)
    if not 0 <= operator.index(k) <= rows.shape[-1]:
        raise ValueError(
            f"top_k: k must be from 0 to the axis's {rows.shape[-1]} elements, got {k}"
        )
    values, places = _top_of_rows(rows, k)
    return moveaxis(values, -1, axis), moveaxis(places, -1, axis)
