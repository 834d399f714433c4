"""The kernels of running sums and products.

Each chunk of a row is scanned apart, and starts from the scan of the earlier chunks' totals. A
first launch finds those, or on a GPU each work-group posts its own for the later ones to read.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from dpkernels import language as dl
from dpkernels.functions import teams
from dpkernels.functions.elementwise.catalogue import contiguous
from dpkernels.functions.elementwise.evaluation import STREAM_BYTES
from dpkernels.functions.reducers.kernels import plus
from dpkernels.kernels.kernel import Kernel, serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Lanes, Memory
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array

_CHUNK = 8192
_SHARE, _BAND = 16, 16  # a member's elements of a tile; the members whose totals are summed apart
_TEAM, _WORD, _POSTED = teams.LARGEST_TEAM, 2**32 - 1, 2**32
_LANE = np.arange(4, dtype=np.int32)


def times(a: Lanes, b: Lanes) -> Lanes:
    return a * b


@functools.cache
def _helpers(
    combine: Callable[..., Lanes], dtype: np.dtype
) -> tuple[np.generic, Callable, Callable]:
    neutral = dtype.type(1 if combine is times else -0.0)

    def scan_four(x: Memory, at: int, end: int, earlier: Lanes) -> Lanes:
        four, lane = dl.load(x, at, 4, 1, end - at, neutral), dl.load(_LANE, 0, 4)
        result = dl.full(4, combine(earlier, four[0]), x.dtype)
        result = dl.where(lane > 0, combine(result, four[1]), result)
        result = dl.where(lane > 1, combine(result, four[2]), result)
        return dl.where(lane > 2, combine(result, four[3]), result)

    def across(item: Item, team: int, own: Lanes, dtype: np.dtype) -> tuple:
        """What the earlier members hold, and what all do."""
        member, shared = item.get_local_id(0), dl.local_array(teams.LARGEST_TEAM + _BAND, dtype)
        shared[member], before, whole = own, dl.cast(neutral, dtype), dl.cast(neutral, dtype)
        dl.barrier(item)
        for other in range(member - member % _BAND, member):
            before = dl.cast(combine(before, shared[other]), dtype)
        if member % _BAND == _BAND - 1:
            shared[teams.LARGEST_TEAM + member // _BAND] = combine(before, own)
        dl.barrier(item)
        for band in range(team // _BAND):
            if band == member // _BAND:
                before = dl.cast(combine(whole, before), dtype)
            whole = dl.cast(combine(whole, shared[teams.LARGEST_TEAM + band]), dtype)
        return before, whole

    return neutral, scan_four, across


@functools.cache
def _posting_kernel(dtype: np.dtype) -> Kernel:
    """A group sums the totals of the earlier tiles in its band, and those of the earlier bands, so
    the order never depends on timing. It waits only for groups that have started."""
    neutral, words = dtype.type(-0.0), dtype.itemsize // 4
    bits_type = np.uint32 if words == 1 else np.uint64

    def post(board: Memory, slot: int, value: Lanes) -> None:
        """Each word has 32 of its bits, and a mark."""
        bits = dl.bitcast(
            dl.cast(dl.bitcast(dl.cast(value, dtype), bits_type), np.uint64), np.int64
        )
        for n in range(words):
            dl.atomic_exchange(board, slot * words + n, (bits >> 32 * n & _WORD) | _POSTED)

    def awaited(board: Memory, slot: int) -> Lanes:
        bits = 0
        for n in range(words):
            word = 0
            while word == 0:
                word = dl.poll(board, slot * words + n)
            bits |= (word & _WORD) << 32 * n
        return dl.bitcast(dl.cast(bits, bits_type), dtype)

    def scan_run(item: Item, four: Lanes, earlier: Lanes) -> tuple:
        """Of a sub-group's adjacent vectors: this member's running sums, and the total."""
        own, width, lane = dl.sub_group_local_id(item), dl.sub_group_size(item), dl.lane_numbers(4)
        sums = dl.where(lane > 0, four[0] + four[1], four[0])
        sums = dl.where(lane > 1, sums + four[2], sums)
        sums = dl.where(lane > 2, sums + four[3], sums)
        total, distance = sums[3], 1
        while distance < width:
            other = dl.sub_group_shuffle(item, total, max(own - distance, 0))
            total, distance = dl.where(own >= distance, other + total, total), 2 * distance
        before = dl.where(own > 0, dl.sub_group_shuffle(item, total, max(own - 1, 0)), neutral)
        return sums + before + earlier, earlier + dl.sub_group_shuffle(item, total, width - 1)

    def scan_tiles(
        item: Item, x: Memory, length: int, parts: int, board: Memory, out: Memory
    ) -> None:
        member, ticket = item.get_local_id(0), dl.local_array(1, np.int64)
        if member == 0:
            ticket[0] = dl.atomic_add(board, 0, 1)
        dl.barrier(item)
        row, part = dl.divide_id(ticket[0], parts)
        own, width = dl.sub_group_local_id(item), dl.sub_group_size(item)
        first, end = row * length + part * _TEAM * _SHARE, (row + 1) * length
        at, step = first + (member - own) * _SHARE + 4 * own, 4 * width
        is_whole = (first % 4 == 0) & (first + _TEAM * _SHARE <= end)
        is_whole &= dl.is_aligned(x) & dl.is_aligned(out)
        if is_whole:
            a, b = dl.load_clamped(x, at, 4, 1, True), dl.load_clamped(x, at + step, 4, 1, True)
            c = dl.load_clamped(x, at + 2 * step, 4, 1, True)
            d = dl.load_clamped(x, at + 3 * step, 4, 1, True)
        else:
            a = dl.load(x, at, 4, 1, end - at, neutral)
            b = dl.load(x, at + step, 4, 1, end - at - step, neutral)
            c = dl.load(x, at + 2 * step, 4, 1, end - at - 2 * step, neutral)
            d = dl.load(x, at + 3 * step, 4, 1, end - at - 3 * step, neutral)
        a, total = scan_run(item, a, neutral)
        b, total = scan_run(item, b, total)
        c, total = scan_run(item, c, total)
        d, total = scan_run(item, d, total)
        totals, before, whole = dl.local_array(_TEAM, dtype), neutral, neutral
        totals[member] = total
        dl.barrier(item)
        for leader in range(0, _TEAM, width):
            before = whole if leader == member - own else before
            whole = dl.cast(whole + totals[leader], dtype)
        tiles, band, place = 1 + 2 * row * parts, part // _TEAM, part % _TEAM
        if member == 0:
            post(board, tiles + part, whole)
            if place:  # one waits for the tile that is likely to be last, so that few poll
                awaited(board, tiles + part - 1)
        dl.barrier(item)
        mine = awaited(board, tiles + part - place + member) if member < place else neutral
        if place == _TEAM - 1:
            of_band = dl.group_sum(item, mine)
            if member == 0:
                post(board, tiles + parts + band, of_band + whole)
        for earlier in range(member, band, _TEAM):
            mine = dl.cast(mine + awaited(board, tiles + parts + earlier), dtype)
        start, share = dl.group_sum(item, mine), (a, b, c, d)
        start = start if part else neutral  # which keeps a first -0.0
        for n in range(4):
            place = at + n * step
            dl.store_run(out, place, share[n] + before + start, end - place, is_whole)

    return serial_kernel(scan_tiles, "cumsum", sums=2 * _SHARE)


def _sum_in_one_pass(x: Array, out: Array, is_wanted: bool) -> None:
    """If it is not wanted, this only loads the kernel, for a longer row."""
    device, length = arrays.device_of(x), x.shape[-1]
    parts = -(-length // (_TEAM * _SHARE))
    tiles = math.prod(x.shape[:-1]) * parts * is_wanted
    board = arrays.zeros((1 + 2 * tiles) * x.dtype.itemsize // 4 * is_wanted, np.int64, device)
    source, target = (arrays.describe(each).flat(0, x.size) for each in (x, out))
    given = source, length, parts, board, target
    launch(_posting_kernel(x.dtype), tiles * _TEAM, *given, local_size=_TEAM)


@functools.cache
def _kernel(combine: Callable[..., Lanes], dtype: np.dtype, tuning: str) -> Kernel:
    (neutral, scan_four, across), cooperates = _helpers(combine, dtype), tuning == "gpu"

    def scan_rows(
        item: Item, units: int, team: int, x: Memory, length: int, parts: int, totals: Memory,
        out: Memory,
    ) -> None:  # fmt: skip
        """With an empty `out`, it leaves each chunk's total in `totals`."""
        unit, member = item.get_id(0) // team, item.get_id(0) % team
        first = unit // parts * length + unit % parts * _CHUNK
        end = min(first + _CHUNK, (unit // parts + 1) * length) if unit < units else first
        start = running = dl.cast(neutral, x.dtype)
        if out.size and unit < units and unit % parts:
            start = totals[unit - 1]
        for tile in range(first, end, team * _SHARE):
            at = tile + member * _SHARE
            a = scan_four(x, at, end, neutral)
            b = scan_four(x, at + 4, end, a[3])
            c = scan_four(x, at + 8, end, b[3])
            d = scan_four(x, at + 12, end, c[3])
            before, whole = dl.cast(neutral, x.dtype), d[3]
            if cooperates and team > 1:
                before, whole = across(item, team, whole, x.dtype)
            if out.size:
                share, earlier = (a, b, c, d), combine(running, before)
                for n in range(4):
                    values = combine(combine(share[n], earlier), start)
                    if not cooperates and out.size * out.itemsize >= STREAM_BYTES:
                        dl.store(out, at + 4 * n, values, 1, end - at - 4 * n, True)
                    else:
                        dl.store(out, at + 4 * n, values, 1, end - at - 4 * n)
            running = dl.cast(combine(running, whole), x.dtype)
        if not out.size and member == 0 and unit < units:
            totals[unit] = running

    return serial_kernel(scan_rows, "cumprod" if combine is times else "cumsum", sums=2 * _SHARE)


def scanned(combine: Callable[..., Lanes], x: Array) -> Array:
    source = arrays.describe(x := contiguous(x))
    device, length, out = source.device, x.shape[-1], arrays.empty_like(x)
    parts, team = max(-(-length // _CHUNK), 1), teams.team_size(length, device.tuning)
    units, kernel = math.prod(x.shape[:-1]) * parts, _kernel(combine, x.dtype, device.tuning)

    def run(totals: Array, written: int) -> None:
        flat = [arrays.describe(y).flat(0, n) for y, n in ((totals, totals.size), (out, written))]
        given = (source.flat(0, x.size), length, parts, *flat)
        teams.launch_teams(kernel, units * bool(x.size), team, device.tuning, *given)

    if device.tuning == "gpu" and combine is plus and x.dtype.itemsize >= 4:
        _sum_in_one_pass(x, out, parts > 1)
        if parts > 1:
            return out
    totals = arrays.empty((units // parts, parts if parts > 1 else 0), x.dtype, device)
    if parts > 1:
        run(totals, 0)
        totals = scanned(combine, totals)
    run(totals, x.size)
    return out
