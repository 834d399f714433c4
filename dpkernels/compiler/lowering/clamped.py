"""What fused kernels read and write with. A read never leaves its array, whatever the index, so it
needs no mask: lanes that are out of range hold some other element, which the kernel ignores."""

from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils

from dpkernels.compiler.lowering.arithmetic import lane_count
from dpkernels.compiler.lowering.cooperation import DEVICE
from dpkernels.compiler.lowering.emitter import Emitter, Value, rule
from dpkernels.compiler.lowering.kernel_types import GLOBAL, I8, I32, I64, array_type
from dpkernels.compiler.lowering.memory import (
    UNROLLED_LANES,
    Flat,
    Staging,
    choose,
    known,
    pieces_of,
    store_lanes,
)

_WIDEST_ACCESS = 16  # bytes, on a GPU
Place = Callable[[ir.Value], ir.Value]  # a lane's index in the array


def _clamped(flat: Flat, index: ir.Value) -> ir.Value:
    builder = flat.e.builder
    return builder.select(builder.icmp_unsigned("<", index, flat.size), index, I64(0))


def _unrolled(flat: Flat, lanes: int, place: Place) -> list[ir.Value]:
    builder, pieces = flat.e.builder, []
    for offset, size in pieces_of(lanes):
        elements = [builder.load(flat.pointer(place(I64(offset + n)))) for n in range(size)]
        piece = ir.Constant(ir.VectorType(flat.element, size), ir.Undefined)
        for n, element in enumerate(elements if size > 1 else ()):
            piece = builder.insert_element(piece, element, I32(n))
        pieces.append(piece if size > 1 else elements[0])
    return pieces


def _by_lane(flat: Flat, lanes: int, place: Place) -> list[ir.Value]:
    if lanes <= UNROLLED_LANES:
        return _unrolled(flat, lanes, lambda lane: _clamped(flat, place(lane)))
    builder, staging = flat.e.builder, Staging(flat, lanes)

    def copy(lane: ir.Value) -> None:
        builder.store(builder.load(flat.pointer(_clamped(flat, place(lane)))), staging.lane(lane))

    staging.each_lane(I64(lanes), copy)
    return staging.get()


def _alignment(flat: Flat, lanes: int) -> int:
    return min(lanes * flat.e.context.get_abi_sizeof(flat.element), _WIDEST_ACCESS)


def _vector_at(flat: Flat, start: ir.Value, lanes: int) -> ir.Value:
    kind = ir.VectorType(flat.element, lanes).as_pointer(flat.data.type.addrspace)
    return flat.e.builder.bitcast(flat.pointer(start, lanes), kind)


def _decoded(flat: Flat, raws: list[ir.Value], lanes: int) -> Value:
    return flat.e.join([flat.decode(raw) for raw in raws], flat.dtype, lanes)


@rule
def load_clamped(
    e: Emitter,
    array: Value,
    start: Value,
    lanes: Value,
    step: Value | None = None,
    aligned: Value | None = None,
) -> Value:
    flat, width, builder = Flat(e, array), lane_count(lanes), e.builder
    first, stride = e.index(start), e.index(step or 1)

    def place(lane: ir.Value) -> ir.Value:
        return builder.add(first, builder.mul(lane, stride))

    def anywhere() -> list[ir.Value]:
        return _by_lane(flat, width, place)

    def inside() -> list[ir.Value]:
        if aligned:
            return [builder.load(_vector_at(flat, first, width), align=_alignment(flat, width))]
        return flat.read(first, width) if known(step, 1) == 1 else _unrolled(flat, width, place)

    if aligned:
        return _decoded(flat, choose(builder, aligned.ir, inside, anywhere), width)
    if width <= UNROLLED_LANES:  # a GPU waits for each load that stands in a branch
        return _decoded(flat, anywhere(), width)
    if known(step, 1) == 1:
        room = builder.sub(flat.size, I64(width - 1))
        room = builder.select(builder.icmp_signed("<", room, I64(0)), I64(0), room)
        fits = builder.icmp_unsigned("<", first, room)
    else:
        ends = (builder.icmp_unsigned("<", at, flat.size) for at in (first, place(I64(width - 1))))
        fits = builder.and_(*ends)
    return _decoded(flat, choose(builder, fits, inside, anywhere), width)


@rule
def load_at(e: Emitter, array: Value, places: Value) -> Value:
    flat, builder, lanes = Flat(e, array), e.builder, places.lanes
    indices = cgutils.alloca_once(builder, I64, size=lanes)
    for (offset, _), piece in zip(pieces_of(lanes), e.split(places, lanes)):
        slot = builder.gep(indices, [I64(offset)])
        builder.store(piece, builder.bitcast(slot, piece.type.as_pointer()), align=8)
    raws = _by_lane(flat, lanes, lambda lane: builder.load(builder.gep(indices, [lane])))
    return _decoded(flat, raws, lanes)


@rule
def store_run(
    e: Emitter, array: Value, start: Value, value: Value, count: Value, hint: Value
) -> None:
    flat, first, lanes = Flat(e, array), e.index(start), value.lanes
    with e.builder.if_else(hint.ir) as (hinted, plain):
        with hinted:
            if lanes > UNROLLED_LANES:
                store_lanes(flat, first, value, None, count, "stream")
            else:
                (piece,) = e.split(flat.converted(value), lanes)
                vector = _vector_at(flat, first, lanes)
                e.builder.store(flat.encode(piece), vector, align=_alignment(flat, lanes))
        with plain:
            store_lanes(flat, first, value, None, count, "store")


@rule
def is_aligned(e: Emitter, array: Value) -> Value:
    raw = e.builder.bitcast(Flat(e, array).data, I8.as_pointer(GLOBAL))
    return Value(types.boolean, e.call("dpk.aligned", ir.IntType(1), [raw], "readnone"))


@rule
def lane_numbers(e: Emitter, lanes: Value) -> Value:
    pieces = [
        ir.Constant(ir.VectorType(I32, size), list(range(at, at + size))) if size > 1 else I32(at)
        for at, size in pieces_of(lane_count(lanes))
    ]
    return e.join(pieces, types.int32, lane_count(lanes))


@rule
def divide_id(e: Emitter, number: Value, by: Value) -> Value:
    builder, (top, bottom) = e.builder, (e.builder.trunc(e.index(x), I32) for x in (number, by))
    parts = builder.udiv(top, bottom), builder.urem(top, bottom)
    return e.pack([Value(types.int64, builder.zext(part, I64)) for part in parts])


def _vector_over(e: Emitter, like: Value, data: ir.Value, size: Value) -> Value:
    fields = e.context.make_array(like.type)(e.context, e.builder, like.ir)
    fields.data, fields.nitems = data, e.index(size)
    fields.shape = cgutils.pack_array(e.builder, [e.index(size)])
    return Value(like.type, fields._getvalue())


@rule
def array_at(e: Emitter, like: Value, address: Value, size: Value) -> Value:
    return _vector_over(
        e, like, e.builder.inttoptr(e.index(address), Flat(e, like).data.type), size
    )


@rule
def part_of(e: Emitter, array: Value, start: Value, size: Value) -> Value:
    return _vector_over(e, array, e.builder.gep(Flat(e, array).data, [e.index(start)]), size)


@rule
def matrix_at(e: Emitter, array: Value, start: Value, shape: Value, steps: Value) -> Value:
    flat, kind = Flat(e, array), array_type(array.type.dtype, 2, "A", GLOBAL)
    itemsize = I64(e.context.get_abi_sizeof(flat.element))
    fields = e.context.make_array(kind)(e.context, e.builder)
    e.context.populate_array(
        fields,
        data=e.builder.gep(flat.data, [e.index(start)]),
        shape=list(map(e.index, e.members(shape))),
        strides=[e.builder.mul(e.index(step), itemsize) for step in e.members(steps)],
        itemsize=itemsize,
    )
    return Value(kind, fields._getvalue())


@rule
def poll(e: Emitter, array: Value, index: Value) -> Value:
    flat = Flat(e, array)
    given = [flat.pointer(e.index(index)), I32(DEVICE), I32(0)]
    return Value(
        flat.dtype, e.call_builtin("__spirv_AtomicLoad", flat.element, given, "convergent")
    )
