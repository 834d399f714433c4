"""Local tiles, and the work-group's copies into them."""

import functools
from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core.errors import TypingError

from dpkernels.compiler import TILE_SIDES
from dpkernels.compiler.lowering.emitter import Emitter, Value, dtype_of, type_code
from dpkernels.compiler.lowering.kernel_types import GLOBAL, HALF, I8, I32, I64, LOCAL
from dpkernels.compiler.lowering.memory import add_bytes, choose
from dpkernels.compiler.lowering.scratch import module_memory
from dpkernels.compiler.lowering.tiles import layout
from dpkernels.compiler.lowering.tiles.layout import (
    ACCESS_BYTES,
    BANKS_BYTES,
    LocalTile,
    Place,
    moved,
    tile_rule,
)
from dpkernels.compiler.lowering.tiles.matrices import Matrix, counted, place_of
from dpkernels.compiler.request import Tiling


@tile_rule
def local_tile(tiling: Tiling, e: Emitter, shape: Value, dtype: Value) -> Value:
    sizes, element = layout.shape_of(shape), dtype_of(dtype)
    element = HALF if dtype.type.dtype in (HALF, types.float16) else element
    if any(size not in TILE_SIDES for size in sizes):
        raise TypingError(
            f"a local tile's sides are multiples of 16 up to {TILE_SIDES[-1]}, got {sizes}"
        )
    if element not in (HALF, types.float32, types.float64):
        raise TypingError(f"a local tile holds float16, float32 or float64, got {element}")
    kind = LocalTile(element, sizes, tiling)
    size, alignment = sizes[0] * kind.line, BANKS_BYTES if kind.is_shuffled else ACCESS_BYTES
    return Value(kind, module_memory(e, size, kind.stored, LOCAL, ir.Undefined, "", alignment))


def _share(
    e: Emitter, kind: LocalTile, length: int, copy: Callable[[Place], object], unrolled: bool
) -> None:
    """Calls `copy` for the runs of `length` elements that fall to this work-item. On a GPU
    neighbours take neighbouring runs, and on a CPU each takes a stretch."""
    b, members, own = e.builder, kind.tiling.members, layout.member(e, kind.tiling)
    in_a_row = kind.shape[1] // length
    runs = kind.shape[0] * in_a_row
    turns = -(-runs // members)

    def step(turn: ir.Value, _: object = None) -> tuple[()]:
        factors = (turn, I64(members), own) if kind.tiling.in_warps else (own, I64(turns), turn)
        run = b.add(b.mul(*factors[:2]), factors[2])
        place = b.udiv(run, I64(in_a_row)), b.mul(b.urem(run, I64(in_a_row)), I64(length))
        if kind.tiling.in_warps and members % in_a_row == 0:  # each keeps to one column
            row = b.add(b.udiv(own, I64(in_a_row)), b.mul(turn, I64(members // in_a_row)))
            place = row, b.mul(b.urem(own, I64(in_a_row)), I64(length))
        with b.if_then(b.icmp_signed("<", run if runs % members else I64(0), I64(runs))):
            copy(place)
        return ()

    if not unrolled:
        counted(e, turns, (), step)
        return
    for turn in range(turns):
        step(I64(turn))


class _Copy:
    def __init__(self, e: Emitter, local: Value, array: Value, start: Value) -> None:
        self.e, self.kind, self.start = e, local.type, place_of(e, start)
        self.target, self.source = Matrix(e, local), Matrix(e, array)
        self.length = ACCESS_BYTES // self.kind.itemsize if self.kind.tiling.in_warps else 16

    def _converted(self, raw: ir.Value, lanes: int) -> ir.Value:
        return self.target.raw(self.e.join([self.source.decode(raw)], self.source.dtype, lanes))

    def whole_run(self, place: Place) -> None:
        e, source, length = self.e, self.source, self.length
        there = source.pointer(moved(e, self.start, place), length)
        raw = e.call(f"dpk.load.{type_code(there.type)}", there.type.pointee, [there])
        self._put(place, self._converted(raw, length))

    def _put(self, place: Place, run: ir.Value) -> None:
        alignment = ACCESS_BYTES if self.kind.tiling.in_warps else self.target.itemsize
        self.e.builder.store(run, self.target.pointer(place, self.length), alignment)

    def any_run(self, place: Place) -> None:
        e, b, source = self.e, self.e.builder, self.source
        row, column = moved(e, self.start, place)

        def element(n: ir.Value, _: object) -> tuple[()]:
            there = moved(e, (row, column), (0, n))
            (raw,) = choose(
                b, source.holds(there), lambda: [b.load(source.pointer(there))],
                lambda: [ir.Constant(source.element, None)],
            )  # fmt: skip
            b.store(self._converted(raw, 1), self.target.pointer(moved(e, place, (0, n))))
            return ()

        fits = b.and_(source.has(1, column, self.length), source.has_runs(self.start))
        with b.if_else(source.has(0, row)) as (inside, outside):
            with inside, b.if_else(fits) as (whole, ragged):
                with whole:
                    self.whole_run(place)
                with ragged:
                    counted(e, self.length, (), element)
            with outside:
                self._put(place, ir.Constant(ir.VectorType(self.target.element, self.length), None))

    def _begin(self, place: Place, there: ir.Value, nbytes: ir.Value) -> None:
        b = self.e.builder
        here = b.bitcast(self.target.pointer(place), I8.as_pointer(LOCAL))
        operands = [here, b.bitcast(there, I8.as_pointer(GLOBAL)), nbytes]
        self.e.call("dpk.copy_async", ir.VoidType(), operands)

    def begin_whole_run(self, place: Place) -> None:
        """Its offset from the tile's corner is the same in each turn of the kernel's loop."""
        b, source = self.e.builder, self.source
        offset = b.add(b.mul(place[0], source.strides[0]), b.mul(place[1], I64(source.itemsize)))
        self._begin(place, add_bytes(b, source.pointer(self.start), offset), I32(ACCESS_BYTES))

    def begin_aligned_run(self, place: Place) -> None:
        """The hardware fills the rest of a short run with zeros."""
        b, source, there = self.e.builder, self.source, moved(self.e, self.start, place)
        is_inside, left = source.holds(there), b.sub(source.shape[1], there[1])
        count = b.select(b.icmp_signed("<", left, I64(self.length)), left, I64(self.length))
        nbytes = b.select(is_inside, b.mul(count, I64(source.itemsize)), I64(0))
        pointer = b.select(is_inside, source.pointer(there), source.data)
        self._begin(place, pointer, b.trunc(nbytes, I32))

    def emit(self) -> None:
        """The first way whose condition holds."""
        e, b, source, kind = self.e, self.e.builder, self.source, self.kind
        is_inside = b.and_(*map(source.has, range(2), self.start, kind.shape))
        has_runs = source.has_runs(self.start)
        ways = [(b.and_(is_inside, has_runs), self.whole_run, False)]
        is_same = source.stored == kind.stored and source.data.type.addrspace == GLOBAL
        if kind.tiling.uses_mma and is_same:
            starts_a_run = b.icmp_signed("==", b.srem(self.start[1], I64(self.length)), I64(0))
            # The address is not read as an integer, or the array would count as written.
            raw = b.bitcast(source.data, I8.as_pointer(GLOBAL))
            rows_align = b.icmp_signed("==", b.srem(source.strides[0], I64(ACCESS_BYTES)), I64(0))
            starts_aligned = e.call("dpk.aligned", ir.IntType(1), [raw], "readnone")
            aligned = functools.reduce(b.and_, [has_runs, starts_a_run, rows_align, starts_aligned])
            ways = [
                (b.and_(aligned, is_inside), self.begin_whole_run, True),
                (b.and_(aligned, source.is_filled()), self.begin_aligned_run, False),
            ]
        done = b.append_basic_block("copied")
        for condition, copy, unrolled in ways:
            with b.if_then(condition):
                _share(e, kind, self.length, copy, unrolled)
                b.branch(done)
        _share(e, kind, self.length, self.any_run, False)
        b.branch(done)
        b.position_at_end(done)


@tile_rule
def copy_tile(tiling: Tiling, e: Emitter, local: Value, array: Value, start: Value) -> None:
    if not isinstance(local.type, LocalTile) or local.type.transposed:
        raise TypingError(f"copy_tile writes to what dl.local_tile gave, got a {local.type}")
    if not isinstance(array.type, types.Array):
        raise TypingError(f"copy_tile reads an array, got a {array.type}")
    _Copy(e, local, array, start).emit()
