"""The numba types that the kernel language adds, and their LLVM representations."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.datamodel import DataModelManager, models
from numba.core.typeconv import Conversion
from numba.core.typing import BaseContext
from numba_dpex.core.descriptor import dpex_kernel_target
from numba_dpex.core.types import USMNdArray

PRIVATE, GLOBAL, LOCAL = 0, 1, 3
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
ITEM_FIELDS = ("id", "range", "local_id", "local_range", "group_id", "group_range")
ITEM = ir.ArrayType(I64, 3 * len(ITEM_FIELDS))


def piece_sizes(lanes: int) -> list[int]:
    """SPIR-V's vectors have 2, 4, 8 or 16 lanes, so ours are made of such pieces."""
    return [16] * (lanes // 16) + [size for size in (8, 4, 2, 1) if lanes & size]


def shaped_like(element: ir.Type, model: ir.Type) -> ir.Type:
    return ir.VectorType(element, model.count) if isinstance(model, ir.VectorType) else element


def splat_constant(kind: ir.Type, value: float) -> ir.Constant:
    if isinstance(kind, ir.VectorType):
        return ir.Constant(kind, [kind.element(value)] * kind.count)
    return kind(value)


class Vector(types.Type):
    def __init__(self, dtype: types.Type, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"{dtype}x{lanes}")


class Narrow(types.Float):
    """An element of a float16 or bfloat16 array: 16 bits in memory, a float32 once loaded."""

    def __init__(self, name: str) -> None:
        types.Number.__init__(self, name)
        self.bitwidth = 32

    def can_convert_to(self, context: BaseContext, other: types.Type) -> Conversion | None:
        return context.can_convert(types.float32, other)

    def can_convert_from(self, context: BaseContext, other: types.Type) -> Conversion | None:
        return Conversion.unsafe if context.can_convert(other, types.float32) else None


class Weak(types.Float):
    """Python's float: it has 64 bits, and takes the type of any other float that it meets."""

    def __init__(self) -> None:
        types.Number.__init__(self, "float")
        self.bitwidth = 64

    def can_convert_to(self, context: BaseContext, other: types.Type) -> Conversion | None:
        return Conversion.unsafe if isinstance(other, (types.Number, types.Boolean)) else None

    def can_convert_from(self, context: BaseContext, other: types.Type) -> Conversion | None:
        return Conversion.safe if isinstance(other, (types.Integer, types.Boolean)) else None


WEAK = Weak()


class Exact(types.Type):
    """An integer result that neither int64 nor uint64 is sure to hold, as that of uint64 + int64.

    It is 64 bits and a sign; or, after a negative power, a fraction of the type `real`.
    """

    def __init__(self, real: types.Float) -> None:
        self.real = real
        super().__init__("int")

    @property
    def key(self) -> types.Float:
        return self.real

    def can_convert_to(self, context: BaseContext, other: types.Type) -> Conversion | None:
        return Conversion.unsafe if isinstance(other, (types.Number, types.Boolean)) else None

    def can_convert_from(self, context: BaseContext, other: types.Type) -> Conversion | None:
        return Conversion.safe if isinstance(other, (types.Integer, types.Boolean)) else None


WHOLE_NUMBERS = (types.Integer, types.Boolean, Exact)


def mixed_integers(kinds: Sequence[types.Type], real: types.Float) -> types.Type | None:
    """The type that holds these integers, where numba would choose float64; else None."""
    if not all(isinstance(kind, WHOLE_NUMBERS) for kind in kinds):
        return None
    if any(isinstance(kind, Exact) for kind in kinds):
        return Exact(real)
    if types.uint64 not in map(types.unliteral, kinds):
        return None
    signed = [kind for kind in kinds if getattr(kind, "signed", False)]
    positive = all(getattr(kind, "literal_value", -1) >= 0 for kind in signed)
    return types.uint64 if positive else Exact(real)


class Item(types.Type):
    """A work-item's position, or (`is_group`) the view of it that `get_group()` gives."""

    def __init__(self, rank: int, is_group: bool = False) -> None:
        self.rank, self.is_group = rank, is_group
        super().__init__(f"{'Group' if is_group else 'Item'}({rank})")


class Operation(types.Dummy):
    """A function of the language. `rule(emitter, *values)` emits its code."""

    def __init__(self, name: str, rule: Callable[..., Any]) -> None:
        self.rule = rule
        super().__init__(name)

    @property
    def key(self) -> object:
        return self.rule


class Method(types.Type):
    def __init__(self, item: Item, method: str) -> None:
        self.item, self.method = item, method
        super().__init__(f"{item}.{method}")


def widen_half(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    half = builder.bitcast(bits, shaped_like(ir.HalfType(), bits.type))
    return builder.fpext(half, shaped_like(ir.FloatType(), bits.type))


def narrow_half(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    half = builder.fptrunc(value, shaped_like(ir.HalfType(), value.type))
    return builder.bitcast(half, shaped_like(I16, value.type))


def widen_bfloat(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    wide = builder.zext(bits, shaped_like(I32, bits.type))
    high = builder.shl(wide, splat_constant(wide.type, 16))
    return builder.bitcast(high, shaped_like(ir.FloatType(), bits.type))


def narrow_bfloat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Round to nearest even by adding 0x7fff plus the lowest kept bit."""
    bits = builder.bitcast(value, shaped_like(I32, value.type))
    constant = functools.partial(splat_constant, bits.type)
    lowest = builder.and_(builder.lshr(bits, constant(16)), constant(1))
    rounded = builder.lshr(builder.add(builder.add(bits, constant(0x7FFF)), lowest), constant(16))
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.trunc(
        builder.select(is_nan, constant(0x7FC0), rounded), shaped_like(I16, bits.type)
    )


HALF, BFLOAT = Narrow("float16 storage"), Narrow("bfloat16 storage")
CONVERSIONS = {HALF: (widen_half, narrow_half), BFLOAT: (widen_bfloat, narrow_bfloat)}


def scalar_type(name: str) -> types.Type:
    special = {"float16": HALF, "bfloat16": BFLOAT, "bool": types.boolean, "float": WEAK}
    return special.get(name) or getattr(types, name)


@functools.cache
def array_type(dtype: types.Type, ndim: int, layout: str, space: int) -> types.Type:
    return USMNdArray(ndim, layout, dtype, addrspace=space)


class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        pieces = [
            ir.VectorType(element, n) if n > 1 else element for n in piece_sizes(vector.lanes)
        ]
        super().__init__(manager, vector, ir.LiteralStructType(pieces))


class _NarrowModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, narrow: Narrow) -> None:
        super().__init__(manager, narrow, ir.FloatType())

    def get_data_type(self) -> ir.Type:
        return I16

    def from_data(self, builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        return CONVERSIONS[self.fe_type][0](builder, value)

    def as_data(self, builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        return CONVERSIONS[self.fe_type][1](builder, value)

    def get_argument_type(self) -> ir.Type:
        return self.be_type

    get_return_type = get_argument_type


class _WeakModel(models.PrimitiveModel):
    def __init__(self, manager: object, weak: Weak) -> None:
        super().__init__(manager, weak, ir.DoubleType())


class _ExactModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, exact: Exact) -> None:
        flag, real = ir.IntType(1), manager.lookup(exact.real).get_value_type()
        super().__init__(manager, exact, ir.LiteralStructType([I64, flag, real, flag]))


class _ItemModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, item: types.Type) -> None:
        super().__init__(manager, item, ITEM)


_models = dpex_kernel_target.target_context.data_model_manager
_models.register(Vector, _VectorModel)
_models.register(Narrow, _NarrowModel)
_models.register(Weak, _WeakModel)
_models.register(Exact, _ExactModel)
_models.register(Item, _ItemModel)
_models.register(Method, _ItemModel)
_models.register(Operation, models.OpaqueModel)
