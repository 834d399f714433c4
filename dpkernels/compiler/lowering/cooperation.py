"""What work-items know of each other: ids, barriers, group and sub-group operations, atomics."""

import functools
import math

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError

from dpkernels.compiler.lowering.arithmetic import binary, isnan, neg, reinterpret, shift, where
from dpkernels.compiler.lowering.emitter import RULES, Emitter, Value, is_float, is_signed, rule
from dpkernels.compiler.lowering.kernel_types import I32, I64, ITEM_FIELDS, LOCAL, Item, Narrow

DEVICE, WORK_GROUP, SUB_GROUP = 1, 2, 3  # SPIR-V's scopes
_ORDER_ALL_MEMORY = 0x10 | 0x100 | 0x200
_RELAXED = 0
_GROUP_FENCE = 2  # numba-dpex's MemoryScope.WORK_GROUP
ASKS_FOR_ITS_GROUP = "dpk.grouped"  # marks a module

_ITEM_METHODS = {
    **{f"get_{field}": field for field in ITEM_FIELDS},
    "get_global_id": "id",
    "get_global_range": "range",
}
_LINEAR_METHODS = {
    f"get_{prefix}linear_{what}": (scope, what)
    for prefix, scope in (("", ""), ("global_", ""), ("local_", "local_"), ("group_", "group_"))
    for what in ("id", "range")
}
METHODS = {*_ITEM_METHODS, *_LINEAR_METHODS, "get_group"}


def _field(e: Emitter, item: Value, name: str) -> list[ir.Value]:
    first = 3 * ITEM_FIELDS.index(name)
    if name not in ("id", "range"):
        e.builder.module.add_named_metadata(ASKS_FOR_ITS_GROUP, [I32(1)])
    return [e.builder.extract_value(item.ir, first + axis) for axis in range(item.type.rank)]


def call_method(name: str, e: Emitter, item: Value, axis: Value | None = None) -> Value:
    builder, rank = e.builder, item.type.rank
    if name == "get_group":
        return Value(Item(rank, is_group=True), item.ir)
    if name in _LINEAR_METHODS:
        scope, what = _LINEAR_METHODS[name]
        linear = I64(int(what == "range"))
        for index, size in zip(_field(e, item, scope + "id"), _field(e, item, scope + "range")):
            linear = builder.add(builder.mul(linear, size), index if what == "id" else I64(0))
        return Value(types.int64, linear)
    if axis is None or not 0 <= getattr(axis.type, "literal_value", 0) < rank:
        axes = f"{rank} axes" if rank > 1 else "one axis"
        raise TypingError(f"{name} needs an axis from 0 to {rank - 1}: the range has {axes}")
    chosen, *others = _field(e, item, _ITEM_METHODS[name])
    for number, other in enumerate(others, 1):
        chosen = builder.select(
            builder.icmp_signed("==", e.index(axis), I64(number)), other, chosen
        )
    return Value(types.int64, chosen)


def _expect_item(item: Value) -> None:
    if not isinstance(item.type, Item):
        raise TypingError(f"expected the kernel's item as the first argument, got {item.type}")


@rule
def barrier(e: Emitter, item: Value, fence_scope: Value | None = None) -> None:
    _expect_item(item)
    is_wide = fence_scope and getattr(fence_scope.type, "literal_value", math.inf) > _GROUP_FENCE
    scopes = [I32(WORK_GROUP), I32(DEVICE if is_wide else WORK_GROUP), I32(_ORDER_ALL_MEMORY)]
    e.call_builtin("__spirv_ControlBarrier", ir.VoidType(), scopes, "convergent")


@rule
def group_barrier(e: Emitter, group: Value, fence_scope: Value | None = None) -> None:
    barrier(e, group, fence_scope)


def _sub_group_fact(name: str, e: Emitter, item: Value) -> Value:
    _expect_item(item)
    fact = e.call_builtin(f"__spirv_BuiltIn{name}", I32, [], "readnone")
    return Value(types.int64, e.builder.zext(fact, I64))


RULES["sub_group_size"] = functools.partial(_sub_group_fact, "SubgroupSize")
RULES["sub_group_id"] = functools.partial(_sub_group_fact, "SubgroupId")
RULES["sub_group_count"] = functools.partial(_sub_group_fact, "NumSubgroups")
RULES["sub_group_local_id"] = functools.partial(_sub_group_fact, "SubgroupLocalInvocationId")


def _exchangeable(e: Emitter, item: Value, value: Value) -> Value:
    _expect_item(item)
    value = e.settled(value)
    if value.lanes > 1 or not isinstance(value.dtype, (types.Integer, types.Float, types.Boolean)):
        raise TypingError(f"work-items exchange real scalars, got {value.type}")
    return e.cast(value, value.dtype if getattr(value.dtype, "bitwidth", 1) >= 32 else types.int32)


def _ordered_bits(e: Emitter, bits: Value) -> Value:
    """Flip a negative float's magnitude, so that integers sort as floats do. Its own inverse."""
    width = bits.dtype.bitwidth
    sign = shift(False, e, bits, e.constant(width - 1, bits.dtype))
    return binary(
        "xor", e, bits, binary("and", e, sign, e.constant(2 ** (width - 1) - 1, bits.dtype))
    )


def _reduce(scope: int, operation: str, e: Emitter, item: Value, value: Value) -> Value:
    value = _exchangeable(e, item, value)
    dtype = value.dtype
    if is_float(dtype) and operation == "Min":
        return neg(e, _reduce(scope, "Max", e, item, neg(e, value)))
    if is_float(dtype) and operation == "Max":
        # SPIR-V's float maximum drops NaN. As an ordered integer, a positive NaN is the largest.
        value = where(e, isnan(e, value), e.constant(float("nan"), dtype), value)
        bits = reinterpret(e, value, types.Integer.from_bitwidth(dtype.bitwidth))
        largest = _reduce(scope, "Max", e, item, _ordered_bits(e, bits))
        return reinterpret(e, _ordered_bits(e, largest), dtype)
    name = f"__spirv_Group{_family(dtype, operation)}{operation}"
    return Value(
        dtype, e.call_builtin(name, value.ir.type, [I32(scope), I32(0), value.ir], "convergent")
    )


def _family(dtype: types.Type, operation: str) -> str:
    return (
        "F" if is_float(dtype) else "I" if operation == "Add" else "S" if is_signed(dtype) else "U"
    )


for _name, _operation in (("sum", "Add"), ("max", "Max"), ("min", "Min")):
    RULES[f"group_{_name}"] = functools.partial(_reduce, WORK_GROUP, _operation)
    RULES[f"sub_group_{_name}"] = functools.partial(_reduce, SUB_GROUP, _operation)


@rule
def sub_group_shuffle(e: Emitter, item: Value, value: Value, source: Value) -> Value:
    value = _exchangeable(e, item, value)
    operands = [value.ir, e.builder.trunc(e.index(source), I32)]
    name = "__spirv_SubgroupShuffleINTEL"
    return Value(value.dtype, e.call_builtin(name, value.ir.type, operands, "convergent"))


def _atomic(operation: str, e: Emitter, array: Value, index: Value, *values: Value) -> Value:
    dtype: types.Type = getattr(array.type, "dtype", None)
    real = isinstance(dtype, (types.Integer, types.Float)) and not isinstance(dtype, Narrow)
    if not isinstance(array.type, types.Array) or not real or dtype.bitwidth < 32:
        raise TypingError(
            f"atomics take an array of 32-bit or 64-bit numbers and then an index, got {array.type}"
        )
    indices = e.members(index) if isinstance(index.type, types.BaseTuple) else [index]
    exchanges = operation.endswith("Exchange")
    if len(indices) != array.type.ndim or len(values) != 1 + (operation == "CompareExchange"):
        raise TypingError(
            f"an atomic on a {array.type} takes (array, index, value), with a tuple of indices"
        )
    fields = e.context.make_array(array.type)(e.context, e.builder, array.ir)
    where_in = [e.index(member) for member in indices]
    pointer = cgutils.get_item_pointer(e.context, e.builder, array.type, fields, where_in, True)
    space = pointer.type.addrspace
    carrier = types.Integer.from_bitwidth(dtype.bitwidth) if exchanges else dtype
    operands = [reinterpret(e, e.cast(value, dtype), carrier).ir for value in reversed(values)]
    pointer = e.builder.bitcast(pointer, operands[0].type.as_pointer(space))
    if not exchanges:
        operation = _family(dtype, operation) + operation + ("EXT" if is_float(dtype) else "")
    ordering = [I32(WORK_GROUP if space == LOCAL else DEVICE), *[I32(_RELAXED)] * len(values)]
    old = e.call_builtin(
        f"__spirv_Atomic{operation}",
        operands[0].type,
        [pointer, *ordering, *operands],
        "convergent",
    )
    return reinterpret(e, Value(carrier, old), dtype)


RULES["atomic_add"] = functools.partial(_atomic, "Add")
RULES["atomic_min"] = functools.partial(_atomic, "Min")
RULES["atomic_max"] = functools.partial(_atomic, "Max")
RULES["atomic_exchange"] = functools.partial(_atomic, "Exchange")
RULES["atomic_compare_exchange"] = functools.partial(_atomic, "CompareExchange")
