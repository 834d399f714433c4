"""Row-wise 8-bit and 4-bit tables, in FBGEMM's fused row formats. A code q means q * scale + bias.

An 8-bit row is its codes, a float32 scale and a float32 bias. A 4-bit row is its codes, the even
column in the low nibble, then a float16 scale and a float16 bias.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from dpkernels import language as dl
from dpkernels.core.placement import Placement
from dpkernels.embedding.lookup import layout
from dpkernels.embedding.lookup.bags import Bags, bag_span, conclude, even_offsets
from dpkernels.embedding.lookup.forward import flat, rows_ahead
from dpkernels.embedding.lookup.layout import BAGS, OUT_START, OUT_STEP, ROWS, START, Table, Tiling
from dpkernels.functions.elementwise.catalogue import astype, contiguous
from dpkernels.functions.indexing.alarm import Alarm
from dpkernels.kernels.kernel import Kernel, serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.runtime import arrays


def row_bytes(width: int, bits: int) -> int:
    if bits not in (8, 4):
        raise ValueError(f"rows are quantised to 8 or 4 bits, got bits={bits}")
    return width + 8 if bits == 8 else (width + 1) // 2 + 4


def _write_bytes(out: Any, row: int, at: int, bits: Any, count: int) -> None:
    for byte in range(count):
        out[row, at + byte] = bits >> 8 * byte & 255


def _range_of(x: Any, row: int) -> tuple[Any, Any]:
    low = high = dl.float32(x[row, 0])
    for column in range(1, x.shape[1]):
        low, high = min(low, x[row, column]), max(high, x[row, column])
    return low, high


@serial_kernel
def quantize_to_bytes(item: Any, x: Any, out: Any, alarm: Any) -> None:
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
def quantize_to_nibbles(item: Any, x: Any, out: Any, alarm: Any) -> None:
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


def quantize_into(out: Any, x: Any, bits: int) -> None:
    alarm = Alarm(arrays.device_of(x))
    launch(
        quantize_to_bytes if bits == 8 else quantize_to_nibbles,
        x.shape[0],
        contiguous(x),
        out,
        alarm.flag,
    )
    if alarm.rang():
        limit = "finite" if bits == 8 else "finite, and within float16's range"
        raise ValueError(f"cannot quantise to {bits} bits: every row's values must be {limit}")


def _read_short(rows: Any, at: int) -> Any:
    return dl.int32(dl.load(rows, at, 1)) | dl.int32(dl.load(rows, at + 1, 1)) << 8


def _read_float(rows: Any, at: int) -> float:
    return dl.bitcast(dl.int32(_read_short(rows, at) | _read_short(rows, at + 2) << 16), dl.float32)


def _tiling(width: int, bits: int, tuning: str) -> Tiling:
    return Tiling.of(width if bits == 8 else (width + 1) // 2, tuning)


@functools.cache
def _pool_kernel(width: int, bits: int, weighted: bool, tuning: str) -> Kernel:
    lanes, team, exact = _tiling(width, bits, tuning)
    stride, nibbles = row_bytes(width, bits), bits == 4
    codes, ahead, prefetches = stride - bits, rows_ahead(stride), tuning == "cpu"

    @serial_kernel
    def pool_codes(
        item: Any,
        table: Any,
        indices: Any,
        offsets: Any,
        factors: Any,
        blocks: Any,
        mean: bool,
        out: Any,
        alarm: Any,
    ) -> None:
        block, sample, member = item.get_id(0), item.get_id(1) // team, item.get_id(1) % team
        if sample >= blocks[block, BAGS]:
            return
        first, end = bag_span(blocks, block, sample, offsets, indices.size)
        rows, start, bad = dl.uint64(blocks[block, ROWS]), blocks[block, START], False
        target = blocks[block, OUT_START] + sample * blocks[block, OUT_STEP]
        for byte in range(member * lanes, codes, team * lanes):
            count = lanes if exact else codes - byte
            even = odd = dl.full(lanes, 0.0)
            offset = 0.0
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
                    scale, bias = (
                        _read_float(table, row + codes),
                        _read_float(table, row + codes + 4),
                    )
                if weighted:
                    scale, bias = scale * factors[at], bias * factors[at]
                offset += bias
                if nibbles:
                    even = dl.fma(dl.float32(values & 15), scale, even)
                    odd = dl.fma(dl.float32(values >> 4), scale, odd)
                else:
                    even = dl.fma(dl.float32(values), scale, even)
            length = max(end - first, 1) if mean else 1
            if nibbles:
                dl.store(out, target + 2 * byte, (even + offset) / length, 2, count)
                dl.store(out, target + 2 * byte + 1, (odd + offset) / length, 2, width // 2 - byte)
            else:
                dl.store(out, target + byte, (even + offset) / length, 1, count)
        if bad:
            alarm[0] = 1

    return pool_codes


def pool(rows: Any, bits: int, factors: Any, bags: Bags) -> Any:
    lookup, device = bags.lookup, arrays.device_of(rows)
    out, alarm = arrays.empty(lookup.shape, np.float32, device), Alarm(device)
    inputs = (
        flat(rows),
        bags.indices,
        bags.offsets,
        None if factors is None else contiguous(factors),
    )
    for width, (blocks, most) in lookup.by_width(device).items():
        kernel = _pool_kernel(width, bits, factors is not None, device.tuning)
        extent = (blocks.shape[0], most * _tiling(width, bits, device.tuning).team)
        launch(kernel, extent, *inputs, blocks, lookup.mean, flat(out), alarm.flag)
    conclude(bags, alarm)
    return out


def quantize_rows(x: Any, bits: int = 8) -> Any:
    """A (rows, width) float array as (rows, bytes) uint8, byte for byte as FBGEMM gives it."""
    call = Placement("quantize_rows", x=x)
    (x,) = call.arrays
    if x.dtype.kind != "f":
        raise TypeError(f"quantize_rows: x must hold floats, got {x.dtype}")
    if x.ndim != 2 or not x.shape[1]:
        raise ValueError(
            f"quantize_rows: x must be (rows, width) with a width above 0, got {x.shape}"
        )
    out = arrays.empty((x.shape[0], row_bytes(x.shape[1], bits)), np.uint8, call.device)
    quantize_into(out, astype(x, np.float32), bits)
    return call.result(out)


def dequantize_rows(rows: Any, bits: int = 8, width: int | None = None) -> Any:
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
    lookup = layout.unpooled("dequantize_rows", [Table(0, count, width, 0)], [0, count])
    offsets = even_offsets(rows, count, 1)
    return call.result(
        pool(rows, bits, None, Bags(lookup, arrays.view(offsets, (count,)), offsets))
    )
