"""Many strided matrix products in one launch: each block of c is a sum of scale * a @ b.

The blocks are a table on the device, so one kernel serves every layer.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dpkernels import language as dl
from dpkernels.kernels.arguments import Integers
from dpkernels.kernels.kernel import Kernel, serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.kernels.ranges import Tiles
from dpkernels.language.types import Item, Lanes, Memory
from dpkernels.runtime import arrays, modes
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.strided import Strided


class Matrix(NamedTuple):
    """Element (i, j) lies at `start + i * row + j * column`."""

    start: int
    row: int
    column: int

    def moved(self, offset: int) -> "Matrix":
        return self._replace(start=self.start + offset)

    @property
    def transposed(self) -> "Matrix":
        return Matrix(self.start, self.column, self.row)


class Term(NamedTuple):
    a: Matrix
    b: Matrix
    depth: int
    scale: float
    layer: int = 0  # from one layer of a to the next


class Block(NamedTuple):
    """Without terms, it is filled with zeros. Its layers have their own a and c, and share b."""

    c: Matrix
    height: int
    width: int
    terms: tuple[Term, ...]
    layers: int = 1
    layer: int = 0

    def flattened(self) -> Iterator["Block"]:
        for n in range(self.layers):
            terms = tuple(t._replace(a=t.a.moved(n * t.layer)) for t in self.terms)
            yield Block(self.c.moved(n * self.layer), self.height, self.width, terms)


# The columns of the two tables.
_C, _C_ROW, _C_COLUMN, _HEIGHT, _WIDTH, _FIRST_TERM, _END_TERM, _FIRST_TILE = range(8)
_LAYERS, _C_LAYER = 8, 9
_A, _A_ROW, _A_COLUMN, _B, _B_ROW, _B_COLUMN, _DEPTH, _A_LAYER = range(8)
_CPU_ROWS, _CPU_DEPTH, _CPU_BYTES = 144, 256, 64
_GPU_ROWS, _GPU_COLUMNS, _GPU_DEPTH, _GPU_GROUP = 64, 32, 32, 128
_A_LINE, _B_LINE = _GPU_ROWS + 4, _GPU_COLUMNS + 4  # in local memory, padded across its banks


def _find_tile(blocks: Memory, tile: int, rows: int, columns: int) -> tuple[int, int, int]:
    """The block that holds a tile, and the tile's first row and column in it."""
    block, high = 0, blocks.shape[0] - 1
    while block < high:
        middle = (block + high + 1) >> 1
        if blocks[middle, _FIRST_TILE] <= tile:
            block = middle
        else:
            high = middle - 1
    own, across = tile - blocks[block, _FIRST_TILE], (blocks[block, _WIDTH] - 1) // columns + 1
    return block, own // across * rows, own % across * columns


def _list_rows(places: Memory, top: int, rows: int, layers: int, down: int, layer: int) -> None:
    """Rows count through the layers first. The last one is repeated, up to a multiple of six."""
    row, level = top // layers, top % layers
    for n in range((rows + 5) // 6 * 6):
        dl.store(places, n, row * down + level * layer)
        if n < rows - 1:
            row, level = (row + 1, 0) if level == layers - 1 else (row, level + 1)


@functools.cache
def _cpu_kernel(lanes: int, name: str) -> Kernel:
    def add_row(sums: Memory, row: int, vector: Lanes) -> None:
        dl.store(sums, row * lanes, dl.load(sums, row * lanes, lanes) + vector)

    def multiply_blocks(
        item: Item, blocks: Memory, terms: Memory, scales: Memory, tiles: int, steps: tuple,
        deepest: int, a: Memory, b: Memory, c: Memory,
    ) -> None:  # fmt: skip
        """A work-item packs a panel of b, and passes six rows of a over it at a time."""
        batch = item.get_id(0) // tiles
        block, top, left = _find_tile(blocks, item.get_id(0) % tiles, _CPU_ROWS, lanes)
        rows, columns = min(blocks[block, _HEIGHT] - top, _CPU_ROWS), blocks[block, _WIDTH] - left
        panel = dl.private_array(_CPU_DEPTH * lanes, c.dtype)
        sums, zero = dl.private_array(_CPU_ROWS * lanes, c.dtype), dl.full(lanes, 0, c.dtype)
        places, layers = dl.private_array(_CPU_ROWS, dl.int64), blocks[block, _LAYERS]
        for row in range((rows + 5) // 6 * 6):
            dl.store(sums, row * lanes, zero)
        for term in range(blocks[block, _FIRST_TERM], blocks[block, _END_TERM]):
            along, across = terms[term, _A_COLUMN], terms[term, _B_COLUMN]
            _list_rows(places, top, rows, layers, terms[term, _A_ROW], terms[term, _A_LAYER])
            whole = min(terms[term, _DEPTH], deepest - batch * terms[term, _DEPTH])
            for first in range(0, whole, _CPU_DEPTH):
                depth, next_row = min(whole - first, _CPU_DEPTH), terms[term, _B_ROW]
                start = terms[term, _B] + batch * steps[1] + first * next_row + left * across
                for k in range(depth):
                    values = dl.load(b, start + k * next_row, lanes, across, columns)
                    dl.store(panel, k * lanes, values * scales[term])
                for row in range(0, rows, 6):
                    at = terms[term, _A] + batch * steps[0] + first * along
                    a0, a1, a2 = places[row], places[row + 1], places[row + 2]
                    a3, a4, a5 = places[row + 3], places[row + 4], places[row + 5]
                    s0 = s1 = s2 = s3 = s4 = s5 = zero
                    for k in range(depth):
                        line = dl.load(panel, k * lanes, lanes)
                        s0 = dl.fma(line, dl.load(a, at + a0, 1), s0)
                        s1 = dl.fma(line, dl.load(a, at + a1, 1), s1)
                        s2 = dl.fma(line, dl.load(a, at + a2, 1), s2)
                        s3 = dl.fma(line, dl.load(a, at + a3, 1), s3)
                        s4 = dl.fma(line, dl.load(a, at + a4, 1), s4)
                        s5 = dl.fma(line, dl.load(a, at + a5, 1), s5)
                        at += along
                    add_row(sums, row, s0)
                    add_row(sums, row + 1, s1)
                    add_row(sums, row + 2, s2)
                    add_row(sums, row + 3, s3)
                    add_row(sums, row + 4, s4)
                    add_row(sums, row + 5, s5)
        _list_rows(places, top, rows, layers, blocks[block, _C_ROW], blocks[block, _C_LAYER])
        across = blocks[block, _C_COLUMN]
        start = blocks[block, _C] + batch * steps[2] + left * across
        for row in range(rows):
            dl.store(c, start + places[row], dl.load(sums, row * lanes, lanes), across, columns)

    return serial_kernel(multiply_blocks, name)


def _share(side: int, member: int, start: int, strides: tuple, sizes: tuple) -> tuple:
    """A member's elements of a tile of `side` by _GPU_DEPTH, neighbours along the finer axis: their
    start, step and count in the array, and their start and step in local memory."""
    if strides[1] <= strides[0]:
        i, k, skip = member // _GPU_DEPTH, member % _GPU_DEPTH, _GPU_GROUP // _GPU_DEPTH
        count = (sizes[0] - i + skip - 1) // skip * (k < sizes[1])
        step, apart = skip * strides[0], skip
    else:
        i, k, skip = member % side, member // side, _GPU_GROUP // side
        count = (sizes[1] - k + skip - 1) // skip * (i < sizes[0])
        step, apart = skip * strides[1], skip * (side + 4)
    return start + i * strides[0] + k * strides[1], step, count, k * (side + 4) + i, apart


def _fetch(x: Memory, share: tuple, n: int) -> Lanes:
    return dl.load(x, share[0] + 4 * n * share[1], 4, share[1], share[2] - 4 * n)


def _stage(tile: Memory, share: tuple, n: int, values: Lanes) -> None:
    dl.store(tile, share[3] + 4 * n * share[4], values, share[4])


@functools.cache
def _gpu_kernel(name: str) -> Kernel:
    def multiply_blocks(
        item: Item, blocks: Memory, terms: Memory, scales: Memory, tiles: int, steps: tuple,
        deepest: int, a: Memory, b: Memory, c: Memory,
    ) -> None:  # fmt: skip
        """A work-group takes a tile of c, and each member four by four of its elements."""
        group, member = item.get_id(0) // _GPU_GROUP, item.get_local_id(0)
        batch, row, column = group // tiles, member // 8 * 4, member % 8 * 4
        block, top, left = _find_tile(blocks, group % tiles, _GPU_ROWS, _GPU_COLUMNS)
        rows, columns = blocks[block, _HEIGHT] - top, blocks[block, _WIDTH] - left
        of_a = dl.local_array(_GPU_DEPTH * _A_LINE, c.dtype)
        of_b = dl.local_array(_GPU_DEPTH * _B_LINE, c.dtype)
        s0 = s1 = s2 = s3 = dl.full(4, 0, c.dtype)
        for term in range(blocks[block, _FIRST_TERM], blocks[block, _END_TERM]):
            in_a = terms[term, _A_ROW], terms[term, _A_COLUMN]
            in_b = terms[term, _B_COLUMN], terms[term, _B_ROW]
            whole = min(terms[term, _DEPTH], deepest - batch * terms[term, _DEPTH])
            for first in range(0, whole, _GPU_DEPTH):
                start = terms[term, _A] + batch * steps[0] + top * in_a[0] + first * in_a[1]
                mine = _share(_GPU_ROWS, member, start, in_a, (rows, whole - first))
                start = terms[term, _B] + batch * steps[1] + left * in_b[0] + first * in_b[1]
                other = _share(_GPU_COLUMNS, member, start, in_b, (columns, whole - first))
                # All loads are under way before the first is waited for.
                from_a = (
                    _fetch(a, mine, 0),
                    _fetch(a, mine, 1),
                    _fetch(a, mine, 2),
                    _fetch(a, mine, 3),
                )
                from_b = _fetch(b, other, 0), _fetch(b, other, 1)
                for n in range(4):
                    _stage(of_a, mine, n, from_a[n])
                for n in range(2):
                    _stage(of_b, other, n, from_b[n] * scales[term])
                dl.barrier(item)
                for k in range(_GPU_DEPTH):
                    x, line = (
                        dl.load(of_a, k * _A_LINE + row, 4),
                        dl.load(of_b, k * _B_LINE + column, 4),
                    )
                    s0, s1 = dl.fma(line, x[0], s0), dl.fma(line, x[1], s1)
                    s2, s3 = dl.fma(line, x[2], s2), dl.fma(line, x[3], s3)
                dl.barrier(item)
        down, across = blocks[block, _C_ROW], blocks[block, _C_COLUMN]
        start = blocks[block, _C] + batch * steps[2] + (top + row) * down + (left + column) * across
        sums = (s0, s1, s2, s3)
        for n in range(4):
            dl.store(
                c, start + n * down, sums[n], across, columns - column if row + n < rows else 0
            )

    return serial_kernel(multiply_blocks, name, sums=16 + 24 + 16)  # c, a and b, and their places


@functools.cache
def _tf32_kernel(name: str) -> Kernel:
    def multiply_blocks(
        item: Item, blocks: Memory, terms: Memory, scales: Memory, tiles: int, steps: tuple,
        deepest: int, a: Memory, b: Memory, c: Memory,
    ) -> None:  # fmt: skip
        batch, tile = divmod(item.get_group_id(0), tiles)
        block, top, left = _find_tile(blocks, tile, _GPU_ROWS, _GPU_COLUMNS)
        height, width = blocks[block, _HEIGHT], blocks[block, _WIDTH]
        staged = dl.local_tile((_GPU_ROWS, _GPU_COLUMNS), c.dtype)
        total = dl.full_tile((_GPU_ROWS, _GPU_COLUMNS), 0, c.dtype)
        for term in range(blocks[block, _FIRST_TERM], blocks[block, _END_TERM]):
            whole = min(terms[term, _DEPTH], deepest - batch * terms[term, _DEPTH])
            in_a = terms[term, _A_ROW], terms[term, _A_COLUMN]
            in_b = terms[term, _B_ROW], terms[term, _B_COLUMN]
            of_a = dl.matrix_at(a, terms[term, _A] + batch * steps[0], (height, whole), in_a)
            of_b = dl.matrix_at(b, terms[term, _B] + batch * steps[1], (whole, width), in_b)
            for first in range(0, whole, _GPU_ROWS):
                factor = dl.load_tile(of_a, (top, first), (_GPU_ROWS, _GPU_ROWS))
                weights = dl.load_tile(of_b, (first, left), (_GPU_ROWS, _GPU_COLUMNS))
                dl.barrier(item)
                dl.store_tile(staged, (0, 0), weights * scales[term])
                dl.barrier(item)
                total = dl.dot(factor, staged, total, tf32=True)
        in_c = blocks[block, _C_ROW], blocks[block, _C_COLUMN]
        of_c = dl.matrix_at(c, blocks[block, _C] + batch * steps[2], (height, width), in_c)
        dl.store_tile(of_c, (top, left), total)

    return serial_kernel(multiply_blocks, name, sums=16 + 32 + 16)


@functools.lru_cache(maxsize=1024)
def _tables(
    blocks: tuple[Block, ...],
    rows: int,
    columns: int,
    dtype: np.dtype,
    device: Device,
    context: object,
) -> tuple[Array, Array, Array, int]:
    listed, tiles = [], 0
    terms: list[Term] = []
    for c, height, width, own, layers, layer in blocks:
        span = (len(terms), len(terms) + len(own))
        listed.append((*c, height * layers, width, *span, tiles, layers, layer))
        terms += own
        tiles += -(-height * layers // rows) * -(-width // columns)
    hosts = (
        np.array(listed, np.int64).reshape(-1, 10),
        np.array([(*t.a, *t.b, t.depth, t.layer) for t in terms], np.int64).reshape(-1, 8),
        np.array([term.scale for term in terms], dtype),
    )
    first, second, third = (arrays.constant(host, device) for host in hosts)
    return first, second, third, tiles


def multiply_blocks(
    name: str,
    blocks: Sequence[Block],
    operands: tuple[Strided, Strided, Strided],
    batches: int = 1,
    steps: tuple[int, int, int] = (0, 0, 0),
    deepest: int = 2**62,
) -> None:
    """For flat a, b and c, and again for each batch, `steps` further on in them.

    Batches may be the pieces of one long sum, whose depths then add up to `deepest`.
    """
    device, dtype = operands[2].device, operands[2].dtype
    on_cpu, lanes = device.tuning == "cpu", _CPU_BYTES // dtype.itemsize
    tile = (_CPU_ROWS, lanes) if on_cpu else (_GPU_ROWS, _GPU_COLUMNS)
    kept = tuple(block for block in blocks if block.height and block.width)
    kept = kept if on_cpu else tuple(each for block in kept for each in block.flattened())
    *tables, tiles = _tables(kept, *tile, dtype, device, device.context)
    given = *tables, tiles, Integers(steps), deepest, *operands
    if on_cpu:
        launch(_cpu_kernel(lanes, name), batches * tiles, *given)
    elif dtype == np.float32 and modes.precision_now() != "float32":
        launch(_tf32_kernel(name), Tiles(batches * tiles, _GPU_ROWS), *given)
    else:
        launch(_gpu_kernel(name), batches * tiles * _GPU_GROUP, *given, local_size=_GPU_GROUP)
