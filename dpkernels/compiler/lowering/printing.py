"""`print`: a work-item appends its numbers to a record, which the host formats after the launch.

A driver's printf would need float64, and would bypass a notebook's output.
"""

from llvmlite import ir
from numba import types
from numba.core.errors import TypingError

from dpkernels.compiler import PRINTED_WORDS
from dpkernels.compiler.lowering import arithmetic
from dpkernels.compiler.lowering.cooperation import DEVICE
from dpkernels.compiler.lowering.emitter import Emitter, Value, is_float
from dpkernels.compiler.lowering.kernel_types import GLOBAL, I32, I64, WEAK, Exact

PrintCalls = list[list]  # for each kind of call, its template and the layouts of its values
_EXAMPLES = {
    "tuple": (),
    "vector": [],
    "complex": 0j,
    "?": False,
    "q": 0,
    "Q": 0,
    "f": 0.0,
    "d": 0.0,
}


def _layout(e: Emitter, value: Value, words: list[ir.Value]) -> list:
    """Append the value's words. A number's layout is its `struct` code."""
    kind = value.type
    if isinstance(kind, (types.StringLiteral, types.NoneType)):
        return ["constant", getattr(kind, "literal_value", None)]
    if isinstance(kind, types.DTypeSpec):
        return ["constant", str(kind.dtype).removesuffix(" storage")]
    if isinstance(kind, types.BaseTuple):
        return ["tuple", *(_layout(e, member, words) for member in e.members(value))]
    if value.lanes > 1:
        lanes = (
            arithmetic.lane(e, value, Value(types.literal(n), None)) for n in range(value.lanes)
        )
        return ["vector", *(_layout(e, lane, words) for lane in lanes)]
    if isinstance(kind, types.Complex):
        number = e.context.make_complex(e.builder, kind, value.ir)
        parts = (Value(kind.underlying_float, part) for part in (number.real, number.imag))
        return ["complex", *(_layout(e, part, words) for part in parts)]
    if not isinstance(kind, (types.Number, types.Boolean, Exact)):
        cure = "; print its elements, or a dl.load of them" if isinstance(kind, types.Array) else ""
        raise TypingError(
            f"print takes numbers, tuples, vectors and constant text, got {kind}{cure}"
        )
    value = e.settled(value)
    dtype = types.float64 if value.dtype == WEAK else value.dtype
    if is_float(dtype):
        value = arithmetic.reinterpret(e, value, types.Integer.from_bitwidth(dtype.bitwidth))
    words.append(e.cast(value, types.int64).ir)
    return [
        {types.float32: "f", types.float64: "d", types.boolean: "?", types.uint64: "Q"}.get(
            dtype, "q"
        )
    ]


def record(table: PrintCalls, template: str, e: Emitter, *values: Value) -> None:
    builder, words = e.builder, [e.call("dpk.work_item", I64, [], "readnone")]
    layouts = [_layout(e, value, words) for value in values]
    try:
        template.format(*(_EXAMPLES.get(each[0], each[-1]) for each in layouts))
    except (TypeError, ValueError) as error:
        raise TypingError(f"print: {error}") from None
    if [template, layouts] not in table:
        table.append([template, layouts])
    words.insert(0, I64(table.index([template, layouts]) + 1))
    printed = e.call("dpk.printed", I64.as_pointer(GLOBAL), [], "readnone")
    claimed = builder.bitcast(printed, I32.as_pointer(GLOBAL))
    # Once the record is full nothing more is claimed, or the count would wrap around.
    with builder.if_then(builder.icmp_unsigned("<=", builder.load(claimed), I32(PRINTED_WORDS))):
        claim = [claimed, I32(DEVICE), I32(0), I32(len(words))]
        start = builder.zext(e.call_builtin("__spirv_AtomicIAdd", I32, claim, "convergent"), I64)
        with builder.if_then(builder.icmp_signed("<=", start, I64(PRINTED_WORDS - len(words)))):
            for offset, word in enumerate(words, 1):
                builder.store(word, builder.gep(printed, [builder.add(start, I64(offset))]))
