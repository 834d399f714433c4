"""The entry point that the runtime submits: it unpacks the arguments and guards the padding.

Its parameters are a pointer for each array and each record (what it prints, and a checked build's
fault), then the range (with the group's size and the number of groups, above one axis), then each
argument's values: an array's shape, and its strides unless it is contiguous; a scalar; a tuple's
members.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

from llvmlite import ir
from numba import types
from numba.core.compiler import CompileResult

from dpkernels.compiler.lowering import cooperation, kernel_types, scratch
from dpkernels.compiler.lowering.emitter import Emitter, Value
from dpkernels.compiler.lowering.kernel_types import GLOBAL, I64, ITEM, ITEM_FIELDS, LOCAL, Item
from dpkernels.compiler.request import Argument

# (emitter, range, group size, number of groups) -> ITEM_FIELDS, each with a value per axis
Position = Callable[[Emitter, list, list, list], dict[str, list]]
_CODES = {
    "float": "d", "float32": "f", "float64": "d", "complex64": "ff", "complex128": "dd",
    "uint64": "Q",
}  # fmt: skip
_FORMATS = {"q": I64, "Q": I64, "f": ir.FloatType(), "d": ir.DoubleType()}


def numba_type(argument: Argument) -> types.Type:
    if argument.kind == "tuple":
        return types.Tuple([numba_type(member) for member in argument.members])
    if argument.kind == "none":
        return types.none
    dtype = kernel_types.scalar_type(argument.dtype)
    if argument.kind == "scalar":
        return dtype
    layout, space = (
        "C" if argument.contiguous else "A",
        GLOBAL if argument.kind == "array" else LOCAL,
    )
    return kernel_types.array_type(dtype, argument.rank, layout, space)


def _formats(argument: Argument) -> str:
    if argument.kind == "array":
        return "q" * argument.rank * (1 if argument.contiguous else 2)
    if argument.kind == "scalar":
        return _CODES.get(argument.dtype, "q")
    return "".join(map(_formats, argument.members))


def value_formats(rank: int, arguments: Sequence[Argument]) -> str:
    """The `struct` code of each parameter that follows the pointers."""
    return "q" * (1 if rank == 1 else 3 * rank) + "".join(map(_formats, arguments))


def _unpack(
    e: Emitter, argument: Argument, pointers: Iterator[ir.Value], values: Iterator[ir.Value]
) -> Value:
    kind, context, builder = numba_type(argument), e.context, e.builder
    match argument.kind:
        case "none":
            return Value(kind, context.get_dummy_value())
        case "local":
            return scratch.shared_array(e, argument.shape, kind.dtype)
        case "tuple":
            return e.pack([_unpack(e, member, pointers, values) for member in argument.members])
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
    compiled: CompileResult,
    rank: int,
    arguments: Sequence[Argument],
    position: Position,
    records: list[str],
    guard: bool,
) -> ir.Module:
    context = compiled.target_context
    module = context.create_module("entry")
    pointer_types = [
        context.get_data_type(numba_type(argument).dtype).as_pointer(GLOBAL)
        for argument in arguments
        if argument.kind == "array"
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
