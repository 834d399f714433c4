"""Reductions along a tile's rows."""

import functools
from collections.abc import Callable

from llvmlite import ir
from numba import types

from dpkernels.compiler.lowering.emitter import RULES, Emitter, Value
from dpkernels.compiler.lowering.kernel_types import I32, I64
from dpkernels.compiler.lowering.tiles import layout
from dpkernels.compiler.lowering.tiles.layout import Tile, tile_rule
from dpkernels.compiler.lowering.tiles.matrices import band_barrier, exchange
from dpkernels.compiler.request import Tiling

Combine = Callable[[Value, Value], Value]
_CHAINS = 4  # that a CPU works on at once


def _folded(combine: Combine, values: list[Value]) -> Value:
    chains = [
        functools.reduce(combine, values[n::_CHAINS]) for n in range(min(_CHAINS, len(values)))
    ]
    return functools.reduce(combine, chains)


def _by_shuffles(e: Emitter, combine: Combine, value: Value) -> Value:
    signature = ir.FunctionType(value.ir.type, [value.ir.type])
    for distance in (1, 2):
        text = f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;"
        value = combine(
            value, Value(value.type, e.builder.asm(signature, text, "=f,f", [value.ir], True))
        )
    return value


def _by_local_memory(e: Emitter, combine: Combine, kind: Tile, shares: list[Value]) -> list[Value]:
    b, memory = e.builder, exchange(e, kind.tiling, kind.dtype)
    top, column = layout.first_element(e, Tile(kind.dtype, (kind.tiling.rows, 16), kind.tiling))
    rows = [b.add(top, I64(8 * slot)) for slot in range(len(shares))]
    band_barrier(e)
    for row, share in zip(rows, shares):
        b.store(share.ir, memory.pointer((row, column)))
    band_barrier(e)
    found = [[b.load(memory.pointer((row, I64(2 * n)))) for n in range(4)] for row in rows]
    return [_folded(combine, [Value(kind.dtype, x) for x in each]) for each in found]


def _extreme(name: str, e: Emitter, a: Value, b: Value) -> Value:
    """From sm_80, one instruction passes NaN on."""
    signature = ir.FunctionType(a.ir.type, [a.ir.type] * 2)
    text = f"{name}.NaN.f32 $0, $1, $2;"
    return Value(a.type, e.builder.asm(signature, text, "=f,f,f", [a.ir, b.ir], False))


def _reduced(name: str, operation: str, e: Emitter, tile: Value) -> Value:
    kind = layout.expect_tile(name, tile)
    if getattr(kind.dtype, "bitwidth", 1) < 32:
        tile = layout.piece_by_piece(lambda e, x: e.cast(x, types.int32), e, [tile], {})
    if (kind := tile.type).shape[1] == 1:
        return tile
    found, tiling, dtype = layout.pieces(e, tile), kind.tiling, kind.dtype
    rows = [[found[slot, chunk] for chunk in range(kind.chunks)] for slot in range(kind.slots)]
    result = Tile(dtype, (kind.shape[0], 1), tiling)
    is_native = tiling.uses_mma and dtype == types.float32
    combine = functools.partial(RULES[operation], e)
    if not tiling.in_warps:
        columns = (_folded(combine, [layout.as_vector(e, x, dtype) for x in row]) for row in rows)
        return layout.assembled(e, result, [layout.as_piece(e, each) for each in columns])
    if is_native and operation != "add":
        combine = functools.partial(_extreme, operation, e)
    totals = [
        _folded(
            combine,
            [Value(dtype, e.builder.extract_element(x, I32(n))) for x in row for n in range(2)],
        )
        for row in rows
    ]
    if is_native:
        totals = [_by_shuffles(e, combine, each) for each in totals]
    else:
        totals = _by_local_memory(e, combine, kind, totals)
    return layout.assembled(e, result, (e.splat(each.ir, 2) for each in totals))


@tile_rule
def row_sum(tiling: Tiling, e: Emitter, tile: Value) -> Value:
    return _reduced("row_sum", "add", e, tile)


@tile_rule
def row_max(tiling: Tiling, e: Emitter, tile: Value) -> Value:
    return _reduced("row_max", "max", e, tile)


@tile_rule
def row_min(tiling: Tiling, e: Emitter, tile: Value) -> Value:
    return _reduced("row_min", "min", e, tile)
