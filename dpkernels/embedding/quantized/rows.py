"""Making quantised rows, reading them, and taking them from one layout to another."""

from __future__ import annotations

import functools
import math

import numpy as np

from dpkernels import language as dl
from dpkernels.core.placement import Placement
from dpkernels.core.registry import custom_op
from dpkernels.core.tracer import is_differentiated
from dpkernels.embedding.lookup.bags import Bags, even_offsets
from dpkernels.embedding.lookup.layout import SUM, Table, fixed_batch
from dpkernels.embedding.quantized.formats import RowFormat
from dpkernels.embedding.quantized.pooling import pool, read_float
from dpkernels.functions.elementwise.catalogue import astype, contiguous
from dpkernels.functions.indexing.alarm import Alarm
from dpkernels.functions.views import folded, unfolded
from dpkernels.kernels.kernel import serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Lanes, Memory
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array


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
def quantize_to_bits(item: Item, x: Memory, out: Memory, alarm: Memory, bits: dl.constexpr) -> None:
    row, width, codes = item.get_id(0), x.shape[1], out.shape[1] - 4
    (low, high), most, per_byte = _range_of(x, row), 2**bits - 1, 8 // bits
    bias = dl.from_half_bits(dl.to_half_bits(low))
    scale = dl.from_half_bits(dl.to_half_bits((high - bias) / most))
    if not math.isfinite(scale + bias):
        alarm[0] = 1
    scale = 1.0 if scale == 0 else scale
    for byte in range(codes):
        packed = 0
        for column in range(per_byte * byte, min(per_byte * (byte + 1), width)):
            code = min(max(round((x[row, column] - bias) * (1 / scale)), 0), most)
            packed |= code << column % per_byte * bits
        out[row, byte] = packed
    _write_bytes(out, row, codes, dl.int32(dl.to_half_bits(scale)), 2)
    _write_bytes(out, row, codes + 2, dl.int32(dl.to_half_bits(bias)), 2)


def _refuse_range(bits: int) -> None:
    limit = "finite" if bits == 8 else "finite, and within float16's range"
    raise ValueError(f"cannot quantise to {bits} bits: every row's values must be {limit}")


@custom_op("dk::_quantize_rows", mutates=("out",), prepared=True)
def quantize_into(out: Array, x: Array, bits: int) -> None:
    if out.shape != (len(x), RowFormat(bits).row_bytes(x.shape[1])):
        raise ValueError(f"quantize_rows: rows of shape {out.shape} cannot hold {x.shape}")
    alarm = Alarm(arrays.device_of(x))
    if bits == 8:
        launch(quantize_to_bytes, len(x), contiguous(x), out, alarm.flag)
    else:
        launch(quantize_to_bits, len(x), contiguous(x), out, alarm.flag, bits)
    alarm.check(functools.partial(_refuse_range, bits), relied_on=True)


quantize_into.register_samples(
    lambda rng: [(np.zeros((3, 16), np.uint8), rng.standard_normal((3, 8), np.float32), 8)]
)


@custom_op("dk::_quantized_rows", prepared=True)
def _quantized(x: Array, bits: int) -> Array:
    shape = (len(x), RowFormat(bits).row_bytes(x.shape[1]))
    out = arrays.empty(shape, np.uint8, arrays.device_of(x))
    quantize_into(out, x, bits)
    return out


_quantized.register_batch(
    lambda size, _, x, bits: unfolded(size, x.shape[1], _quantized(folded(size, True, x), bits))
)
_quantized.register_samples(lambda rng: [(rng.standard_normal((3, 8), np.float32), 8)])


def _write_float(out: Memory, row: int, at: int, value: Lanes, size: dl.constexpr) -> None:
    bits = dl.int32(dl.to_half_bits(value)) if size == 2 else dl.bitcast(value, dl.int32)
    _write_bytes(out, row, at, bits, size)


def _least_scale(bias: Lanes) -> Lanes:
    """A bias that was rounded up past a row's largest value makes its scale just negative."""
    return -(abs(bias) * 2.0**-10 + 2.0**-24)


@serial_kernel
def move_rows(
    item: Item, rows: Memory, places: tuple, count: int, out: Memory, alarm: Memory,
    sizes: dl.constexpr,
) -> None:  # fmt: skip
    """`places` has the codes' and the scale's of both formats, and `sizes` their scales'."""
    row, (codes, scales, new_codes, new_scales) = item.get_id(0), places
    for byte in range(out.shape[1]):
        out[row, byte] = rows[row, codes + byte - new_codes] if 0 <= byte - new_codes < count else 0
    at = row * rows.shape[1] + scales
    scale, bias = (
        read_float(rows, at, sizes[0], 1, 1),
        read_float(rows, at + sizes[0], sizes[0], 1, 1),
    )
    largest = max(abs(scale), abs(bias))
    kept = dl.from_half_bits(dl.to_half_bits(largest)) if sizes[1] == 2 else largest
    if not math.isfinite(kept) or scale < _least_scale(bias):
        alarm[0] = 1
    _write_float(out, row, new_scales, scale, sizes[1])
    _write_float(out, row, new_scales + sizes[1], bias, sizes[1])


def _refuse_scales(caller: str, form: RowFormat, width: int, rows: Array) -> None:
    at = form.places(width)[1]
    found = arrays.asnumpy(rows)[:, at : at + form.header].copy().view(form.scale_type)
    with np.errstate(all="ignore"):
        wrong = ~np.isfinite(found).all(1) | (found[:, 0] < _least_scale(found[:, 1].astype(float)))
    for row in np.flatnonzero(wrong)[:1]:
        other = "serving" if form.layout == "fused" else "fused"
        raise ValueError(
            f"{caller}: read in the {form.layout} layout, row {row} has the scale {found[row, 0]} "
            f"and the bias {found[row, 1]}, which no quantising gives; is it layout={other!r}?"
        )
    raise ValueError(
        f"{caller}: a scale or bias of {np.abs(found).max()} overflows the serving layout's float16"
    )


@custom_op("dk::_rows_in_format", prepared=True)
def in_format(rows: Array, width: int, form: RowFormat, wanted: RowFormat, caller: str) -> Array:
    """A copy of rows, which are checked. Only an 8-bit row's scale and bias can get rounded."""
    device = arrays.device_of(rows)
    out, alarm = arrays.empty((len(rows), wanted.row_bytes(width)), np.uint8, device), Alarm(device)
    places = (*form.places(width), *wanted.places(width))
    sizes = (form.scale_type.itemsize, wanted.scale_type.itemsize)
    given = (contiguous(rows), places, form.code_bytes(width))
    launch(move_rows, len(rows), *given, out, alarm.flag, sizes)
    alarm.check(functools.partial(_refuse_scales, caller, form, width), rows)
    return out


in_format.register_batch(
    lambda size, _, rows, *rest: unfolded(
        size, rows.shape[1], in_format(folded(size, True, rows), *rest)
    )
)
in_format.register_samples(
    lambda: [
        (np.full((3, 16), 60, np.uint8), 8, RowFormat(8), RowFormat(8, "serving", 16), "sample")
    ]
)


def quantize_rows(
    x: Array, bits: int = 8, *, layout: str = "fused", row_alignment: int = 1
) -> Array:
    """A (rows, width) float array as (rows, bytes) uint8, byte for byte as FBGEMM gives it.

    `layout` is "fused", or "serving" for the rows of FBGEMM's inference tables.
    """
    form = RowFormat.checked("quantize_rows", bits, layout, row_alignment)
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
    rows, fused = _quantized(astype(x, np.float32), form.bits), RowFormat(form.bits)
    return call.result(
        rows if form == fused else in_format(rows, x.shape[1], fused, form, "quantize_rows")
    )


def as_fused(caller: str, rows: Array, form: RowFormat, width: int | None) -> tuple[Array, int]:
    """A checked copy of a user's rows in the fused layout, and their width."""
    if rows.dtype != np.uint8:
        raise TypeError(f"{caller}: rows must be uint8, got {rows.dtype}")
    width = form.width_of(caller, rows.shape, width)
    return in_format(rows, width, form, RowFormat(form.bits), caller), width


def values_of(rows: Array, bits: int, width: int) -> Array:
    """Of rows in the fused layout."""
    lookup = fixed_batch("dequantize_rows", (Table(0, len(rows), width, 0),), len(rows), SUM)
    offsets = even_offsets(len(rows), 1, arrays.device_of(rows))
    bags = Bags(lookup, arrays.view(offsets, (len(rows),)), offsets)
    return pool(rows, (RowFormat(bits),), None, bags, np.float32)


def dequantize_rows(
    rows: Array,
    bits: int = 8,
    width: int | None = None,
    *,
    layout: str = "fused",
    row_alignment: int = 1,
) -> Array:
    """The float32 values of quantised rows. Rows that end in padding need their `width`."""
    form = RowFormat.checked("dequantize_rows", bits, layout, row_alignment)
    call = Placement("dequantize_rows", rows=rows)
    fused, width = as_fused("dequantize_rows", call.arrays[0], form, width)
    return call.result(values_of(fused, form.bits, width))
