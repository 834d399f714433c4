"""Making tiles, and moving them to and from memory. Nothing outside an array is touched."""

import functools
from collections.abc import Callable, Sequence

from llvmlite import ir
from numba import types

from dpkernels.compiler.lowering.emitter import Emitter, Value, constant_of, dtype_of
from dpkernels.compiler.lowering.kernel_types import I32, I64
from dpkernels.compiler.lowering.memory import choose
from dpkernels.compiler.lowering.tiles import layout
from dpkernels.compiler.lowering.tiles.layout import Place, Tile, moved, tile_rule
from dpkernels.compiler.lowering.tiles.matrices import Matrix, counted, place_of, spilled
from dpkernels.compiler.request import Tiling


@tile_rule
def full_tile(
    tiling: Tiling, e: Emitter, shape: Value, value: Value, dtype: Value | None = None
) -> Value:
    value = e.cast(value, e.strong(value).dtype if dtype is None else dtype_of(dtype))
    kind = layout.tile_type(value.dtype, layout.shape_of(shape), tiling)
    return layout.assembled(e, kind, e.split(value, kind.steps.lanes) * len(kind.grid))


def _numbers(e: Emitter, kind: Tile, axis: int) -> Value:
    lanes = range(kind.steps.lanes)
    first = e.splat(e.builder.trunc(layout.first_element(e, kind)[axis], I32), len(lanes))
    offsets = ([kind.offset(*at, lane)[axis] for lane in lanes] for at in kind.grid)
    return layout.assembled(e, kind, (e.builder.add(first, first.type(x)) for x in offsets))


@tile_rule
def row_numbers(tiling: Tiling, e: Emitter) -> Value:
    return _numbers(e, Tile(types.int32, (tiling.rows, 1), tiling), 0)


@tile_rule
def column_numbers(tiling: Tiling, e: Emitter, columns: Value) -> Value:
    shape = 1, constant_of(columns, "the number of columns")
    return _numbers(e, layout.tile_type(types.int32, shape, tiling), 1)


def _transposed(e: Emitter, vectors: Sequence[ir.Value]) -> Sequence[ir.Value]:
    """Of 16 x 16, by four perfect shuffles."""
    orders = [[half + n // 2 + 16 * (n % 2) for n in range(16)] for half in (0, 8)]
    for _ in range(4):
        vectors = [e.shuffle(*pair, x) for pair in zip(vectors, vectors[8:]) for x in orders]
    return vectors


def _each_element(
    matrix: Matrix, kind: Tile, first: Place, memory: ir.Value, move: Callable[..., object]
) -> None:
    """`move(in the matrix, in memory)` for those that the matrix holds, in a loop."""
    e, b = matrix.e, matrix.e.builder
    lanes, down, across, lane_down, lane_across = map(I64, kind.steps)
    elements = b.bitcast(memory, matrix.element.as_pointer())

    def step(n: ir.Value, _: object) -> tuple[()]:
        piece, lane = b.udiv(n, lanes), b.urem(n, lanes)
        row = b.add(b.mul(b.udiv(piece, I64(kind.chunks)), down), b.mul(lane, lane_down))
        column = b.add(b.mul(b.urem(piece, I64(kind.chunks)), across), b.mul(lane, lane_across))
        place = moved(
            e, first, [x if size > 1 else 0 for x, size in zip((row, column), kind.shape)]
        )
        with b.if_then(matrix.holds(place)):
            move(matrix.pointer(place), b.gep(elements, [n]))
        return ()

    counted(e, len(kind.grid) * kind.steps.lanes, (), step)


def _clamped(matrix: Matrix, kind: Tile, first: Place, fill: ir.Value) -> list[ir.Value]:
    """With no branch around a load, since a GPU would wait for each."""
    e, b = matrix.e, matrix.e.builder

    @functools.cache
    def index(axis: int, offset: int) -> tuple[ir.Value, ir.Value]:
        is_inside = matrix.has(axis, wanted := b.add(first[axis], I64(offset)))
        return b.select(is_inside, wanted, I64(0)), is_inside

    @functools.cache
    def element(offset: tuple[int, int]) -> ir.Value:
        place, inside = zip(*map(index, range(2), offset))
        return b.select(b.and_(*inside), b.load(matrix.pointer(place)), fill)

    lanes = range(kind.steps.lanes)
    return [layout.vector_of(e, [element(kind.offset(*at, n)) for n in lanes]) for at in kind.grid]


def _by_rows(matrix: Matrix, kind: Tile, first: Place, fills: ir.Value) -> list[ir.Value]:
    e, b = matrix.e, matrix.e.builder
    wanted = [b.add(first[0], I64(n)) for n in range(16)]
    rows = [(b.select(inside := matrix.has(0, row), row, I64(0)), inside) for row in wanted]
    found: list[ir.Value] = []
    for left in range(0, kind.shape[1], 16):
        column = b.add(first[1], I64(left))
        runs = (b.load(matrix.pointer((row, column), 16), align=matrix.itemsize) for row, _ in rows)
        found += _transposed(e, [b.select(x, run, fills) for (_, x), run in zip(rows, runs)])
    return found


def loaded(matrix: Matrix, kind: Tile, start: Place, fill: Value) -> Value:
    e, b, filler = matrix.e, matrix.e.builder, matrix.raw(fill)
    first = moved(e, start, layout.first_element(e, kind))
    fills = [e.splat(filler, kind.steps.lanes)] * len(kind.grid)

    def one_by_one() -> list[ir.Value]:
        memory = spilled(e, fills)
        _each_element(matrix, kind, first, memory, lambda there, here: b.store(b.load(there), here))
        return [b.load(b.gep(memory, [I64(n)])) for n in range(len(fills))]

    def by_rows() -> list[ir.Value]:
        tops = (moved(e, first, (16 * slot, 0)) for slot in range(kind.slots))
        return [piece for top in tops for piece in _by_rows(matrix, kind, top, fills[0])]

    if kind.tiling.in_warps or 1 in kind.shape:
        raws = choose(
            b, matrix.is_filled(), lambda: _clamped(matrix, kind, first, filler), fills.copy
        )
    else:
        fits = b.and_(matrix.has(1, first[1], kind.shape[1]), matrix.has_runs(first))
        fits = b.and_(fits, matrix.is_filled())
        raws = choose(b, fits, by_rows, one_by_one)
    return layout.assembled(e, kind, map(matrix.decode, raws))


@tile_rule
def load_tile(
    tiling: Tiling, e: Emitter, array: Value, start: Value, shape: Value, fill: Value | None = None
) -> Value:
    matrix = Matrix(e, array)
    kind = layout.tile_type(matrix.dtype, layout.shape_of(shape), tiling)
    return loaded(matrix, kind, place_of(e, start), fill or e.constant(0))


def _store_runs(matrix: Matrix, kind: Tile, first: Place, raws: list[ir.Value]) -> None:
    """Of columns that the matrix has."""
    e, b, lanes = matrix.e, matrix.e.builder, kind.steps.lanes
    runs = {kind.offset(*at, 0): raw for at, raw in zip(kind.grid, raws)}
    if not kind.tiling.in_warps:
        corners, runs = list(runs)[::16], {}
        for n, (top, left) in enumerate(corners):
            block = _transposed(e, raws[16 * n :][:16])
            runs.update({(top + row, left): run for row, run in enumerate(block)})
    alignment = matrix.itemsize * (lanes if kind.tiling.in_warps else 1)
    for row in sorted({row for row, _ in runs}):
        with b.if_then(matrix.has(0, b.add(first[0], I64(row)))):
            for offset in (each for each in runs if each[0] == row):
                b.store(runs[offset], matrix.pointer(moved(e, first, offset), lanes), alignment)


@tile_rule
def store_tile(tiling: Tiling, e: Emitter, array: Value, start: Value, tile: Value) -> None:
    kind, matrix, b = layout.expect_tile("store_tile", tile), Matrix(e, array), e.builder
    raws = [matrix.raw(layout.as_vector(e, x, kind.dtype)) for x in layout.pieces(e, tile).values()]
    first = moved(e, corner := place_of(e, start), layout.first_element(e, kind))

    def one_by_one() -> None:
        memory = spilled(e, raws)
        _each_element(matrix, kind, first, memory, lambda there, here: b.store(b.load(here), there))

    if 1 in kind.shape:
        one_by_one()
        return
    in_runs = matrix.has_runs(corner, 2 * matrix.itemsize if tiling.in_warps else 1)
    with b.if_else(b.and_(matrix.has(1, corner[1], kind.shape[1]), in_runs)) as (fast, slow):
        with fast:
            _store_runs(matrix, kind, first, raws)
        with slow:
            one_by_one()
