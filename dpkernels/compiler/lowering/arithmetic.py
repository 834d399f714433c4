"""Operators and mathematical functions, for scalars and vectors alike."""

import functools
import operator
from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core.errors import TypingError

from dpkernels.compiler.lowering import kernel_types
from dpkernels.compiler.lowering.emitter import (
    RULES,
    Emitter,
    Value,
    constant_of,
    dtype_of,
    is_float,
    is_signed,
    rule,
    type_code,
)
from dpkernels.compiler.lowering.kernel_types import I32, WHOLE_NUMBERS, Exact, shaped_like

MAX_LANES = 1024
OPENCL_MATH = {
    "sin", "cos", "tan", "asin", "acos", "atan", "atan2",
    "sinh", "cosh", "tanh", "asinh", "acosh", "atanh",
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "cbrt", "pow", "hypot",
    "erf", "erfc", "tgamma", "lgamma",
    "floor", "ceil", "trunc", "rint", "fabs", "copysign", "fmod", "nextafter",
}  # fmt: skip
_INSTRUCTIONS = {  # for floats, for signed integers, for unsigned integers and booleans
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "truediv": ("fdiv", None, None),
    "and": (None, "and_", "and_"),
    "or": (None, "or_", "or_"),
    "xor": (None, "xor", "xor"),
}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


def binary(name: str, e: Emitter, a: Value, b: Value) -> Value:
    a, b = e.promote(a, b, to_float=name == "truediv")
    instruction = _INSTRUCTIONS[name][0 if is_float(a.dtype) else 1 if is_signed(a.dtype) else 2]
    if instruction is None or (a.dtype == types.boolean and name in ("add", "sub")):
        raise TypingError(f"the operator {name!r} does not take {a.type} and {b.type}")
    return e.lanewise(getattr(e.builder, instruction), a.dtype, a, b)


def shift(left: bool, e: Emitter, x: Value, count: Value) -> Value:
    """As in NumPy, a count past the width, or below 0, shifts every bit out."""
    x, moved = e.promote(x, count)
    if not isinstance(x.dtype, types.Integer):
        raise TypingError(f"a shift takes integers, got {x.type} and {count.type}")
    last = e.constant(x.dtype.bitwidth - 1, x.dtype)
    fits = binary("xor", e, compare("<=", e, count, last), is_negative(e, count))
    keeps_sign = x.dtype.signed and not left
    instruction = e.builder.shl if left else e.builder.ashr if keeps_sign else e.builder.lshr
    result = e.lanewise(instruction, x.dtype, x, where(e, fits, moved, last))
    return result if keeps_sign else where(e, fits, result, e.constant(0, x.dtype))


def is_negative(e: Emitter, x: Value) -> Value:
    if isinstance(x.dtype, Exact):
        return e.fields(x).negative
    if is_signed(x.dtype):
        return compare("<", e, x, e.constant(0, x.dtype))
    return e.constant(False, types.boolean)


def _lacks_common_type(a: Value, b: Value) -> bool:
    """Whether two integers would change in being cast to one type."""
    if not all(isinstance(each.dtype, WHOLE_NUMBERS) for each in (a, b)):
        return False
    if a.lanes == b.lanes == 1:
        return isinstance(kernel_types.mixed_integers([a.type, b.type], types.float32), Exact)
    vector, other = (a, b) if a.lanes > 1 else (b, a)
    if isinstance(other.type, types.IntegerLiteral) and isinstance(vector.dtype, types.Integer):
        return not vector.dtype.minval <= other.type.literal_value <= vector.dtype.maxval
    return a.dtype != b.dtype


def _compare_integers(symbol: str, e: Emitter, a: Value, b: Value) -> Value:
    """By sign, and then by the low 64 bits."""
    signs = is_negative(e, b), is_negative(e, a)
    lows = (e.cast(each, types.uint64) for each in (a, b))
    result = where(
        e, binary("xor", e, *signs), compare(symbol, e, *signs), compare(symbol, e, *lows)
    )
    for each in (a, b):
        if isinstance(each.dtype, Exact):
            reals = (e.cast(operand, each.dtype.real) for operand in (a, b))
            result = where(e, e.fields(each).fractional, compare(symbol, e, *reals), result)
    return result


def compare(symbol: str, e: Emitter, a: Value, b: Value) -> Value:
    if _lacks_common_type(a, b):
        return _compare_integers(symbol, e, a, b)
    a, b = e.promote(a, b)
    if is_float(a.dtype):
        method = e.builder.fcmp_unordered if symbol == "!=" else e.builder.fcmp_ordered
    else:
        method = e.builder.icmp_signed if is_signed(a.dtype) else e.builder.icmp_unsigned
    return e.lanewise(functools.partial(method, symbol), types.boolean, a, b)


def math_function(name: str, e: Emitter, *values: Value) -> Value:
    expected = 2 if name in ("atan2", "pow", "hypot", "copysign", "fmod", "nextafter") else 1
    if len(values) != expected or any(isinstance(v.dtype, types.Complex) for v in values):
        listed = ", ".join(str(value.type) for value in values)
        raise TypingError(f"{name} takes {expected} real argument(s) in a kernel, got ({listed})")
    operands = e.promote(*values, to_float=True)
    return e.lanewise(
        lambda *pieces: e.call_builtin(name, pieces[0].type, pieces, "readnone"),
        operands[0].dtype,
        *operands,
    )


RULES.update({name: functools.partial(binary, name) for name in _INSTRUCTIONS})
RULES.update(lshift=functools.partial(shift, True), rshift=functools.partial(shift, False))
RULES.update({name: functools.partial(compare, sign) for name, sign in _COMPARISONS.items()})
RULES.update({name: functools.partial(math_function, name) for name in OPENCL_MATH})


@rule
def where(e: Emitter, condition: Value, a: Value, b: Value) -> Value:
    a, b = e.promote(a, b)
    if condition.lanes > 1:
        a, b = e.strong(a), e.strong(b)
    if isinstance(a.dtype, Exact):
        pairs = zip(e.fields(a), e.fields(b))
        return e.exact(a.dtype, *(where(e, condition, *pair).ir for pair in pairs))
    return e.lanewise(e.builder.select, a.dtype, e.cast(condition, types.boolean), a, b)


@rule
def neg(e: Emitter, x: Value) -> Value:
    # Not fneg, which llvmlite emits for scalars alone. -0.0 - x gives the same.
    return binary("sub", e, e.constant(-0.0 if is_float(x.dtype) else 0, x.dtype), x)


@rule
def pos(e: Emitter, x: Value) -> Value:
    return e.cast(x, x.dtype)


@rule
def invert(e: Emitter, x: Value) -> Value:
    return binary("xor", e, x, e.cast(e.constant(-1), x.dtype))


@rule
def abs_(e: Emitter, x: Value) -> Value:
    if isinstance(x.dtype, types.Complex):
        parts = e.context.make_complex(e.builder, x.dtype, x.ir)
        real = x.dtype.underlying_float
        return math_function("hypot", e, Value(real, parts.real), Value(real, parts.imag))
    if is_float(x.dtype):
        return math_function("fabs", e, x)
    if not is_signed(x.dtype):
        return pos(e, x)
    return where(e, compare("<", e, x, e.constant(0, x.dtype)), neg(e, x), x)


@rule
def power(e: Emitter, x: Value, exponent: Value) -> Value:
    if isinstance(exponent.type, types.IntegerLiteral) and 1 <= exponent.type.literal_value <= 4:
        factors = [x] * exponent.type.literal_value
        return functools.reduce(functools.partial(binary, "mul", e), factors)
    return math_function("pow", e, x, exponent)


@rule
def mod(e: Emitter, a: Value, b: Value) -> Value:
    """Python's remainder, which takes the divisor's sign."""
    rest = math_function("fmod", e, a, b)
    zero = e.constant(0, rest.dtype)
    differ = binary("xor", e, compare("<", e, rest, zero), compare("<", e, b, zero))
    moved = where(e, differ, binary("add", e, rest, b), rest)
    return where(e, compare("==", e, rest, zero), math_function("copysign", e, zero, b), moved)


@rule
def floordiv(e: Emitter, a: Value, b: Value) -> Value:
    """(a - fmod(a, b)) / b is whole but for rounding, and one too high if the signs differ."""
    rest, plain = math_function("fmod", e, a, b), binary("truediv", e, a, b)
    zero = e.constant(0, rest.dtype)
    differ = binary("xor", e, compare("<", e, rest, zero), compare("<", e, b, zero))
    too_high = e.cast(binary("and", e, differ, compare("!=", e, rest, zero)), rest.dtype)
    near = binary("sub", e, binary("truediv", e, binary("sub", e, a, rest), b), too_high)
    below = math_function("floor", e, near)
    rounds_up = compare(">", e, binary("sub", e, near, below), e.constant(0.5, rest.dtype))
    whole = binary("add", e, below, e.cast(rounds_up, rest.dtype))
    whole = where(e, compare("==", e, near, zero), math_function("copysign", e, zero, plain), whole)
    return where(e, compare("==", e, b, zero), plain, whole)


@rule
def isnan(e: Emitter, x: Value) -> Value:
    return compare("!=", e, e.settled(x), e.settled(x))


@rule
def isinf(e: Emitter, x: Value) -> Value:
    size = math_function("fabs", e, x)
    return compare("==", e, size, e.constant(float("inf"), size.dtype))


@rule
def isfinite(e: Emitter, x: Value) -> Value:
    size = math_function("fabs", e, x)
    return compare("<", e, size, e.constant(float("inf"), size.dtype))


def extreme(symbol: str, e: Emitter, *values: Value) -> Value:
    """max or min, which pass a NaN on from either side."""

    def choose(a: Value, b: Value) -> Value:
        keep = compare(symbol, e, a, b)
        return where(e, binary("or", e, keep, isnan(e, a)) if is_float(a.dtype) else keep, a, b)

    if len(values) == 1 and not isinstance(values[0].type, types.BaseTuple):
        raise TypingError(
            f"max and min take several numbers or a tuple, got one {values[0].type}; "
            "write a loop, or use dl.lane_max or dl.lane_min on a vector"
        )
    operands = e.members(values[0]) if len(values) == 1 else values
    return functools.reduce(choose, e.promote(*operands))


RULES["max"] = functools.partial(extreme, ">")
RULES["min"] = functools.partial(extreme, "<")


def fused_multiply_add(e: Emitter, *pieces: ir.Value) -> ir.Value:
    return e.call(f"llvm.fma.{type_code(pieces[0].type)}", pieces[0].type, pieces)


@rule
def fma(e: Emitter, a: Value, b: Value, c: Value) -> Value:
    operands = e.promote(a, b, c, to_float=True)
    return e.lanewise(functools.partial(fused_multiply_add, e), operands[0].dtype, *operands)


@rule
def cast(e: Emitter, value: Value, dtype: Value) -> Value:
    return e.cast(value, dtype_of(dtype))


@rule
def float_(e: Emitter, value: Value) -> Value:
    return e.cast(value, e.default_float)


@rule
def round_(e: Emitter, value: Value) -> Value:
    if isinstance(value.dtype, Exact):
        fields = e.fields(value)
        return where(e, fields.fractional, round_(e, fields.real), value)
    whole = math_function("rint", e, value) if is_float(value.dtype) else value
    return e.cast(whole, types.uint64 if value.dtype == types.uint64 else types.int64)


def reinterpret(e: Emitter, value: Value, dtype: types.Type) -> Value:
    if getattr(value.dtype, "bitwidth", 1) != getattr(dtype, "bitwidth", 0):
        raise TypingError(f"bitcast needs types of one size, got {value.dtype} and {dtype}")
    element = e.context.get_value_type(dtype)
    return e.lanewise(lambda x: e.builder.bitcast(x, shaped_like(element, x.type)), dtype, value)


@rule
def bitcast(e: Emitter, value: Value, dtype: Value) -> Value:
    fits = getattr(dtype_of(dtype), "bitwidth", 0) == 64
    return reinterpret(e, e.settled(value) if fits else e.strong(value), dtype_of(dtype))


@rule
def from_half_bits(e: Emitter, bits: Value) -> Value:
    widen = functools.partial(kernel_types.widen_half, e.builder)
    return e.lanewise(widen, types.float32, e.cast(bits, types.uint16))


@rule
def to_half_bits(e: Emitter, value: Value) -> Value:
    narrow = functools.partial(kernel_types.narrow_half, e.builder)
    return e.lanewise(narrow, types.uint16, e.before_narrowing(value))


def lane_count(lanes: Value) -> int:
    count = constant_of(lanes, "the number of lanes")
    if not 1 <= count <= MAX_LANES:
        raise TypingError(f"a vector has 1 to {MAX_LANES} lanes, got {count}")
    return count


@rule
def full(e: Emitter, lanes: Value, value: Value, dtype: Value | None = None) -> Value:
    value = e.cast(value, e.strong(value).dtype if dtype is None else dtype_of(dtype))
    return e.join(e.split(value, lane_count(lanes)), value.dtype, lane_count(lanes))


def across_lanes(operation: str, e: Emitter, vector: Value) -> Value:
    """Combine the pieces of equal size, halving the largest, until one lane is left."""
    if operation == "add" and vector.dtype == types.boolean:
        vector = e.cast(vector, types.int32)
    waiting: dict[int, list[Value]] = {size: [] for size in (16, 8, 4, 2, 1)}
    for size, piece in zip(kernel_types.piece_sizes(vector.lanes), e.split(vector, vector.lanes)):
        waiting[size].append(e.join([piece], vector.dtype, size))
    for size, values in waiting.items():
        while len(values) > 1:
            values.append(RULES[operation](e, values.pop(0), values.pop(0)))
        if values and size > 1:
            (piece,) = e.split(values[0], size)
            for lanes in (range(size // 2), range(size // 2, size)):
                single = size == 2 and e.builder.extract_element(piece, I32(lanes[0]))
                half = single or e.shuffle(piece, piece, lanes)
                waiting[size // 2].append(e.join([half], vector.dtype, size // 2))
    return waiting[1][0]


RULES["lane_sum"] = functools.partial(across_lanes, "add")
RULES["lane_max"] = functools.partial(across_lanes, "max")
RULES["lane_min"] = functools.partial(across_lanes, "min")


@rule
def lane(e: Emitter, vector: Value, position: Value) -> Value:
    """`vector[position]`."""
    index = constant_of(position, "a vector's index")
    if not -vector.lanes <= index < vector.lanes:
        raise TypingError(f"index {index} is outside a vector of {vector.lanes} lanes")
    index %= vector.lanes
    pieces = iter(zip(kernel_types.piece_sizes(vector.lanes), e.split(vector, vector.lanes)))
    size, piece = next(pieces)
    while index >= size:
        index -= size
        size, piece = next(pieces)
    return Value(vector.dtype, e.builder.extract_element(piece, I32(index)) if size > 1 else piece)


def _operator_rules() -> dict[Callable[..., object], Callable[..., Value]]:
    found: dict[Callable[..., object], Callable[..., Value]] = dict.fromkeys(
        (operator.pow, operator.ipow, pow), power
    )
    others = ("lshift", "rshift", "mod", "floordiv", "neg", "pos", "invert")
    for name in (*_INSTRUCTIONS, *_COMPARISONS, *others):
        for spelling in (name, name + "_", "i" + name):
            if hasattr(operator, spelling):
                found[getattr(operator, spelling)] = RULES[name]
    return found


OPERATORS = _operator_rules()
