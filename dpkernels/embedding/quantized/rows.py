"""Row-wise 8-bit and 4-bit tables, in FBGEMM's fused row formats. A code q means q * scale + bias.

An 8-bit row is its codes, a float32 scale and a float32 bias. A 4-bit row is its codes, the even
column in the low nibble, then a float16 scale and a float16 bias.
"""

from __future__ import annotations

import dataclasses
import functools
import math

import numpy as np

from dpkernels import language as dl
from dpkernels.core.placement import Placement
from dpkernels.core.registry import custom_op
from dpkernels.core.tracer import is_differentiated
from dpkernels.embedding.lookup import layout
from dpkernels.embedding.lookup.bags import Bags, conclude, even_offsets, find_bag
from dpkernels.embedding.lookup.forward import PIECE, carefully_added, flat, rows_ahead
from dpkernels.embedding.lookup.joining import Joined, own_elements
from dpkernels.embedding.lookup.layout import (
    MEAN,
    ROWS,
    START,
    Table,
    Tiling,
)
from dpkernels.embedding.lookup.pooling import pooled_reference
from dpkernels.functions.elementwise.catalogue import astype, contiguous
from dpkernels.functions.indexing.alarm import Alarm
from dpkernels.functions.views import folded, unfolded
from dpkernels.kernels.kernel import Kernel, serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Lanes, Memory
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array


def row_bytes(width: int, bits: int) -> int:
    if bits not in (8, 4):
        raise ValueError(f"rows are quantised to 8 or 4 bits, got bits={bits}")
    return width + 8 if bits == 8 else (width + 1) // 2 + 4


def _write_bytes(out: Memory, row: int, at: int, bits: Lanes, count: int) -> None:
    for byte in range(count):
        out[row, at + byte] = bits >> 8 * byte & 255


def _range_of(x: Lanes, row: int) -> tuple[Lanes, Lanes]:
    low = high = dl.float32(x[row, 0])
    for column in range(1, x.shape[1]):
        low, high = min(low, x[row, column]), max(high, x[row, column])
    return low, high


@serial_kernel
def quantize_to_bytes(item: Item, x: Memory, out: Memory, alarm: Memory) -> None:
    row, width = item.get_id(0), x.shape[1]
    low, high = _range_of(x, row)
    if not math.isfinite(high - low):
        alarm[0] = 1
    inverse = 255 / (high - low + 1e-8)
    for column in range(width):
        out[row, column] = round((x[row, column] - low) * inverse)
    _write_bytes(out, row, width, dl.bitcast((high - low) / 255, dl.int32), 4)
    _write_bytes(out, row, width + 4, dl.bitcast(low, dl.int32), 4)


@serial_kernel
def quantize_to_nibbles(item: Item, x: Memory, out: Memory, alarm: Memory) -> None:
    row, width, codes = item.get_id(0), x.shape[1], out.shape[1] - 4
    low, high = _range_of(x, row)
    bias = dl.from_half_bits(dl.to_half_bits(low))
    scale = dl.from_half_bits(dl.to_half_bits((high - bias) / 15))
    if not math.isfinite(scale + bias):
        alarm[0] = 1
    scale = 1.0 if scale == 0 else scale
    for byte in range(codes):
        pair = 0
        for column in range(2 * byte, min(2 * byte + 2, width)):
            pair |= min(max(round((x[row, column] - bias) * (1 / scale)), 0), 15) << column % 2 * 4
        out[row, byte] = pair
    _write_bytes(out, row, codes, dl.int32(dl.to_half_bits(scale)), 2)
    _write_bytes(out, row, codes + 2, dl.int32(dl.to_half_bits(bias)), 2)


def _refuse_range(bits: int) -> None:
    limit = "finite" if bits == 8 else "finite, and within float16's range"
    raise ValueError(f"cannot quantise to {bits} bits: every row's values must be {limit}")


@custom_op("dk::_quantize_rows", mutates=("out",), prepared=True)
def quantize_into(out: Array, x: Array, bits: int) -> None:
    if out.shape != (len(x), row_bytes(x.shape[1], bits)):
        raise ValueError(f"quantize_rows: rows of shape {out.shape} cannot hold {x.shape}")
    alarm = Alarm(arrays.device_of(x))
    kernel = quantize_to_bytes if bits == 8 else quantize_to_nibbles
    launch(kernel, len(x), contiguous(x), out, alarm.flag)
    alarm.check(functools.partial(_refuse_range, bits), relied_on=True)


quantize_into.register_samples(
    lambda rng: [(np.zeros((3, 16), np.uint8), rng.standard_normal((3, 8), np.float32), 8)]
)


@custom_op("dk::_quantized_rows", prepared=True)
def _quantized(x: Array, bits: int) -> Array:
    out = arrays.empty((len(x), row_bytes(x.shape[1], bits)), np.uint8, arrays.device_of(x))
    quantize_into(out, x, bits)
    return out


_quantized.register_batch(
    lambda size, _, x, bits: unfolded(size, x.shape[1], _quantized(folded(size, True, x), bits))
)
_quantized.register_samples(lambda rng: [(rng.standard_normal((3, 8), np.float32), 8)])


def _read_short(rows: Memory, at: int) -> Lanes:
    return dl.int32(dl.load(rows, at, 1)) | dl.int32(dl.load(rows, at + 1, 1)) << 8


def _read_float(rows: Memory, at: int) -> float:
    return dl.bitcast(dl.int32(_read_short(rows, at) | _read_short(rows, at + 2) << 16), dl.float32)


def _tiling(width: int, bits: int, tuning: str) -> Tiling:
    return Tiling.of(width if bits == 8 else (width + 1) // 2, tuning)


@functools.cache
def _pool_kernel(width: int, bits: int, weighted: bool, tuning: str) -> Kernel:
    lanes, team, exact = _tiling(width, bits, tuning)
    stride, nibbles = row_bytes(width, bits), bits == 4
    codes, ahead, prefetches = stride - bits, rows_ahead(stride), tuning == "cpu"

    def add_rows(source: tuple, first: int, end: int) -> tuple:
        """The sums of the even and of the odd columns, and whether an index is bad."""
        table, indices, factors, rows, start, byte, count = source
        even = odd = dl.full(lanes, 0.0)
        offset, bad = 0.0, False
        for at in range(first, end):
            if prefetches:
                coming = start + dl.load(indices, min(at + ahead, indices.size - 1), 1) * stride
                dl.prefetch(table, coming + byte, lanes)
                dl.prefetch(table, coming + stride - 1)
            index = dl.load(indices, at, 1)
            inside = dl.uint64(dl.int64(index)) < rows
            bad |= not inside
            row = start + dl.where(inside, index, 0) * stride
            values = dl.int32(dl.load(table, row + byte, lanes, 1, count))
            if nibbles:
                scale = dl.from_half_bits(_read_short(table, row + codes))
                bias = dl.from_half_bits(_read_short(table, row + codes + 2))
            else:
                scale, bias = _read_float(table, row + codes), _read_float(table, row + codes + 4)
            if weighted:
                scale, bias = scale * factors[at], bias * factors[at]
            offset += bias
            if nibbles:
                even = dl.fma(dl.float32(values & 15), scale, even)
                odd = dl.fma(dl.float32(values >> 4), scale, odd)
            else:
                even = dl.fma(dl.float32(values), scale, even)
        return even + offset, odd + offset, bad

    @serial_kernel
    def pool_codes(
        item: Item, table: Memory, indices: Memory, offsets: Memory, factors: Memory,
        blocks: Memory, pooling: int, out: Memory, alarm: Memory,
    ) -> None:  # fmt: skip
        block, bag, member, first, end, target = find_bag(
            item, team, blocks, offsets, indices.size, pooling
        )
        if bag < 0:
            return
        rows, start, bad = dl.uint64(blocks[block, ROWS]), blocks[block, START], False
        for byte in range(member * lanes, codes, team * lanes):
            count = lanes if exact else codes - byte
            source = table, indices, factors, rows, start, byte, count
            even, odd, wrong = add_rows(source, first, min(first + PIECE, end))
            even_lost = odd_lost = dl.full(lanes, 0.0)
            for at in range(first + PIECE, end, PIECE):
                more_even, more_odd, worse = add_rows(source, at, min(at + PIECE, end))
                even, even_lost = carefully_added(even, even_lost, more_even)
                odd, odd_lost = carefully_added(odd, odd_lost, more_odd)
                wrong |= worse
            bad |= wrong
            length = max(end - first, 1) if pooling == MEAN else 1
            if nibbles:
                dl.store(out, target + 2 * byte, even / length, 2, count)
                dl.store(out, target + 2 * byte + 1, odd / length, 2, width // 2 - byte)
            else:
                dl.store(out, target + byte, even / length, 1, count)
        if bad:
            alarm[0] = 1

    return pool_codes


@custom_op("dk::_pool_quantized", prepared=True)
def pool(rows: Array, bits: int, factors: Array | None, bags: Bags) -> Array:
    lookup, device = bags.lookup, arrays.device_of(rows)
    needed = max([0, *(t.start + t.rows * row_bytes(t.width, bits) for *_, t in lookup.blocks)])
    if rows.size < needed or (factors is not None and factors.shape != bags.indices.shape):
        raise ValueError(f"{lookup.caller}: the rows or the sample weights do not fit the batch")
    out, alarm = arrays.empty(lookup.shape, np.float32, device), Alarm(device)
    inputs = (
        flat(rows),
        bags.indices,
        bags.offsets,
        None if factors is None else contiguous(factors),
    )
    for plan in layout.plans(lookup, device):
        kernel = _pool_kernel(plan.width, bits, factors is not None, device.tuning)
        extent = plan.range(_tiling(plan.width, bits, device.tuning).team)
        launch(kernel, extent, *inputs, plan.blocks, lookup.pooling, flat(out), alarm.flag)
    conclude(bags, alarm)
    return out


@pool.register_batch
def _pool_batch(
    size: int, batched: tuple, rows: Array, bits: int, factors: Array | None, bags: Bags
) -> Array:
    whole = Joined.of(size, batched[3], bags, own_elements(batched[0], rows))
    return whole.output(pool(rows, bits, whole.positions(batched[2], factors), whole.bags))


@pool.register_reference
def _pool_reference(
    rows: np.ndarray, bits: int, factors: np.ndarray | None, bags: Bags
) -> np.ndarray:
    weights = np.zeros(bags.lookup.elements * 2)
    blocks = []
    for block in bags.lookup.blocks:
        start, count, width, _ = block.table
        stored = rows.ravel()[start : start + count * row_bytes(width, bits)].reshape(count, -1)
        codes, (scale, bias) = stored[:, :-bits], stored[:, -bits:].copy().view(f"f{bits // 2}").T
        codes = codes if bits == 8 else np.dstack([codes & 15, codes >> 4]).reshape(count, -1)
        values = codes[:, :width] * scale[:, None].astype(float) + bias[:, None]
        weights[2 * start : 2 * start + values.size] = values.ravel()
        blocks.append(block._replace(table=block.table._replace(start=2 * start)))
    lookup = dataclasses.replace(bags.lookup, blocks=tuple(blocks))
    return pooled_reference(weights, factors, bags._replace(lookup=lookup))


@pool.register_samples
def _pool_samples(rng: np.random.Generator) -> list[tuple]:
    lookup = layout.fixed_batch("sample", (Table(0, 5, 8, 0),), 3, layout.SUM)
    batch = map(arrays.asarray, (rng.integers(0, 5, 9), np.array([0, 3, 3, 9])))
    return [(quantize_rows(rng.standard_normal((5, 8), np.float32)), 8, None, Bags(lookup, *batch))]


def quantize_rows(x: Array, bits: int = 8) -> Array:
    """A (rows, width) float array as (rows, bytes) uint8, byte for byte as FBGEMM gives it."""
    call = Placement("quantize_rows", x=x)
    (x,) = call.arrays
    if x.dtype.kind != "f":
        raise TypeError(f"quantize_rows: x must hold floats, got {x.dtype}")
    if x.ndim != 2 or not x.shape[1]:
        raise ValueError(
            f"quantize_rows: x must be (rows, width) with a width above 0, got {x.shape}"
        )
    if is_differentiated(x):
        raise TypeError("quantize_rows cannot be differentiated; pass dk.stop_gradient(x)")
    return call.result(_quantized(astype(x, np.float32), bits))


def dequantize_rows(rows: Array, bits: int = 8, width: int | None = None) -> Array:
    """The float32 values of quantised rows. 4-bit rows of odd width need `width`."""
    call = Placement("dequantize_rows", rows=rows)
    (rows,) = call.arrays
    if rows.dtype != np.uint8:
        raise TypeError(f"dequantize_rows: rows must be uint8, got {rows.dtype}")
    if width is None and rows.ndim == 2:
        width = (rows.shape[1] - row_bytes(0, bits)) * 8 // bits
    if width is None or width < 1 or rows.shape[1:] != (row_bytes(width, bits),):
        raise ValueError(
            f"dequantize_rows: shape {rows.shape} is not that of {bits}-bit rows of width {width}"
        )
    count = rows.shape[0]
    lookup = layout.fixed_batch("dequantize_rows", (Table(0, count, width, 0),), count, layout.SUM)
    offsets = even_offsets(count, 1, call.device)
    return call.result(
        pool(rows, bits, None, Bags(lookup, arrays.view(offsets, (count,)), offsets))
    )
