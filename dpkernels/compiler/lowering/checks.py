"""What a kernel checks as it runs: its indices, and the errors that Python would raise.

`dpk.in_bounds` and `dpk.expect` record a fault. In a build without that check they are true.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from unittest import mock

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.callconv import MinimalCallConv
from numba.core.errors import TypingError
from numba.np import arrayobj
from numba_dpex.kernel_api_impl.spirv import arrayobj as device_arrayobj

from dpkernels.compiler import Fault
from dpkernels.compiler.lowering import scratch
from dpkernels.compiler.lowering.emitter import CASTS, Emitter, Value
from dpkernels.compiler.lowering.kernel_types import GLOBAL, I8, I64, LOCAL

_FLAG = ir.IntType(1)
_basic_indexing, _store_item = arrayobj.basic_indexing, arrayobj.store_item
_getitem = arrayobj._getitem_array_generic
_get_item_pointer, _return_error = cgutils.get_item_pointer, MinimalCallConv.return_user_exc


class Span(NamedTuple):
    position: ir.Value
    extent: ir.Value
    fault: Fault = Fault.INDEX


def _site(e: Emitter, fault: Fault) -> ir.Value:
    return I64(getattr(e.builder, "site", 0) * len(Fault) + fault)


def expect(e: Emitter, condition: ir.Value, fault: Fault, detail: int = 0) -> None:
    e.call("dpk.expect", _FLAG, [condition, I64(detail), I64(0), _site(e, fault)])


def guarded(e: Emitter, pointer: ir.Value, base: ir.Value, spans: Sequence[Span]) -> ir.Value:
    """`pointer` if each span is in bounds. Else global memory that belongs to nobody, or `base`,
    which `unless_outside` keeps from being written."""
    checks = [
        e.call("dpk.in_bounds", _FLAG, [position, extent, _site(e, fault)])
        for position, extent, fault in spans
    ]
    if pointer.type.addrspace == GLOBAL:
        base = e.call("dpk.spare", I8.as_pointer(GLOBAL), [])
    inside = functools.reduce(e.builder.and_, checks, cgutils.true_bit)
    chosen = e.builder.select(inside, pointer, e.builder.bitcast(base, pointer.type))
    chosen.inside = inside
    return chosen


def unless_outside(builder: ir.IRBuilder, pointer: ir.Value) -> contextlib.AbstractContextManager:
    """For a store to local or private memory, of which there may be none to spare."""
    if pointer.type.addrspace == GLOBAL or not hasattr(pointer, "inside"):
        return contextlib.nullcontext()
    return builder.if_then(pointer.inside)


def _span(e: Emitter, index: Value, extent: ir.Value) -> Span:
    position = arrayobj.fix_integer_index(e.context, e.builder, index.type, index.ir, extent)
    return Span(
        position, extent, Fault.WRAPPED_INDEX if index.type.signed else Fault.UNSIGNED_INDEX
    )


def _indexed(
    context: BaseContext,
    builder: ir.IRBuilder,
    kind: types.Array,
    array: cgutils.Structure,
    index_types: Sequence[types.Type],
    indices: Sequence[ir.Value],
    boundscheck: bool = False,
) -> tuple[ir.Value, list[ir.Value], list[ir.Value]]:
    """As in Python, integers are checked and slices are clipped. A row that is not there has no
    elements."""
    data, shape, strides = _basic_indexing(context, builder, kind, array, index_types, indices)
    e, extents = Emitter(context, builder, None), cgutils.unpack_tuple(builder, array.shape)
    given = [Value(*pair) for pair in zip(index_types, indices) if pair[0] != types.none]
    if types.ellipsis in index_types:
        at = [index.type for index in given].index(types.ellipsis)
        given[at : at + 1] *= kind.ndim - len(given) + 1
    spans = [_span(e, i, n) for i, n in zip(given, extents) if isinstance(i.type, types.Integer)]
    pointer = guarded(e, data, array.data, spans)
    return pointer, [builder.select(pointer.inside, size, I64(0)) for size in shape], strides


def _item_or_part(
    context: BaseContext, builder: ir.IRBuilder, result: types.Type, kind: types.Array,
    array: cgutils.Structure, index_types: Sequence[types.Type], indices: Sequence[ir.Value],
) -> ir.Value:  # fmt: skip
    """numba-dpex gives a part of an array for one index, and fails for several."""
    is_whole = all(isinstance(each, types.Integer) for each in index_types)
    take = device_arrayobj._getitem_array_generic if is_whole else _getitem
    return take(context, builder, result, kind, array, index_types, indices)


def _stored(
    context: BaseContext, builder: ir.IRBuilder, kind: types.Array, value: ir.Value, to: ir.Value
) -> None:
    with unless_outside(builder, to):
        _store_item(context, builder, kind, value, to)


def _element(
    context: BaseContext,
    builder: ir.IRBuilder,
    kind: types.Array,
    array: cgutils.Structure,
    indices: Sequence[ir.Value],
    wraparound: bool = False,
    boundscheck: bool = False,
) -> ir.Value:
    """Only atomics ask for indices to be wrapped here. `_indexed` checks the others."""
    pointer = _get_item_pointer(context, builder, kind, array, indices, wraparound)
    if not wraparound:
        return pointer
    e, extents = Emitter(context, builder, None), cgutils.unpack_tuple(builder, array.shape)
    spare = array.data
    if pointer.type.addrspace == LOCAL:
        spare = scratch.module_memory(e, 1, types.int64, LOCAL, ir.Undefined)
    spans = [_span(e, Value(types.int64, i), extent) for i, extent in zip(indices, extents)]
    return guarded(e, pointer, spare, spans)


def checked_index(e: Emitter, array: Value, index: Value) -> Value:
    """For numba-dpex's `AtomicRef`, whose own code does not know the kernel's line."""
    members = e.members(index) if isinstance(index.type, types.BaseTuple) else [index]
    if isinstance(array.type, types.Array):
        fields = e.context.make_array(array.type)(e.context, e.builder, array.ir)
        extents = cgutils.unpack_tuple(e.builder, fields.shape)
        spans = [_span(e, e.settled(member), n) for member, n in zip(members, extents)]
        guarded(e, fields.data, fields.data, spans)
    return index


def nonzero_step(e: Emitter, step: Value) -> Value:
    if getattr(step.type, "literal_value", None) == 0:
        raise TypingError("the step of a range must not be 0")
    if not isinstance((step := e.settled(step)).dtype, types.Integer):
        return step
    moves = e.cast(step, types.boolean).ir
    expect(e, moves, Fault.ZERO_STEP)
    return Value(step.dtype, e.builder.select(moves, step.ir, step.ir.type(1)))


def expect_assigned(variable: int, e: Emitter, flag: Value) -> None:
    expect(e, e.cast(flag, types.boolean).ir, Fault.UNASSIGNED, variable)


@CASTS.lower_cast(types.Optional, types.Number)
def _present(
    context: BaseContext,
    builder: ir.IRBuilder,
    source: types.Optional,
    target: types.Type,
    value: ir.Value,
) -> ir.Value:
    """numba would leave the kernel here, and the rest of the work-group at its barrier."""
    optional = context.make_helper(builder, source, value=value)
    expect(
        Emitter(context, builder, None), cgutils.as_bool_bit(builder, optional.valid), Fault.NONE
    )
    return context.cast(builder, optional.data, source.type, target)


def _gave_up(
    convention: MinimalCallConv,
    builder: ir.IRBuilder,
    error: type[Exception],
    *details: object,
    **keywords: object,
) -> None:
    faults = {TypeError: Fault.NONE, IndexError: Fault.TUPLE_INDEX, ValueError: Fault.ZERO_STEP}
    e = Emitter(convention.context, builder, None)
    expect(e, cgutils.false_bit, faults.get(error, Fault.OTHER))
    _return_error(convention, builder, error, *details, **keywords)


@contextlib.contextmanager
def in_numba() -> Iterator[None]:
    """Make numba's own indexing and errors go through these checks."""
    with (
        mock.patch.multiple(
            arrayobj,
            basic_indexing=_indexed,
            store_item=_stored,
            _getitem_array_generic=_item_or_part,
        ),
        mock.patch.object(device_arrayobj, "basic_indexing", _indexed),
        mock.patch.object(cgutils, "get_item_pointer", _element),
        mock.patch.object(MinimalCallConv, "return_user_exc", _gave_up),
    ):
        yield
