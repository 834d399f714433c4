"""`dot`, and its forms in ordinary vector arithmetic."""

import functools
from collections.abc import Sequence

from llvmlite import ir
from numba import types
from numba.core.errors import TypingError

from dpkernels.compiler.lowering.arithmetic import fused_multiply_add
from dpkernels.compiler.lowering.emitter import Emitter, Value, constant_of, element_of
from dpkernels.compiler.lowering.kernel_types import HALF, I32, I64
from dpkernels.compiler.lowering.tiles import layout, matrix_units
from dpkernels.compiler.lowering.tiles.layout import LocalTile, Tile, moved, tile_rule
from dpkernels.compiler.lowering.tiles.matrices import (
    Matrix,
    band_barrier,
    counted,
    exchange,
    rounded_to_half,
    spilled,
)
from dpkernels.compiler.lowering.tiles.transfers import loaded
from dpkernels.compiler.request import Tiling

Pieces = Sequence[ir.Value]


def _in_lanes(e: Emitter, left: Pieces, right: Value, sums: Pieces, kind: Tile) -> Pieces:
    """As many columns at a time as the registers hold."""
    b, factors, matrix = e.builder, spilled(e, left), Matrix(e, right)
    most = (24 if kind.tiling.units else 6) * 4 // matrix.itemsize // kind.slots
    blocks, depth, results = (
        -(-kind.chunks // most),
        right.type.shape[0],
        dict(zip(kind.grid, sums)),
    )

    def step(columns: range, k: ir.Value, running: Pieces) -> Pieces:
        places, totals = (b.add(k, I64(slot * depth)) for slot in range(kind.slots)), iter(running)
        own = [b.load(b.gep(factors, [place])) for place in places]
        spread = (e.splat(b.load(matrix.pointer((k, I64(n)))), 16) for n in columns)
        return [fused_multiply_add(e, x, y, next(totals)) for y in spread for x in own]

    for block in range(blocks):
        columns = range(*(kind.chunks * n // blocks for n in (block, block + 1)))
        places = [(slot, n) for n in columns for slot in range(kind.slots)]
        initial, turn = [results[at] for at in places], functools.partial(step, columns)
        results.update(zip(places, counted(e, depth, initial, turn)))
    return list(results.values())


def _four_rows(matrix: Matrix, is_turned: bool, place: layout.Place) -> list[ir.Value]:
    """Of each, the two columns from `place`."""
    e = matrix.e
    if not is_turned:
        return [matrix.aligned_run(moved(e, place, (k, 0)), 2) for k in range(4)]
    columns = [matrix.aligned_run(moved(e, place, (0, n)), 4) for n in range(2)]
    return [e.shuffle(columns[0], columns[1], [k, 4 + k]) for k in range(4)]


def _in_warps(e: Emitter, left: Pieces, right: Value, sums: Pieces, kind: Tile) -> Pieces:
    """The left factor passes through local memory, 16 columns at a time."""
    b, factors, matrix = e.builder, spilled(e, left), Matrix(e, right)
    passed, depth = exchange(e, kind.tiling, kind.dtype), right.type.shape[0]
    top, column = layout.first_element(e, kind)
    rows = [b.add(top, I64(8 * slot)) for slot in range(kind.slots)]

    def sixteen(outer: ir.Value, running: Pieces) -> Pieces:
        band_barrier(e)
        for slot, row in enumerate(rows):
            for half in range(2):
                number = b.add(b.mul(outer, I64(2)), I64(slot * depth // 8 + half))
                place = moved(e, (row, column), (0, 8 * half))
                b.store(b.load(b.gep(factors, [number])), passed.pointer(place, 2))
        band_barrier(e)

        def four(inner: ir.Value, running: Pieces) -> Pieces:
            near = b.mul(inner, I64(4))
            first = b.add(b.mul(outer, I64(16)), near), column
            own = [passed.aligned_run((row, near), 4) for row in rows]
            spread = [[e.splat(b.extract_element(x, I32(k)), 2) for k in range(4)] for x in own]
            results = list(running)
            for chunk in range(kind.chunks):
                lines = _four_rows(matrix, right.type.transposed, moved(e, first, (0, 8 * chunk)))
                for slot, factors_of_row in enumerate(spread):
                    at = slot * kind.chunks + chunk
                    for factor, line in zip(factors_of_row, lines):
                        results[at] = fused_multiply_add(e, factor, line, results[at])
            return results

        return counted(e, 4, running, four)

    return counted(e, depth // 16, sums, sixteen)


def _result_type(tiling: Tiling, a: Value, b: Value, total: Value | None) -> Tile:
    if not isinstance(b.type, LocalTile):
        raise TypingError(
            f"dot's right factor is a dl.local_tile or its .T, got a {b.type}; fill one with "
            "dl.copy_tile or dl.store_tile"
        )
    if not isinstance(a.type, (Tile, LocalTile)):
        raise TypingError(f"dot's left factor is a tile or a local tile, got a {a.type}")
    if a.type.shape != (tiling.rows, b.type.shape[0]):
        raise TypingError(
            f"dot cannot multiply a {a.type} by a {b.type}: the left factor needs "
            f"{tiling.rows} rows and {b.type.shape[0]} columns"
        )
    kind = Tile(element_of(b.type.dtype), (tiling.rows, b.type.shape[1]), tiling)
    if total is not None and total.type != kind:
        raise TypingError(f"this dot adds to a {kind}, got a {total.type}")
    return kind


def _left_pieces(e: Emitter, a: Value, right: LocalTile) -> Pieces:
    """In the right factor's precision."""
    if isinstance(a.type, LocalTile):
        matrix = Matrix(e, a)
        kind = Tile(matrix.dtype, a.type.shape, right.tiling)
        a = loaded(matrix, kind, (I64(0), I64(0)), e.constant(0))
    vectors = [layout.as_vector(e, x, a.type.dtype) for x in layout.pieces(e, a).values()]
    if right.dtype == HALF:
        return [rounded_to_half(e, layout.as_piece(e, e.before_narrowing(x))) for x in vectors]
    return [layout.as_piece(e, e.cast(x, right.dtype)) for x in vectors]


@tile_rule
def dot(
    tiling: Tiling,
    e: Emitter,
    a: Value,
    b: Value,
    total: Value | None = None,
    tf32: Value | None = None,
) -> Value:
    kind = _result_type(tiling, a, b, total)
    may_round = bool(tf32 and constant_of(tf32, "tf32")) and b.type.dtype == types.float32
    zero = ir.Constant(e.context.get_value_type(kind).element, None)
    sums: Pieces = list(layout.pieces(e, total).values()) if total else [zero] * len(kind.grid)
    if tiling.uses_mma and b.type.dtype == HALF:
        is_ready = isinstance(a.type, LocalTile) and a.type.dtype == HALF
        sums = matrix_units.in_half(e, a if is_ready else _left_pieces(e, a, b.type), b, sums, kind)
    elif tiling.uses_mma and may_round:
        sums = matrix_units.in_tf32(e, _left_pieces(e, a, b.type), b, sums, kind)
    elif tiling.in_warps:
        sums = _in_warps(e, _left_pieces(e, a, b.type), b, sums, kind)
    else:
        sums = _in_lanes(e, _left_pieces(e, a, b.type), b, sums, kind)
    return layout.assembled(e, kind, sums)
