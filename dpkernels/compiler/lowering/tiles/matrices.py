"""The memory that tiles come from: an array with two axes, or a local tile."""

from collections.abc import Callable, Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError

from dpkernels.compiler.lowering.emitter import Emitter, Value, type_code
from dpkernels.compiler.lowering.kernel_types import HALF, I64, LOCAL, narrow_half, widen_half
from dpkernels.compiler.lowering.memory import Elements, add_bytes
from dpkernels.compiler.lowering.scratch import module_memory
from dpkernels.compiler.lowering.tiles.layout import ACCESS_BYTES, LocalTile, Place, as_piece
from dpkernels.compiler.request import Tiling


def rounded_to_half(e: Emitter, values: ir.Value) -> ir.Value:
    return widen_half(e.builder, narrow_half(e.builder, values))


class Matrix(Elements):
    """Its strides are in bytes."""

    def __init__(self, e: Emitter, value: Value) -> None:
        kind, self._rounds = value.type, False
        self._lines: int | None = None  # the axis along which the order of runs changes
        if isinstance(kind, LocalTile):
            super().__init__(e, kind.stored)
            strides = [I64(kind.line * kind.itemsize), I64(kind.itemsize)]
            self.data, self.shape = value.ir, list(map(I64, kind.shape))
            self.strides = strides[::-1] if kind.transposed else strides
            self._rounds = kind.dtype == HALF != kind.stored
            self._lines = int(kind.transposed) if kind.is_shuffled else None
        elif isinstance(kind, types.Array) and kind.ndim == 2:
            super().__init__(e, kind.dtype)
            fields = e.context.make_array(kind)(e.context, e.builder, value.ir)
            self.data, self.shape = fields.data, cgutils.unpack_tuple(e.builder, fields.shape)
            self.strides = cgutils.unpack_tuple(e.builder, fields.strides)
        else:
            cure = "; choose one matrix, as in x[i], or add an axis before the launch"
            raise TypingError(
                f"expected an array with two axes or a local tile, got a {kind}"
                + cure * isinstance(kind, types.Array)
            )
        if isinstance(self.dtype, types.Complex):
            raise TypingError(f"a tile holds real numbers, got a {kind}")
        self.itemsize = e.context.get_abi_sizeof(self.element)

    def raw(self, value: Value) -> ir.Value:
        """A scalar or one piece, as it is stored."""
        if self._rounds:
            return rounded_to_half(self.e, as_piece(self.e, self.e.before_narrowing(value)))
        return self.encode(as_piece(self.e, self.converted(value)))

    def pointer(self, place: Place, count: int = 1) -> ir.Value:
        """To `count` elements that follow each other in memory."""
        b = self.e.builder
        kind = ir.VectorType(self.element, count) if count > 1 else self.element
        offsets = list(map(b.mul, place, self.strides))
        if self._lines is not None:
            order = b.mul(b.and_(place[self._lines], I64(7)), I64(ACCESS_BYTES))
            offsets[1 - self._lines] = b.xor(offsets[1 - self._lines], order)
        offset = b.add(*offsets)
        return add_bytes(b, self.data, offset, kind.as_pointer(self.data.type.addrspace))

    def aligned_run(self, place: Place, count: int) -> ir.Value:
        pointer, alignment = self.pointer(place, count), min(count * self.itemsize, ACCESS_BYTES)
        return self.decode(self.e.builder.load(pointer, align=alignment))

    def has(self, axis: int, first: ir.Value, count: int = 1) -> ir.Value:
        b = self.e.builder
        last = b.add(first, I64(count - 1))
        return b.and_(*(b.icmp_unsigned("<", end, self.shape[axis]) for end in (first, last)))

    def holds(self, place: Place) -> ir.Value:
        return self.e.builder.and_(self.has(0, place[0]), self.has(1, place[1]))

    def is_filled(self) -> ir.Value:
        return self.holds((I64(0), I64(0)))

    def has_runs(self, start: Place, alignment: int = 1) -> ir.Value:
        """Whether each row is contiguous, and aligned in the column of `start`."""
        b = self.e.builder
        found = b.icmp_signed("==", self.strides[1], I64(self.itemsize))
        if alignment == 1:
            return found
        bits = b.or_(b.ptrtoint(self.pointer(start), I64), self.strides[0])
        return b.and_(found, b.icmp_signed("==", b.and_(bits, I64(alignment - 1)), I64(0)))


def place_of(e: Emitter, start: Value) -> Place:
    if not isinstance(start.type, types.BaseTuple) or len(start.type) != 2:
        raise TypingError(f"a tile starts at (row, column), got {start.type}")
    row, column = map(e.index, e.members(start))
    return row, column


def counted(
    e: Emitter,
    count: int,
    initial: Sequence[ir.Value],
    step: Callable[[ir.Value, list[ir.Value]], Sequence[ir.Value]],
) -> Sequence[ir.Value]:
    """A loop that carries values, and is not unrolled here."""
    b, before = e.builder, e.builder.block
    body, after = b.append_basic_block("turn"), b.append_basic_block("turned")
    b.branch(body)
    b.position_at_end(body)
    turn, *carried = phis = [b.phi(each.type) for each in (I64(0), *initial)]
    results, following = step(turn, carried), b.add(turn, I64(1))
    for phi, first, later in zip(phis, (I64(0), *initial), (following, *results)):
        phi.add_incoming(first, before)
        phi.add_incoming(later, b.block)
    b.cbranch(b.icmp_signed("<", following, I64(count)), body, after)
    b.position_at_end(after)
    return results


def spilled(e: Emitter, found: Sequence[ir.Value]) -> ir.Value:
    """The first of these vectors in private memory, where a loop can choose among them."""
    with e.builder.goto_entry_block():
        memory = e.builder.alloca(ir.ArrayType(found[0].type, len(found)))
    memory.align = 64
    first = e.builder.gep(memory, [I64(0), I64(0)])
    for n, piece in enumerate(found):
        e.builder.store(piece, e.builder.gep(first, [I64(n)]))
    return first


def exchange(e: Emitter, tiling: Tiling, dtype: types.Type) -> Matrix:
    """Local memory with 16 elements for each row, through which a warp's members pass values."""
    name = f"exchange.{type_code(e.context.get_data_type(dtype))}"
    kind = LocalTile(dtype, (tiling.rows, 16), tiling)
    memory = module_memory(e, tiling.rows * kind.line, dtype, LOCAL, ir.Undefined, name)
    return Matrix(e, Value(kind, memory))


def band_barrier(e: Emitter) -> None:
    e.call("dpk.band_barrier", ir.VoidType(), [], "convergent")
