"""Element addresses and vector loads and stores.

Functions named dpk.* are left to each target to define.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.errors import TypingError

from dpkernels.compiler.lowering import kernel_types
from dpkernels.compiler.lowering.arithmetic import lane_count
from dpkernels.compiler.lowering.checks import Span, guarded, unless_outside
from dpkernels.compiler.lowering.emitter import (
    Emitter,
    Value,
    constant_of,
    element_of,
    rule,
    type_code,
)
from dpkernels.compiler.lowering.kernel_types import CONVERSIONS, GLOBAL, I8, I64

_CACHE_LINE = 64
UNROLLED_LANES = 4


def add_bytes(
    builder: ir.IRBuilder,
    pointer: ir.Value,
    offset: ir.Value | int,
    return_type: ir.Type | None = None,
) -> ir.Value:
    """Stands in for numba's, whose casts to integers the CPU driver's vectoriser miscompiles."""
    raw = builder.bitcast(pointer, I8.as_pointer(pointer.type.addrspace))
    moved = builder.gep(raw, [I64(offset) if isinstance(offset, int) else offset])
    return builder.bitcast(moved, return_type or pointer.type)


def item_pointer(
    context: BaseContext,
    builder: ir.IRBuilder,
    data: ir.Value,
    shape: Sequence[ir.Value],
    strides: Sequence[ir.Value],
    layout: str,
    inds: Sequence[ir.Value],
    wraparound: bool = False,
    boundscheck: bool = False,
) -> ir.Value:
    """Stands in for numba's addressing. `inds` may omit the last axes."""
    if not inds:
        return data
    if wraparound:
        inds = [
            builder.select(builder.icmp_signed("<", i, i.type(0)), builder.add(i, size), i)
            for i, size in zip(inds, shape)
        ]
    if layout == "C":
        offset = inds[0]
        for index, size in itertools.zip_longest(inds[1:], shape[1:], fillvalue=I64(0)):
            offset = builder.add(builder.mul(offset, size), index)
        return builder.gep(data, [offset])
    return add_bytes(builder, data, functools.reduce(builder.add, map(builder.mul, inds, strides)))


class Elements:
    """Converts between values and the form that they have in an array."""

    def __init__(self, e: Emitter, stored: types.Type) -> None:
        self.e, self.stored, self.dtype = e, stored, element_of(stored)
        self.element = e.context.get_data_type(stored)

    def converted(self, value: Value) -> Value:
        narrow = self.stored in CONVERSIONS
        return self.e.before_narrowing(value) if narrow else self.e.cast(value, self.dtype)

    def decode(self, raw: ir.Value) -> ir.Value:
        if self.stored == types.boolean:
            return self.e.builder.icmp_unsigned("!=", raw, ir.Constant(raw.type, None))
        return (
            CONVERSIONS[self.stored][0](self.e.builder, raw) if self.stored in CONVERSIONS else raw
        )

    def encode(self, piece: ir.Value) -> ir.Value:
        builder = self.e.builder
        if self.stored == types.boolean:
            return builder.zext(piece, kernel_types.shaped_like(I8, piece.type))
        return CONVERSIONS[self.stored][1](builder, piece) if self.stored in CONVERSIONS else piece


class Flat(Elements):
    """An array as a run of elements: any vector, or a C-ordered array of more axes."""

    def __init__(self, e: Emitter, array: Value) -> None:
        kind = array.type
        if not isinstance(kind, types.Array) or (kind.ndim > 1 and kind.layout != "C"):
            raise TypingError(f"expected a 1-D or C-contiguous array, got {kind}")
        super().__init__(e, kind.dtype)
        self.fields = e.context.make_array(kind)(e.context, e.builder, array.ir)
        self.data, self.size = self.fields.data, self.fields.nitems
        self.contiguous = kind.layout == "C"

    def pointer(self, index: ir.Value, count: int = 1) -> ir.Value:
        builder = self.e.builder
        ends = [index, builder.add(index, I64(count - 1))] if count > 1 else [index]
        if self.contiguous:
            pointer = builder.gep(self.data, [index])
        else:
            stride = builder.extract_value(self.fields.strides, 0)
            pointer = add_bytes(builder, self.data, builder.mul(index, stride))
        return guarded(self.e, pointer, self.data, [Span(end, self.size) for end in ends])

    def read(self, start: ir.Value, lanes: int) -> list[ir.Value]:
        return [
            self._access("load", self.pointer(self.e.builder.add(start, I64(offset)), size), size)
            for offset, size in pieces_of(lanes)
        ]

    def write(self, start: ir.Value, raws: Sequence[ir.Value], lanes: int, verb: str) -> None:
        for raw, (offset, size) in zip(raws, pieces_of(lanes)):
            pointer = self.pointer(self.e.builder.add(start, I64(offset)), size)
            with unless_outside(self.e.builder, pointer):
                self._access(verb, pointer, size, raw)

    def _access(self, verb: str, pointer: ir.Value, size: int, *raw: ir.Value) -> ir.Value:
        builder = self.e.builder
        if size == 1:
            return builder.store(*raw, pointer) if raw else builder.load(pointer)
        kind = ir.VectorType(self.element, size)
        pointer = builder.bitcast(pointer, kind.as_pointer(pointer.type.addrspace))
        name = f"dpk.{verb}.{type_code(pointer.type)}"
        return self.e.call(name, ir.VoidType() if raw else kind, [pointer, *raw])


def pieces_of(lanes: int) -> list[tuple[int, int]]:
    sizes = kernel_types.piece_sizes(lanes)
    return [(sum(sizes[:n]), size) for n, size in enumerate(sizes)]


class Staging:
    """Private memory for one vector, addressed by piece or by lane."""

    def __init__(self, flat: Flat, lanes: int) -> None:
        self.e, self.builder, self.lanes = flat.e, flat.e.builder, lanes
        memory = cgutils.alloca_once(self.builder, flat.element, size=lanes)
        memory.align = 64
        self.lane = lambda index: self.builder.gep(memory, [index])
        self.slots = [
            self.builder.bitcast(
                self.lane(I64(offset)),
                (ir.VectorType(flat.element, size) if size > 1 else flat.element).as_pointer(),
            )
            for offset, size in pieces_of(lanes)
        ]

    def get(self) -> list[ir.Value]:
        return [self.builder.load(slot, align=1) for slot in self.slots]

    def put(self, raws: Sequence[ir.Value]) -> None:
        for raw, slot in zip(raws, self.slots):
            self.builder.store(raw, slot, align=1)

    def each_lane(self, count: ir.Value, body: Callable[[ir.Value], object]) -> None:
        builder = self.builder
        if self.lanes > UNROLLED_LANES:
            fewer = builder.icmp_signed("<", count, I64(self.lanes))
            # Given a constant count, LLVM would make vectors of that size, which SPIR-V lacks.
            bound = builder.select(fewer, count, I64(self.lanes))
            with cgutils.for_range(
                builder, self.e.call("dpk.opaque", I64, [bound], "readnone")
            ) as loop:
                body(loop.index)
            return
        for lane in map(I64, range(self.lanes)):
            with builder.if_then(builder.icmp_signed("<", lane, count)):
                body(lane)


def known(value: Value | None, default: int) -> int | None:
    return default if value is None else getattr(value.type, "literal_value", None)


def choose(
    builder: ir.IRBuilder, condition: ir.Value, first: ir.Value, second: ir.Value
) -> list[ir.Value]:
    """The values that `first()` emits where the condition holds, else those of `second()`."""
    arms = []
    with builder.if_else(condition) as branches:
        for branch, emit in zip(branches, (first, second)):
            with branch:
                arms.append((emit(), builder.block))
    merged = [builder.phi(value.type) for value in arms[0][0]]
    for values, block in arms:
        for phi, value in zip(merged, values):
            phi.add_incoming(value, block)
    return merged


def _whole_run(flat: Flat, lanes: int, step: Value | None, count: Value | None) -> ir.Value:
    builder = flat.e.builder
    complete = builder.icmp_signed(">=", count, I64(lanes))
    fits = builder.and_(complete, builder.icmp_signed("==", step, I64(1)))
    return fits if flat.contiguous else cgutils.false_bit


def _load(
    flat: Flat,
    start: ir.Value,
    lanes: int,
    step: Value | None,
    count: Value | None,
    fill: Value | None,
) -> Value:
    e, builder = flat.e, flat.e.builder
    if lanes > 1 and isinstance(flat.dtype, types.Complex):
        raise TypingError("vectors cannot hold complex numbers")
    stride, limit = e.index(step or 1), e.index(count or lanes)

    def by_lane() -> list[ir.Value]:
        staging = Staging(flat, lanes)
        filler = flat.encode(e.cast(fill or e.constant(0), flat.dtype).ir)
        staging.put([e.splat(filler, size) for _, size in pieces_of(lanes)])

        def copy(lane: ir.Value) -> None:
            pointer = flat.pointer(builder.add(start, builder.mul(lane, stride)))
            builder.store(builder.load(pointer), staging.lane(lane))

        staging.each_lane(limit, copy)
        return staging.get()

    def repeated() -> list[ir.Value]:
        element = builder.load(flat.pointer(start))
        return [e.splat(element, size) for _, size in pieces_of(lanes)]

    def irregular() -> list[ir.Value]:
        if known(step, 1) is not None:
            return by_lane()
        complete = builder.icmp_signed(">=", limit, I64(lanes))
        same = builder.and_(complete, builder.icmp_signed("==", stride, I64(0)))
        return choose(builder, same, repeated, by_lane)

    if known(count, lanes) == lanes and (lanes == 1 or (flat.contiguous and known(step, 1) == 1)):
        raws = flat.read(start, lanes)
    else:
        run = _whole_run(flat, lanes, stride, limit)
        raws = choose(builder, run, lambda: flat.read(start, lanes), irregular)
    return e.join([flat.decode(raw) for raw in raws], flat.dtype, lanes)


def store_lanes(
    flat: Flat, start: ir.Value, value: Value, step: Value | None, count: Value | None, verb: str
) -> None:
    e, builder, lanes = flat.e, flat.e.builder, value.lanes
    raws = [flat.encode(piece) for piece in e.split(flat.converted(value), lanes)]
    stride, limit = e.index(step or 1), e.index(count or lanes)
    if known(count, lanes) == lanes and (lanes == 1 or (flat.contiguous and known(step, 1) == 1)):
        flat.write(start, raws, lanes, verb)
        return
    with builder.if_else(_whole_run(flat, lanes, stride, limit)) as (whole, by_lane):
        with whole:
            flat.write(start, raws, lanes, verb)
        with by_lane:
            staging = Staging(flat, lanes)
            staging.put(raws)

            def copy(lane: ir.Value) -> None:
                pointer = flat.pointer(builder.add(start, builder.mul(lane, stride)))
                with unless_outside(builder, pointer):
                    builder.store(builder.load(staging.lane(lane)), pointer)

            staging.each_lane(limit, copy)


def _verb(stream: Value | None) -> str:
    return "stream" if stream and constant_of(stream, "stream") else "store"


@rule
def load(
    e: Emitter,
    array: Value,
    start: Value,
    lanes: Value,
    step: Value | None = None,
    count: Value | None = None,
    fill: Value | None = None,
) -> Value:
    return _load(Flat(e, array), e.index(start), lane_count(lanes), step, count, fill)


@rule
def store(
    e: Emitter,
    array: Value,
    start: Value,
    value: Value,
    step: Value | None = None,
    count: Value | None = None,
    stream: Value | None = None,
) -> None:
    store_lanes(Flat(e, array), e.index(start), value, step, count, _verb(stream))


def _pick(e: Emitter, sources: Sequence[ir.Value], positions: Sequence[int]) -> ir.Value:
    """A vector of the elements at `positions` in the joined sources, by two-input shuffles."""
    size = len(positions)
    result, filled = sources[positions[0] // size], [position % size for position in positions]
    for number in sorted({position // size for position in positions} - {positions[0] // size}):
        order = [
            size + position % size if position // size == number else kept
            for position, kept in zip(positions, filled)
        ]
        result, filled = e.shuffle(result, sources[number], order), list(range(size))
    return result if filled == list(range(size)) else e.shuffle(result, result, filled)


def _interleaved(offsets: Sequence[int], step: Value | None, lanes: int) -> bool:
    """Whether the vectors together fill one run of memory, lane by lane."""
    run = tuple(range(offsets[0], offsets[0] + len(offsets))) if offsets else None
    return lanes > 1 and len(offsets) > 1 and known(step, 1) == len(offsets) and offsets == run


@rule
def gather(
    e: Emitter, array: Value, start: Value, offsets: Value, lanes: Value, step: Value | None = None
) -> Value:
    flat, width, shifts = Flat(e, array), lane_count(lanes), constant_of(offsets, "offsets")
    base, depth = e.index(start), len(shifts)
    if not _interleaved(shifts, step, width):
        starts = [e.builder.add(base, I64(shift)) for shift in shifts]
        return e.pack([_load(flat, at, width, step, None, None) for at in starts])
    columns = []
    for offset, size in pieces_of(width):
        starts = [
            e.builder.add(base, I64(shifts[0] + offset * depth + n * size)) for n in range(depth)
        ]
        run = [flat.decode(flat.read(at, size)[0]) for at in starts]
        wanted = [range(row, size * depth, depth) for row in range(depth)]
        columns.append([_pick(e, run, positions) for positions in wanted] if size > 1 else run)
    return e.pack([e.join(pieces, flat.dtype, width) for pieces in zip(*columns)])


@rule
def scatter(
    e: Emitter,
    array: Value,
    start: Value,
    offsets: Value,
    values: Value,
    step: Value | None = None,
    stream: Value | None = None,
) -> None:
    flat, shifts, rows = Flat(e, array), constant_of(offsets, "offsets"), e.members(values)
    if len(shifts) != len(rows):
        raise TypingError(f"scatter got {len(shifts)} offsets for {len(rows)} values")
    base, depth, width = e.index(start), len(shifts), rows[0].lanes
    if not _interleaved(shifts, step, width):
        for shift, row in zip(shifts, rows):
            store_lanes(flat, e.builder.add(base, I64(shift)), row, step, None, _verb(stream))
        return
    columns = zip(*(e.split(flat.converted(row), width) for row in rows))
    for (offset, size), column in zip(pieces_of(width), columns):
        for n in range(depth):
            positions = [p % depth * size + p // depth for p in range(n * size, (n + 1) * size)]
            piece = _pick(e, column, positions) if size > 1 else column[n]
            at = e.builder.add(base, I64(shifts[0] + offset * depth + n * size))
            flat.write(at, [flat.encode(piece)], size, _verb(stream))


@rule
def prefetch(
    e: Emitter, array: Value, start: Value, count: Value | None = None, near: Value | None = None
) -> None:
    flat, level = Flat(e, array), "near" if near and constant_of(near, "near") else "far"
    if flat.data.type.addrspace != GLOBAL or not flat.contiguous:
        return
    raw = e.builder.bitcast(e.builder.gep(flat.data, [e.index(start)]), I8.as_pointer(GLOBAL))
    nbytes = (constant_of(count, "count") if count else 1) * e.context.get_abi_sizeof(flat.element)
    for offset in range(0, nbytes, _CACHE_LINE):
        e.call(f"dpk.prefetch.{level}", ir.VoidType(), [e.builder.gep(raw, [I64(offset)])])
