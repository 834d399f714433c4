"""Operators on scalar integers, with Python's values wherever 64 bits and a sign hold them.

Each is written once, on the low bits and the sign. LLVM drops the sign where nothing reads it.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir
from numba import types

from dpkernels.compiler.lowering import arithmetic
from dpkernels.compiler.lowering.emitter import RULES, Emitter, Value, is_signed
from dpkernels.compiler.lowering.kernel_types import I32, I64, Exact

_FALSE = ir.IntType(1)(0)
_BITWISE = {"and": "and_", "or": "or_", "xor": "xor"}


class _Integer(NamedTuple):
    """The number low - 2**64 * negative."""

    low: ir.Value
    negative: ir.Value


def _signed(b: ir.IRBuilder, low: ir.Value, negative: ir.Value) -> _Integer:
    return _Integer(low, b.and_(negative, b.icmp_unsigned("!=", low, I64(0))))


def _add(b: ir.IRBuilder, x: _Integer, y: _Integer) -> _Integer:
    low = b.add(x.low, y.low)
    no_carry = b.icmp_unsigned(">=", low, x.low)
    return _signed(b, low, b.select(b.xor(x.negative, y.negative), no_carry, x.negative))


def _subtract(b: ir.IRBuilder, x: _Integer, y: _Integer) -> _Integer:
    borrow = b.icmp_unsigned("<", x.low, y.low)
    negative = b.select(b.xor(x.negative, y.negative), x.negative, borrow)
    return _signed(b, b.sub(x.low, y.low), negative)


def _multiply(b: ir.IRBuilder, x: _Integer, y: _Integer) -> _Integer:
    return _signed(b, b.mul(x.low, y.low), b.xor(x.negative, y.negative))


def _floor_divide(b: ir.IRBuilder, x: _Integer, y: _Integer) -> _Integer:
    """x // y is -x // -y, and for negative x and positive y it is ~(~x // y). By 0 it is 0."""
    top, bottom = (b.select(y.negative, b.neg(each.low), each.low) for each in (x, y))
    flipped = _signed(b, top, b.not_(x.negative)).negative
    negative = b.select(y.negative, flipped, x.negative)
    mask, by_zero = b.sext(negative, I64), b.icmp_unsigned("==", bottom, I64(0))
    low = b.xor(b.udiv(b.xor(top, mask), b.select(by_zero, I64(1), bottom)), mask)
    return _Integer(b.select(by_zero, I64(0), low), b.and_(negative, b.not_(by_zero)))


def _remainder(b: ir.IRBuilder, x: _Integer, y: _Integer) -> _Integer:
    rest = b.sub(x.low, b.mul(_floor_divide(b, x, y).low, y.low))
    return _signed(b, b.select(b.icmp_unsigned("==", y.low, I64(0)), I64(0), rest), y.negative)


def _shifted(b: ir.IRBuilder, instruction: str, bits: ir.Value, count: ir.Value) -> ir.Value:
    moved = getattr(b, instruction)(bits, b.and_(count, I64(63)))
    return b.select(b.icmp_unsigned("<", count, I64(64)), moved, I64(0))


def _shift_left(b: ir.IRBuilder, x: _Integer, count: _Integer) -> _Integer:
    return _signed(b, _shifted(b, "shl", x.low, count.low), x.negative)


def _shift_right(b: ir.IRBuilder, x: _Integer, count: _Integer) -> _Integer:
    mask = b.sext(x.negative, I64)
    return _Integer(b.xor(_shifted(b, "lshr", b.xor(x.low, mask), count.low), mask), x.negative)


def _power(b: ir.IRBuilder, x: _Integer, exponent: _Integer) -> _Integer:
    """By repeated squaring."""
    before, loop, after = b.block, b.append_basic_block(), b.append_basic_block()
    b.branch(loop)
    b.position_at_end(loop)
    phis = product, factor, left = b.phi(I64), b.phi(I64), b.phi(I64)
    following = (
        b.select(b.trunc(left, _FALSE.type), b.mul(product, factor), product),
        b.mul(factor, factor),
        b.lshr(left, I64(1)),
    )
    for phi, first, later in zip(phis, (I64(1), x.low, exponent.low), following):
        phi.add_incoming(first, before)
        phi.add_incoming(later, loop)
    b.cbranch(b.icmp_unsigned("!=", following[2], I64(0)), loop, after)
    b.position_at_end(after)
    return _signed(b, following[0], b.and_(x.negative, b.trunc(exponent.low, _FALSE.type)))


def _bitwise(instruction: str, b: ir.IRBuilder, x: _Integer, y: _Integer) -> _Integer:
    return _Integer(*map(getattr(b, instruction), x, y))


_OPERATIONS: dict[str, Callable[[ir.IRBuilder, _Integer, _Integer], _Integer]] = {
    "add": _add,
    "sub": _subtract,
    "mul": _multiply,
    "floordiv": _floor_divide,
    "mod": _remainder,
    "lshift": _shift_left,
    "rshift": _shift_right,
    "power": _power,
    **{name: functools.partial(_bitwise, method) for name, method in _BITWISE.items()},
}


def _may_be_negative(value: Value) -> bool:
    signed = is_signed(value.dtype) or isinstance(value.dtype, Exact)
    return signed and getattr(value.type, "literal_value", -1) < 0


def _result_type(name: str, e: Emitter, x: Value, y: Value) -> types.Type:
    """int64, but uint64 among unsigned numbers, as in NumPy, and `Exact` where either could be
    wrong."""
    dtypes = [x.dtype] if name in ("lshift", "rshift", "power") else [x.dtype, y.dtype]
    if name in _BITWISE and all(dtype == types.boolean for dtype in dtypes):
        return types.boolean
    exact, signed = Exact(e.default_float), any(map(is_signed, dtypes))
    if exact in dtypes or (name == "power" and _may_be_negative(y)):
        return exact
    if types.uint64 in dtypes:
        return exact if signed else types.uint64
    return types.int64 if signed or types.boolean in dtypes else exact


def _binary(name: str, e: Emitter, x: Value, y: Value) -> Value:
    b, dtype = e.builder, _result_type(name, e, x, y)
    if dtype == types.boolean:
        return arithmetic.binary(name, e, x, y)
    first, second = (
        _Integer(e.cast(each, types.uint64).ir, arithmetic.is_negative(e, each).ir)
        for each in (x, y)
    )
    result = _OPERATIONS[name](b, first, second)
    if not isinstance(dtype, Exact):
        return Value(dtype, result.low)
    fractional = second.negative if name == "power" else _FALSE
    for each in (x, y):
        if isinstance(each.dtype, Exact):
            fractional = b.or_(fractional, e.fields(each).fractional.ir)
    if fractional is _FALSE or name in (*_BITWISE, "lshift", "rshift"):
        return e.exact(dtype, *result, e.constant(0, dtype.real).ir, _FALSE)
    real = RULES[name](e, e.cast(x, dtype.real), e.cast(y, dtype.real))
    whole = e.cast(e.cast(real, types.int64), dtype)
    low, negative = (
        b.select(fractional, truncated.ir, part) for truncated, part in zip(e.fields(whole), result)
    )
    return e.exact(dtype, low, negative, real.ir, fractional)


def _negate(e: Emitter, x: Value) -> Value:
    return _binary("sub", e, e.constant(0, x.dtype if x.dtype == types.uint64 else types.int64), x)


def _invert(e: Emitter, x: Value) -> Value:
    if isinstance(x.dtype, Exact):
        return _binary("xor", e, x, e.constant(-1))
    return arithmetic.invert(e, x)


def _absolute(e: Emitter, x: Value) -> Value:
    if not isinstance(x.dtype, Exact):
        return arithmetic.abs_(e, x)
    return arithmetic.where(e, arithmetic.compare("<", e, x, e.constant(0)), _negate(e, x), x)


def _unchanged(e: Emitter, x: Value) -> Value:
    return e.cast(x, x.dtype)


# What takes the place of a rule when all its operands are scalar integers.
IN_PLACE_OF: dict[Callable[..., Value | None], Callable[..., Value]] = {
    **{RULES[name]: functools.partial(_binary, name) for name in _OPERATIONS},
    **{RULES[name]: _unchanged for name in ("floor", "ceil", "trunc")},
    RULES["neg"]: _negate,
    RULES["invert"]: _invert,
    RULES["abs"]: _absolute,
}


def to_integer(e: Emitter, x: Value) -> Value:
    """`int(x)`."""
    if not isinstance(x.dtype, Exact):
        return e.cast(x, x.dtype if isinstance(x.dtype, types.Integer) else types.int64)
    low, negative, real, _ = (field.ir for field in e.fields(x))
    return e.exact(x.dtype, low, negative, real, _FALSE)


def divide_with_remainder(e: Emitter, x: Value, y: Value) -> Value:
    """`divmod(x, y)`."""
    rules = RULES["floordiv"], RULES["mod"]
    whole = not any(isinstance(each.dtype, types.Float) or each.lanes > 1 for each in (x, y))
    return e.pack([(IN_PLACE_OF[rule] if whole else rule)(e, x, y) for rule in rules])


def _by_lanes(scalar_rule: Callable[..., Value], e: Emitter, a: Value, b: Value) -> Value:
    a, b = e.promote(a, b)

    def piece(*operands: ir.Value) -> ir.Value:
        result, is_vector = operands[0], isinstance(operands[0].type, ir.VectorType)
        for lane in map(I32, range(getattr(result.type, "count", 1))):
            own = (e.builder.extract_element(x, lane) if is_vector else x for x in operands)
            found = e.cast(scalar_rule(e, *(Value(a.dtype, x) for x in own)), a.dtype).ir
            result = e.builder.insert_element(result, found, lane) if is_vector else found
        return result

    return e.lanewise(piece, a.dtype, a, b)


# Hardware divides no vectors of integers.
FOR_VECTORS = {
    each: functools.partial(_by_lanes, IN_PLACE_OF[each])
    for each in (arithmetic.mod, arithmetic.floordiv)
}
