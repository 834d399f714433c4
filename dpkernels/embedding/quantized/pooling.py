"""The pooled lookup in rows that are stored as bytes, in any mix of formats."""

import dataclasses
import functools
import itertools

import numpy as np
from numpy.typing import DTypeLike

from dpkernels import language as dl
from dpkernels.core.registry import custom_op
from dpkernels.embedding.lookup import layout
from dpkernels.embedding.lookup.bags import Bags, conclude, find_bag
from dpkernels.embedding.lookup.forward import PIECE, carefully_added, flat, rows_ahead
from dpkernels.embedding.lookup.joining import Joined, own_elements
from dpkernels.embedding.lookup.layout import (
    BAGS,
    FIRST_BAG,
    MEAN,
    NO_PADDING,
    NONE,
    ROWS,
    START,
    Block,
    Lookup,
    Table,
    Tiling,
)
from dpkernels.embedding.lookup.pooling import pooled_reference
from dpkernels.embedding.quantized.formats import RowFormat
from dpkernels.functions.elementwise.catalogue import contiguous
from dpkernels.functions.indexing.alarm import Alarm
from dpkernels.kernels.kernel import Kernel, serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Lanes, Memory
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.strided import Strided


def read_float(rows: Memory, at: int, size: dl.constexpr, lanes: dl.constexpr, count: int) -> Lanes:
    """float16 or float32 from bytes at any address."""
    bits = dl.int32(dl.load(rows, at, lanes, size, count))
    for byte in dl.static_range(1, size):
        bits = dl.int32(bits | dl.int32(dl.load(rows, at + byte, lanes, size, count)) << 8 * byte)
    return dl.from_half_bits(bits) if size == 2 else dl.bitcast(bits, dl.float32)


def _units(width: int, form: RowFormat) -> int:
    """A unit is a byte of codes, or a float."""
    return min(form.code_bytes(width), width)


@functools.cache
def _pool_kernel(
    width: int, form: RowFormat, weighted: bool, prunes: bool, as_floats: bool, tuning: str
) -> Kernel:
    """With `as_floats`, plain rows come as an array of their type, and otherwise as bytes."""
    bits, units, stride = form.bits, _units(width, form), form.row_bytes(width)
    (lanes, team, exact), (codes, scales) = Tiling.of(units, tuning), form.places(width)
    size, per_byte, mask = max(bits // 8, 1), max(8 // bits, 1), 2**bits - 1
    element, scale_size = size if as_floats else 1, form.scale_type.itemsize
    ahead, prefetches = rows_ahead(stride), tuning == "cpu"
    reach = min(stride, lanes * size + form.header) // element

    def add_rows(source: tuple, first: int, end: int) -> tuple:
        """The sums of one column of each unit, those of the next, and whether an index is bad."""
        table, indices, factors, rows, start, unit, shift, count, padding = source
        even = odd = dl.full(lanes, 0.0)
        offset, bad = 0.0, False
        for at in range(first, end):
            if prefetches:
                coming = start + dl.load(indices, min(at + ahead, indices.size - 1), 1) * stride
                dl.prefetch(table, (coming + unit * size) // element, reach)
                dl.prefetch(table, (coming + unit * size) // element + reach - 1)
            index = dl.load(indices, at, 1)
            if dl.uint64(dl.int64(index)) >= rows:
                bad |= not (prunes and index == padding)
                continue
            row = start + index * stride
            if bits > 8:
                if as_floats:
                    floats = dl.load(table, row // size + unit, lanes, 1, count)
                else:
                    floats = read_float(table, row + unit * size, size, lanes, count)
                even = dl.fma(floats, dl.load(factors, at, 1), even) if weighted else even + floats
            else:
                values = dl.int32(dl.load(table, row + codes + unit, lanes, 1, count))
                scale = read_float(table, row + scales, scale_size, 1, 1)
                bias = read_float(table, row + scales + scale_size, scale_size, 1, 1)
                if weighted:
                    scale, bias = scale * factors[at], bias * factors[at]
                offset += bias
                if bits == 8:
                    even = dl.fma(dl.float32(values), scale, even)
                elif bits == 4:
                    even = dl.fma(dl.float32(values & mask), scale, even)
                    odd = dl.fma(dl.float32(values >> bits), scale, odd)
                else:
                    even = dl.fma(dl.float32(values >> dl.int32(shift) & mask), scale, even)
                    odd = dl.fma(dl.float32(values >> dl.int32(shift + bits) & mask), scale, odd)
        return even + offset, odd + offset, bad

    @serial_kernel
    def pool_codes(
        item: Item, table: Memory, indices: Memory, offsets: Memory, factors: Memory,
        blocks: Memory, pooling: int, padding: int, out: Memory, alarm: Memory,
    ) -> None:  # fmt: skip
        block, bag, member, first, end, target = find_bag(
            item, team, blocks, offsets, indices.size, pooling
        )
        if bag < 0:
            return
        if pooling == NONE and first < end:
            own = blocks[block, FIRST_BAG]
            if not offsets[own] <= first < offsets[own + blocks[block, BAGS]]:
                return  # it reads a table of another format
        rows, start, bad = dl.uint64(blocks[block, ROWS]), blocks[block, START], False
        length = max(end - first, 1) if pooling == MEAN else 1
        for unit in range(member * lanes, units, team * lanes):
            count = lanes if exact else units - unit
            for column in range(0, per_byte, 2):
                source = table, indices, factors, rows, start, unit, column * bits, count, padding
                even, odd, wrong = add_rows(source, first, min(first + PIECE, end))
                even_lost = odd_lost = dl.full(lanes, 0.0)
                for at in range(first + PIECE, end, PIECE):
                    more_even, more_odd, worse = add_rows(source, at, min(at + PIECE, end))
                    even, even_lost = carefully_added(even, even_lost, more_even)
                    odd, odd_lost = carefully_added(odd, odd_lost, more_odd)
                    wrong |= worse
                bad |= wrong
                if pooling == MEAN:
                    even, odd = even / length, odd / length
                at, left = unit * per_byte + column, width - unit * per_byte - column + per_byte - 1
                whole = exact and width % per_byte == 0
                dl.store(out, target + at, even, per_byte, lanes if whole else left // per_byte)
                if per_byte > 1:
                    count_odd = lanes if whole else (left - 1) // per_byte
                    dl.store(out, target + at + 1, odd, per_byte, count_odd)
        if bad:
            alarm[0] = 1

    return pool_codes


@functools.lru_cache(maxsize=256)
def _by_format(lookup: Lookup, formats: tuple[RowFormat, ...]) -> dict[tuple, Lookup]:
    """The blocks that share a format, and the byte within a float at which their tables start."""
    found: dict[tuple, list[Block]] = {}
    for block, form in zip(lookup.blocks, itertools.cycle(formats)):
        found.setdefault((form, block.table.start % max(form.bits // 8, 1)), []).append(block)
    return {key: dataclasses.replace(lookup, blocks=tuple(own)) for key, own in found.items()}


def _floats_in(source: Strided, first: int, bits: int) -> Strided:
    dtype = np.dtype(f"f{bits // 8}")
    shape = (max(source.nbytes - first, 0) // dtype.itemsize,)
    return dataclasses.replace(source, pointer=source.pointer + first, shape=shape, dtype=dtype)


@custom_op("dk::_pool_quantized", prepared=True)
def pool(
    rows: Array, formats: tuple[RowFormat, ...], factors: Array | None, bags: Bags, dtype: DTypeLike
) -> Array:
    """The blocks take the formats in turn. Padding adds nothing, but counts in a mean."""
    lookup, device, source = bags.lookup, arrays.device_of(rows), flat(rows)
    tables = zip((block.table for block in lookup.blocks), itertools.cycle(formats))
    needed = max([0, *(t.start + t.rows * form.row_bytes(t.width) for t, form in tables)])
    if rows.size < needed or (factors is not None and factors.shape != bags.indices.shape):
        raise ValueError(f"{lookup.caller}: the rows or the sample weights do not fit the batch")
    out, alarm = arrays.empty(lookup.shape, dtype, device), Alarm(device)
    batch = (bags.indices, bags.offsets, None if factors is None else contiguous(factors))
    for (form, first), part in _by_format(lookup, formats).items():
        as_floats = form.bits > 8 and device.kind == device.tuning == "cpu"  # at any alignment
        table = _floats_in(source, first, form.bits) if as_floats else source
        options = (factors is not None, lookup.padding != NO_PADDING, as_floats, device.tuning)
        for plan in layout.plans(part, device):
            extent = plan.range(Tiling.of(_units(plan.width, form), device.tuning).team)
            given = (table, *batch, plan.blocks, lookup.pooling, lookup.padding)
            launch(_pool_kernel(plan.width, form, *options), extent, *given, flat(out), alarm.flag)
    conclude(bags, alarm)
    return out


pool.rules.returns_bfloat16 = True


@pool.register_batch
def _pool_batch(
    size: int, batched: tuple, rows: Array, formats: tuple, factors: Array | None, bags: Bags,
    dtype: DTypeLike,
) -> Array:  # fmt: skip
    whole = Joined.of(size, batched[3], bags, own_elements(batched[0], rows))
    return whole.output(
        pool(rows, formats, whole.positions(batched[2], factors), whole.bags, dtype)
    )


@pool.register_reference
def _pool_reference(
    rows: np.ndarray, formats: tuple, factors: np.ndarray | None, bags: Bags, dtype: DTypeLike
) -> np.ndarray:
    weights, blocks = [np.zeros(0)], []
    for block, form in zip(bags.lookup.blocks, itertools.cycle(formats)):
        start, count, width, _ = block.table
        stored = rows.ravel()[start : start + count * form.row_bytes(width)].reshape(count, -1)
        blocks.append(block._replace(table=block.table._replace(start=sum(map(len, weights)))))
        weights.append(form.decoded(stored, width).ravel())
    lookup = dataclasses.replace(bags.lookup, blocks=tuple(blocks))
    return pooled_reference(np.concatenate(weights), factors, bags._replace(lookup=lookup))


@pool.register_samples
def _pool_samples(rng: np.random.Generator) -> list[tuple]:
    lookup = layout.fixed_batch("sample", (Table(0, 5, 8, 0),), 3, layout.SUM)
    batch = map(arrays.asarray, (rng.integers(0, 5, 9), np.array([0, 3, 3, 9])))
    rows = np.hstack([rng.integers(0, 256, (5, 8), np.uint8), rng.random((5, 2), "f4").view("u1")])
    return [(rows, (RowFormat(8),), None, Bags(lookup, *batch), np.float32)]
