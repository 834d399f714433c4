"""The pooled lookup: out = c * sum over a bag of s[p] * row(p), with c = 1 or 1 / length."""

import functools
import math

import numpy as np

from dpkernels import language as dl
from dpkernels.embedding.lookup.bags import Bags, check_beforehand, conclude, find_bag
from dpkernels.embedding.lookup.layout import (
    MEAN,
    NO_PADDING,
    ROWS,
    START,
    Tiling,
    plans,
)
from dpkernels.functions.elementwise.catalogue import contiguous
from dpkernels.functions.indexing.alarm import Alarm
from dpkernels.kernels.kernel import Kernel, serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Lanes, Memory
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.strided import Strided

LONG_BATCH = 1 << 18  # indices that keep a GPU busy while the host prepares its next call
PIECE = 256  # rows of a bag that share an accumulator
_BYTES_AHEAD = 8192  # how far a CPU prefetches
_CACHED_BYTES = 8 << 20  # tables this small come from the last cache, and need less warning


def carefully_added(total: Lanes, lost: Lanes, piece: Lanes) -> tuple:
    """Kahan's step: the new total, and what its rounding lost."""
    piece += lost
    following = total + piece
    return following, dl.where(math.isfinite(following), piece - (following - total), 0)


def rows_ahead(row_bytes: int) -> int:
    return min(max(_BYTES_AHEAD // row_bytes, 4), 32)


def flat(array: Array) -> Strided:
    """An array's elements as one run. uint16 holds bfloat16 here."""
    found = arrays.describe(array)
    found = found if found.contiguous else arrays.describe(contiguous(array))
    run = found.flat(0, math.prod(found.shape))
    run.bfloat16 = run.dtype.char == "H"
    return run


@functools.cache
def _pool_kernel(width: int, weighted: bool, padded: bool, tuning: str) -> Kernel:
    lanes, team, exact = Tiling.of(width, tuning)
    ahead, prefetches = rows_ahead(4 * width), tuning == "cpu"
    # Unless rows are whole cache lines, one may reach into a further line.
    reach = lanes if width % 16 == 0 else lanes + 15
    # A vector read backwards is plain loads. Forwards, a GPU tests its alignment, and with that
    # branch in the loop it no longer waits for several rows at once.
    step, lead = (1, 0) if tuning == "cpu" else (-1, lanes - 1)

    def add_rows(source: tuple, first: int, end: int) -> tuple:
        """Their sum, how many are padding, and whether an index is bad."""
        weights, indices, factors, padding, rows, start, count = source
        cached = weights.size * weights.itemsize <= _CACHED_BYTES
        distance = ahead // 2 if cached else ahead
        total, skipped, bad = dl.full(lanes, 0, weights.dtype), 0, False
        for at in range(first, end):
            if prefetches:
                coming = dl.load(indices, min(at + distance, indices.size - 1), 1)
                if cached:
                    dl.prefetch(weights, start + coming * width, reach, True)
                else:
                    dl.prefetch(weights, start + coming * width, reach)
            index = dl.load(indices, at, 1)
            if padded and index == padding:
                skipped += 1
                continue
            inside = dl.uint64(dl.int64(index)) < rows
            bad |= not inside
            row = dl.load(weights, start + dl.where(inside, index, 0) * width, lanes, step, count)
            total = dl.fma(row, dl.load(factors, at, 1), total) if weighted else total + row
        return total, skipped, bad

    @serial_kernel
    def pool_bags(
        item: Item, weights: Memory, indices: Memory, offsets: Memory, factors: Memory,
        blocks: Memory, pooling: int, padding: int, out: Memory, alarm: Memory,
    ) -> None:  # fmt: skip
        block, bag, member, first, end, target = find_bag(
            item, team, blocks, offsets, indices.size, pooling
        )
        if bag < 0:
            return
        rows, bad = dl.uint64(blocks[block, ROWS]), False
        if blocks[block, ROWS] == 0:
            bad, end = end > first, first
        for column in range(member * lanes + lead, width, team * lanes):
            count = lanes if exact else width - column
            source = weights, indices, factors, padding, rows, blocks[block, START] + column, count
            total, skipped, wrong = add_rows(source, first, min(first + PIECE, end))
            lost = dl.full(lanes, 0, weights.dtype)
            for at in range(first + PIECE, end, PIECE):
                piece, more, worse = add_rows(source, at, min(at + PIECE, end))
                total, lost = carefully_added(total, lost, piece)
                skipped, wrong = skipped + more, wrong | worse
            bad |= wrong
            if pooling == MEAN:
                total /= max(end - first - skipped, 1)
            dl.store(out, target + column, total, step, count)
        if bad:
            alarm[0] = 1

    return pool_bags


def pool(weights: Array, factors: Array | None, bags: Bags, dtype: np.dtype) -> Array:
    lookup, source = bags.lookup, flat(weights)
    device, tuning = source.device, source.device.tuning
    out, alarm = arrays.allocate(lookup.shape, dtype, device), Alarm(device)
    inputs = (source, bags.indices, bags.offsets, None if factors is None else contiguous(factors))
    is_long = bags.indices.size >= LONG_BATCH and tuning == "gpu"
    if tuning == "gpu":
        check_beforehand(bags, alarm, is_long)
    for plan in plans(lookup, device):
        kernel = _pool_kernel(plan.width, factors is not None, lookup.padding != NO_PADDING, tuning)
        extent, options = (
            plan.range(Tiling.of(plan.width, tuning).team),
            (lookup.pooling, lookup.padding),
        )
        launch(kernel, extent, *inputs, plan.blocks, *options, flat(out), alarm.flag)
    if not is_long:
        conclude(bags, alarm)
    return out
