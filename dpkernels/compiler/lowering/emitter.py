"""The small toolkit with which the language's functions emit LLVM IR."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils, imputils
from numba.core.base import BaseContext
from numba.core.errors import TypingError

from dpkernels.compiler.lowering.kernel_types import (
    I32,
    I64,
    WEAK,
    Exact,
    Narrow,
    Vector,
    mixed_integers,
    piece_sizes,
    shaped_like,
    splat_constant,
)

Instruction: TypeAlias = ir.Value
RULES: dict[str, Callable[..., Any]] = {}


def rule(function: Callable[..., Any]) -> Callable[..., Any]:
    """Register what a call of the language's function of this name emits."""
    RULES[function.__name__.rstrip("_")] = function
    return function


class Value(NamedTuple):
    type: types.Type
    ir: Instruction

    @property
    def dtype(self) -> types.Type:
        return element_of(self.type)

    @property
    def lanes(self) -> int:
        return self.type.lanes if isinstance(self.type, Vector) else 1


class ExactFields(NamedTuple):
    low: Value
    negative: Value
    real: Value
    fractional: Value  # whether `real` is the number; the first two are then its whole part


def element_of(kind: types.Type) -> types.Type:
    kind = kind.dtype if isinstance(kind, Vector) else types.unliteral(kind)
    return types.float32 if isinstance(kind, Narrow) else kind


def is_float(dtype: types.Type) -> bool:
    return isinstance(dtype, types.Float)


def is_signed(dtype: types.Type) -> bool:
    return isinstance(dtype, types.Integer) and dtype.signed


def constant_of(value: Value, what: str) -> Any:
    """The Python value of a compile-time constant: an integer, a flag or a tuple of integers."""
    if isinstance(value.type, types.BaseTuple):
        return tuple(constant_of(Value(member, None), what) for member in value.type)
    if not isinstance(value.type, types.Literal):
        raise TypingError(
            f"{what} must be a compile-time constant, got a run-time {value.type}; use a "
            "parameter annotated with dl.constexpr, or the index of a dl.static_range"
        )
    return value.type.literal_value


def dtype_of(value: Value) -> types.Type:
    if not isinstance(value.type, types.DTypeSpec):
        raise TypingError(f"expected a dtype such as dl.float32 or x.dtype, got {value.type}")
    return element_of(value.type.dtype)


def type_code(kind: ir.Type) -> str:
    """LLVM's suffix for an overloaded function: f32, v16f32, p1i64."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{type_code(kind.element)}"
    if isinstance(kind, ir.PointerType):
        return f"p{kind.addrspace}{type_code(kind.pointee)}"
    return {"float": "f32", "double": "f64"}.get(str(kind), str(kind))


def mangled(name: str, kinds: Sequence[ir.Type]) -> str:
    """The Itanium name by which the SPIR-V translator knows a built-in function."""

    def code(kind: ir.Type) -> str:
        if isinstance(kind, ir.VectorType):
            return f"Dv{kind.count}_{code(kind.element)}"
        if isinstance(kind, ir.PointerType):
            return f"PU3AS{kind.addrspace}{code(kind.pointee)}"
        return {"float": "f", "double": "d", "i32": "i", "i64": "l"}[str(kind)]

    codes = [code(kind) for kind in kinds]
    repeats = [
        "S_" if text[0] == "D" and text in codes[:n] else text for n, text in enumerate(codes)
    ]
    return f"_Z{len(name)}{name}{''.join(repeats) or 'v'}"


class Emitter:
    def __init__(
        self, context: BaseContext, builder: ir.IRBuilder, default_float: types.Type
    ) -> None:
        self.context, self.builder, self.default_float = context, builder, default_float

    def constant(self, number: complex, dtype: types.Type = types.int64) -> Value:
        return Value(dtype, self.context.get_constant(dtype, number))

    def index(self, value: Value | int) -> ir.Value:
        if isinstance(value, int):
            value = self.constant(value)
        if not isinstance(value.type, (types.Integer, Exact)):
            raise TypingError(f"an index must be an integer, got {value.type}")
        return self.cast(value, types.int64).ir

    def call(
        self, name: str, result: ir.Type, arguments: Sequence[ir.Value], *traits: str
    ) -> ir.Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        if not name.startswith("llvm."):
            function.calling_convention = "spir_func"
            for trait in ("nounwind", *traits):
                function.attributes.add(trait)
        return self.builder.call(function, arguments)

    def call_builtin(
        self, name: str, result: ir.Type, arguments: Sequence[ir.Value], *traits: str
    ) -> ir.Value:
        kinds = [argument.type for argument in arguments]
        return self.call(mangled(name, kinds), result, arguments, *traits)

    def splat(self, scalar: ir.Value, size: int) -> ir.Value:
        if size == 1:
            return scalar
        kind = ir.VectorType(scalar.type, size)
        single = self.builder.insert_element(ir.Constant(kind, ir.Undefined), scalar, I32(0))
        return self.builder.shuffle_vector(
            single, single, ir.Constant(ir.VectorType(I32, size), None)
        )

    def shuffle(self, first: ir.Value, second: ir.Value, order: Sequence[int]) -> ir.Value:
        mask = ir.Constant(ir.VectorType(I32, len(order)), list(order))
        return self.builder.shuffle_vector(first, second, mask)

    def split(self, value: Value, lanes: int) -> list[ir.Value]:
        """The pieces of a vector, or of a scalar repeated in every lane."""
        sizes = piece_sizes(lanes)
        if value.lanes == 1:
            spread = {size: self.splat(value.ir, size) for size in sorted(set(sizes))}
            return [spread[size] for size in sizes]
        if value.lanes != lanes:
            raise TypingError(f"vectors of {value.lanes} and {lanes} lanes cannot be combined")
        return [self.builder.extract_value(value.ir, n) for n in range(len(sizes))]

    def join(self, pieces: Sequence[ir.Value], dtype: types.Type, lanes: int) -> Value:
        if lanes == 1:
            return Value(dtype, pieces[0])
        return Value(Vector(dtype, lanes), cgutils.make_anonymous_struct(self.builder, pieces))

    def lanewise(
        self, function: Callable[..., ir.Value], dtype: types.Type, *values: Value
    ) -> Value:
        lanes = max(value.lanes for value in values)
        pieces = zip(*(self.split(value, lanes) for value in values))
        return self.join([function(*operands) for operands in pieces], dtype, lanes)

    def members(self, value: Value) -> list[Value]:
        if not isinstance(value.type, types.BaseTuple):
            raise TypingError(f"expected a tuple, got {value.type}")
        return [
            Value(kind, self.builder.extract_value(value.ir, n))
            for n, kind in enumerate(value.type)
        ]

    def pack(self, values: Sequence[Value]) -> Value:
        kind = types.Tuple([value.type for value in values])
        return Value(kind, self.context.make_tuple(self.builder, kind, [v.ir for v in values]))

    def exact(self, dtype: Exact, *fields: ir.Value) -> Value:
        return Value(dtype, cgutils.make_anonymous_struct(self.builder, fields))

    def fields(self, value: Value) -> ExactFields:
        kinds = (types.uint64, types.boolean, value.dtype.real, types.boolean)
        return ExactFields(
            *(Value(kind, self.builder.extract_value(value.ir, n)) for n, kind in enumerate(kinds))
        )

    def settled(self, value: Value) -> Value:
        """The value in a type that hardware has."""
        return self.cast(value, types.int64) if isinstance(value.dtype, Exact) else value

    def strong(self, value: Value) -> Value:
        """Also in a type that a vector or an array can have."""
        return self.cast(value, types.float32) if value.dtype == WEAK else self.settled(value)

    def before_narrowing(self, value: Value) -> Value:
        """A float32 that rounds to 16 bits as the value itself would. From 64 bits, that takes
        rounding to odd: the nearest float32 may be a tie that the value is not."""
        single, b = self.cast(value, types.float32), self.builder
        if not is_float(value.dtype) or value.dtype.bitwidth < 64:
            return single

        def odd(wide: ir.Value, near: ir.Value) -> ir.Value:
            back, bits = b.fpext(near, wide.type), b.bitcast(near, shaped_like(I32, near.type))
            negative = b.icmp_signed("<", bits, splat_constant(bits.type, 0))
            above, below = (b.zext(b.fcmp_ordered(x, back, wide), bits.type) for x in "><")
            truncated = b.sub(bits, b.select(negative, below, above))
            return b.bitcast(b.or_(truncated, b.or_(above, below)), near.type)

        return self.lanewise(odd, types.float32, value, single)

    def _to_exact(self, value: Value, dtype: Exact) -> Value:
        low, no = self.cast(value, types.int64).ir, cgutils.false_bit
        negative = self.builder.icmp_signed("<", low, I64(0)) if is_signed(value.dtype) else no
        return self.exact(dtype, low, negative, self.constant(0, dtype.real).ir, no)

    def _from_exact(self, value: Value, dtype: types.Type) -> Value:
        builder, (low, negative, real, fractional) = self.builder, self.fields(value)
        if isinstance(dtype, types.Integer):
            return self.cast(low, dtype)
        if isinstance(dtype, types.Complex):
            return self.cast(self.cast(value, dtype.underlying_float), dtype)
        size = builder.select(negative.ir, builder.neg(low.ir), low.ir)
        whole = self.cast(Value(types.uint64, size), dtype).ir
        if is_float(dtype):
            whole = builder.select(negative.ir, builder.fsub(whole.type(0), whole), whole)
        return Value(dtype, builder.select(fractional.ir, self.cast(real, dtype).ir, whole))

    def cast(self, value: Value, dtype: types.Type) -> Value:
        source, builder = value.dtype, self.builder
        if not isinstance(source, (types.Number, types.Boolean, Exact)):
            raise TypingError(f"expected a number or a vector, got {value.type}")
        if isinstance(source, Exact):
            return value if source == dtype else self._from_exact(value, dtype)
        if isinstance(dtype, Exact):
            return self._to_exact(value, dtype)
        if value.lanes == 1:
            return Value(dtype, self.context.cast(builder, value.ir, source, dtype))

        def convert(piece: ir.Value) -> ir.Value:
            kind = shaped_like(self.context.get_value_type(dtype), piece.type)
            if dtype == types.boolean:
                compare = builder.fcmp_unordered if is_float(source) else builder.icmp_signed
                return compare("!=", piece, ir.Constant(piece.type, None))
            if is_float(source) and not is_float(dtype):
                return (builder.fptosi if dtype.signed else builder.fptoui)(piece, kind)
            if is_float(source):
                wider = dtype.bitwidth > source.bitwidth
                return (builder.fpext if wider else builder.fptrunc)(piece, kind)
            if is_float(dtype):
                return (builder.sitofp if is_signed(source) else builder.uitofp)(piece, kind)
            if dtype.bitwidth < getattr(source, "bitwidth", 1):
                return builder.trunc(piece, kind)
            return (builder.sext if is_signed(source) else builder.zext)(piece, kind)

        return value if source == dtype else self.lanewise(convert, dtype, value)

    def promote(self, *values: Value, to_float: bool = False) -> list[Value]:
        """Cast to one type. An integer or a Python float never widens a float, nor a scalar a
        vector."""
        dtypes = [value.dtype for value in values]
        vectors = {value.dtype for value in values if value.lanes > 1}
        floats = [dtype for dtype in dtypes if is_float(dtype)]
        if len(vectors) > 1 or (vectors and (floats or to_float) and not is_float(*vectors)):
            listed = ", ".join(str(value.type) for value in values)
            raise TypingError(f"cannot compute with ({listed}); convert with dl.cast first")
        if vectors:
            (dtype,) = vectors
        elif floats and not any(isinstance(dtype, types.Complex) for dtype in dtypes):
            dtype = max(floats, key=lambda dtype: 0 if dtype == WEAK else dtype.bitwidth)
        elif to_float:
            dtype = self.default_float
        else:
            dtype = mixed_integers([value.type for value in values], self.default_float)
            dtype = dtype or self.context.typing_context.unify_types(*dtypes)
        return [self.cast(value, dtype) for value in values]


CASTS = imputils.Registry("dpkernels")


@CASTS.lower_cast(Exact, types.Number)
@CASTS.lower_cast(Exact, types.Boolean)
@CASTS.lower_cast(types.Integer, Exact)
@CASTS.lower_cast(types.Boolean, Exact)
def _cast_for_numba(
    context: BaseContext,
    builder: ir.IRBuilder,
    source: types.Type,
    target: types.Type,
    value: ir.Value,
) -> ir.Value:
    return Emitter(context, builder, None).cast(Value(source, value), element_of(target)).ir


@CASTS.lower_cast(types.Float, Narrow)
def _narrowed_for_numba(
    context: BaseContext,
    builder: ir.IRBuilder,
    source: types.Type,
    target: types.Type,
    value: ir.Value,
) -> ir.Value:
    return Emitter(context, builder, None).before_narrowing(Value(source, value)).ir
