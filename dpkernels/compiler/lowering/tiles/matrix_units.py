"""`dot` in NVIDIA's `mma` instructions, each of which adds to 16 rows and 8 columns."""

from collections.abc import Sequence

from llvmlite import ir

from dpkernels.compiler.lowering.emitter import Emitter, Value
from dpkernels.compiler.lowering.kernel_types import I32, I64, narrow_half
from dpkernels.compiler.lowering.tiles import layout
from dpkernels.compiler.lowering.tiles.layout import BANKS_BYTES, Tile, moved
from dpkernels.compiler.lowering.tiles.matrices import Matrix

Pieces = Sequence[ir.Value]
_FLOAT = ir.FloatType()
_OPERANDS = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
_HALF = f"mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {_OPERANDS}"
_TF32 = f"mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {_OPERANDS}"


def _four_results(e: Emitter, text: str, kind: ir.Type, operands: Pieces) -> list[ir.Value]:
    kinds = [each.type for each in operands]
    classes = ["=" * (n < 4) + "rf"[x == _FLOAT] for n, x in enumerate([kind] * 4 + kinds)]
    signature = ir.FunctionType(ir.LiteralStructType([kind] * 4), kinds)
    found = e.builder.asm(signature, text, ",".join(classes), operands, True)
    return [e.builder.extract_value(found, n) for n in range(4)]


def _lanes(e: Emitter, piece: ir.Value) -> list[ir.Value]:
    return [e.builder.extract_element(piece, I32(n)) for n in range(2)]


class _Sums:
    def __init__(self, e: Emitter, instruction: str, sums: Pieces, kind: Tile) -> None:
        self._e, self._instruction = e, instruction
        self._lanes = {at: _lanes(e, piece) for at, piece in zip(kind.grid, sums)}

    def add(self, chunk: int, lefts: Sequence[Pieces], right: Pieces) -> None:
        """There is a left factor for every 16 rows."""
        for n, left in enumerate(lefts):
            upper, lower = self._lanes[2 * n, chunk], self._lanes[2 * n + 1, chunk]
            operands = [*left, *right, *upper, *lower]
            found = _four_results(self._e, self._instruction, _FLOAT, operands)
            upper[:], lower[:] = found[:2], found[2:]

    def pieces(self) -> Pieces:
        return [layout.vector_of(self._e, each) for each in self._lanes.values()]


def _block(e: Emitter, local: Value, row: ir.Value, column: int, by_rows: bool) -> list[ir.Value]:
    """The quarters of 16 x 16 float16. Eight lanes give the addresses of each one's lines. They
    come in the order that `mma` takes them, as the driver would otherwise have to move them."""
    b, lane = e.builder, layout.member(e, local.type.tiling)
    line, down, across = (
        b.and_(lane, I64(7)),
        b.and_(lane, I64(8)),
        b.and_(b.lshr(lane, I64(1)), I64(8)),
    )
    down, across = (across, down) if by_rows else (down, across)
    own = moved(e, (down, across), (0, line) if local.type.transposed else (line, 0))
    # What moves by whole banks becomes a constant in the instruction.
    is_turned, within = local.type.transposed, column % (BANKS_BYTES // 2)
    near = moved(e, own, (row, 0 if is_turned else within))
    far = column * local.type.line if is_turned else column - within
    address = b.add(b.ptrtoint(Matrix(e, local).pointer(near), I32), I32(2 * far))
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * local.type.transposed}.shared.b16"
    return _four_results(e, text + " {$0, $1, $2, $3}, [$4];", I32, [address])


def in_half(e: Emitter, a: Value | Pieces, b: Value, sums: Pieces, kind: Tile) -> Pieces:
    """`a` is a local tile of float16, or a tile's pieces."""
    builder, running, depth = e.builder, _Sums(e, _HALF, sums, kind), b.type.shape[0]
    turned, top = Value(b.type.turned(), b.ir), layout.band_start(e, kind.tiling)

    def left(slot: int, k: int) -> Pieces:
        if isinstance(a, Value):
            return _block(e, a, builder.add(top, I64(8 * slot)), k, False)
        found = [a[(slot + n % 2) * depth // 8 + k // 8 + n // 2] for n in range(4)]
        return [builder.bitcast(narrow_half(builder, each), I32) for each in found]

    for k in range(0, depth, 16):
        lefts = [left(slot, k) for slot in range(0, kind.slots, 2)]
        for chunk in range(0, kind.chunks, 2):
            right = _block(e, turned, I64(8 * chunk), k, True)
            running.add(chunk, lefts, right[:2])
            running.add(chunk + 1, lefts, right[2:])
    return running.pieces()


def in_tf32(e: Emitter, a: Pieces, b: Value, sums: Pieces, kind: Tile) -> Pieces:
    """The instruction wants the terms t and t + 4 of a work-item that has 2t and 2t + 1. The order
    of terms is free, so the right factor is read in that order too."""
    builder, running, matrix = e.builder, _Sums(e, _TF32, sums, kind), Matrix(e, b)
    steps, lane = b.type.shape[0] // 8, builder.and_(layout.member(e, kind.tiling), I64(31))
    own = layout.first_element(e, kind)[1], builder.lshr(lane, I64(2))

    def rounded(x: ir.Value) -> ir.Value:
        signature = ir.FunctionType(I32, [_FLOAT])
        return builder.asm(signature, "cvt.rna.tf32.f32 $0, $1;", "=r,f", [x], False)

    for step in range(steps):
        rows = [_lanes(e, a[slot * steps + step]) for slot in range(kind.slots)]
        lefts = [
            [rounded(rows[slot + n % 2][n // 2]) for n in range(4)]
            for slot in range(0, kind.slots, 2)
        ]
        for chunk in range(kind.chunks):
            places = [moved(e, own, (8 * step + n, 8 * chunk)) for n in range(2)]
            if b.type.transposed:
                right = _lanes(e, matrix.aligned_run(places[0], 2))
            else:
                right = [matrix.aligned_run(place, 1) for place in places]
            running.add(chunk, lefts, list(map(rounded, right)))
    return running.pieces()
