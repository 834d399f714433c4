"""The entry point that the runtime submits: it unpacks the arguments and guards the padding.

Its parameters are a pointer for each array and each record (what it prints, and a checked build's
fault), then the range (with the group's size and the number of groups, above one axis), then each
argument's values: an array's shape, and its strides unless it is contiguous; a scalar; a tuple's
members.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types

from dpkernels.compiler.lowering import cooperation, kernel_types, scratch
from dpkernels.compiler.lowering.emitter import Emitter, Value
from dpkernels.compiler.lowering.kernel_types import GLOBAL, I64, ITEM, ITEM_FIELDS, LOCAL, Item

# (emitter, range, group size, number of groups) -> ITEM_FIELDS, each with a value per axis
Position = Callable[[Emitter, list, list, list], dict[str, list]]
_FORMATS = {"q": I64, "Q": I64, "f": ir.FloatType(), "d": ir.DoubleType()}


def numba_type(argument: list) -> types.Type:
    kind, *details = argument
    if kind == "tuple":
        return types.Tuple([numba_type(member) for member in details])
    if kind == "none":
        return types.none
    dtype = kernel_types.scalar_type(details[0])
    if kind == "array":
        return kernel_types.array_type(dtype, details[1], "C" if details[2] else "A", GLOBAL)
    return kernel_types.array_type(dtype, len(details[1]), "C", LOCAL) if kind == "local" else dtype


def _formats(argument: list) -> str:
    kind, *details = argument
    if kind == "tuple":
        return "".join(map(_formats, details))
    if kind == "array":
        return "q" * details[1] * (1 if details[2] else 2)
    special = {"float32": "f", "float64": "d", "complex64": "ff", "complex128": "dd", "uint64": "Q"}
    special["float"] = "d"
    return special.get(details[0], "q") if kind == "scalar" else ""


def value_formats(rank: int, arguments: list[list]) -> str:
    """The `struct` code of each parameter that follows the pointers."""
    return "q" * (1 if rank == 1 else 3 * rank) + "".join(map(_formats, arguments))


def _unpack(e: Emitter, argument: list, pointers: Iterator[Any], values: Iterator[Any]) -> Value:
    kind, context, builder = numba_type(argument), e.context, e.builder
    match argument[0]:
        case "none":
            return Value(kind, context.get_dummy_value())
        case "local":
            return scratch.shared_array(e, argument[2], kind.dtype)
        case "tuple":
            return e.pack([_unpack(e, member, pointers, values) for member in argument[1:]])
        case "scalar" if isinstance(kind, types.Complex):
            number = context.make_complex(builder, kind)
            number.real, number.imag = next(values), next(values)
            return Value(kind, number._getvalue())
        case "scalar":
            return e.cast(
                Value(kind if isinstance(kind, types.Float) else types.int64, next(values)), kind
            )
    shape = [next(values) for _ in range(kind.ndim)]
    itemsize = I64(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
    if kind.layout == "C":
        strides = [
            functools.reduce(builder.mul, shape[n + 1 :], itemsize) for n in range(kind.ndim)
        ]
    else:
        strides = [builder.mul(next(values), itemsize) for _ in shape]
    array = context.make_array(kind)(context, builder)
    context.populate_array(
        array, data=next(pointers), shape=shape, strides=strides, itemsize=itemsize
    )
    return Value(kind, array._getvalue())


def entry_module(
    compiled: Any,
    rank: int,
    arguments: list[list],
    position: Position,
    records: list[str],
    guard: bool,
) -> ir.Module:
    context = compiled.target_context
    module = context.create_module("entry")
    pointer_types = [
        context.get_data_type(numba_type(argument).dtype).as_pointer(GLOBAL)
        for argument in arguments
        if argument[0] == "array"
    ] + [I64.as_pointer(GLOBAL)] * len(records)
    value_types = [_FORMATS[code] for code in value_formats(rank, arguments)]
    entry = ir.Function(
        module, ir.FunctionType(ir.VoidType(), pointer_types + value_types), "entry"
    )
    entry.calling_convention = "spir_kernel"
    for parameter, name in zip(entry.args[len(pointer_types) - len(records) :], records):
        parameter.name = name
    builder = ir.IRBuilder(entry.append_basic_block())
    e = Emitter(context, builder, None)
    pointers, values = iter(entry.args), iter(entry.args[len(pointer_types) :])
    extent = [next(values) for _ in range(rank)]
    extent[0].name = "range.first"
    size, groups = ([next(values) for _ in range(rank if rank > 1 else 0)] for _ in range(2))
    fields = {"range": extent, **position(e, extent, size, groups)}
    if guard:
        for index, bound in zip(fields["id"], extent):
            with builder.if_then(builder.icmp_signed(">=", index, bound)):
                builder.ret_void()
    item = ir.Constant(ITEM, None)
    for number, name in enumerate(ITEM_FIELDS):
        for axis, value in enumerate(fields[name]):
            item = builder.insert_value(item, value, 3 * number + axis)
    unpacked = [Value(Item(rank), item), *(_unpack(e, a, pointers, values) for a in arguments)]
    if "printed" in records:
        cooperation.call_method("get_linear_id", e, unpacked[0]).ir.name = "work.item"
    context.call_conv.call_function(
        builder,
        context.declare_function(module, compiled.fndesc),
        types.none,
        [value.type for value in unpacked],
        [value.ir for value in unpacked],
    )
    builder.ret_void()
    return module
