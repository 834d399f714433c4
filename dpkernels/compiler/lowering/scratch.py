"""Arrays that a kernel makes for itself: local, private and constant ones."""

import math
from collections.abc import Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba_dpex.kernel_api_impl.spirv.arrayobj import np_cfarray

from dpkernels.compiler.lowering import kernel_types
from dpkernels.compiler.lowering.emitter import Emitter, Value, constant_of, dtype_of, rule
from dpkernels.compiler.lowering.kernel_types import GLOBAL, I64, LOCAL, PRIVATE

MAX_PRIVATE_BYTES = 64 << 10


def _array_over(e: Emitter, data: ir.Value, shape: Sequence[int], dtype: types.Type) -> Value:
    kind = kernel_types.array_type(dtype, len(shape), "C", data.type.addrspace)
    sizes = e.pack([e.constant(size) for size in shape])
    return Value(
        kind, np_cfarray(e.context, e.builder, kind, sizes.type, sizes.ir, data)._getvalue()
    )


def module_memory(
    e: Emitter, size: int, dtype: types.Type, space: int, content: ir.Constant | None,
    name: str = "", alignment: int = 16,
) -> ir.Value:  # fmt: skip
    """With a `name`, all the functions of a kernel get the same memory."""
    block = ir.ArrayType(e.context.get_data_type(dtype), size)
    module = e.builder.module
    if (memory := module.globals.get(name)) is None:
        memory = ir.GlobalVariable(module, block, name or module.get_unique_name("block"), space)
        memory.linkage = "weak_odr" if name else "internal"
        memory.align, memory.initializer = alignment, block(content)
        memory.global_constant = space == GLOBAL
    start = e.builder.bitcast(memory, block.element.as_pointer(space))
    if space == LOCAL:  # the CPU driver gets constant addresses wrong where a branch chooses one
        start = e.builder.gep(start, [e.call("dpk.zero", kernel_types.I64, [], "readnone")])
    return start


def shared_array(e: Emitter, shape: Sequence[int], dtype: types.Type) -> Value:
    return _array_over(
        e, module_memory(e, math.prod(shape), dtype, LOCAL, ir.Undefined), shape, dtype
    )


def table(values: np.ndarray, e: Emitter) -> Value:
    """A NumPy array that the kernel reads as a constant."""
    dtype = kernel_types.scalar_type(values.dtype.name)
    numbers = (values.view(np.uint8) if dtype == types.boolean else values).ravel().tolist()
    return _array_over(
        e, module_memory(e, values.size, dtype, GLOBAL, numbers), values.shape, dtype
    )


def _constant_shape(shape: Value) -> tuple[int, ...]:
    sizes = constant_of(shape, "the shape of a local or private array")
    sizes = sizes if isinstance(sizes, tuple) else (sizes,)
    if not sizes or min(sizes) < 1:
        raise TypingError(f"a local or private array needs positive sizes, got {sizes}")
    return sizes


@rule
def local_array(e: Emitter, shape: Value, dtype: Value) -> Value:
    return shared_array(e, _constant_shape(shape), dtype_of(dtype))


@rule
def private_array(e: Emitter, shape: Value, dtype: Value, fill_zeros: Value | None = None) -> Value:
    sizes, element = _constant_shape(shape), e.context.get_data_type(dtype_of(dtype))
    nbytes = math.prod(sizes) * e.context.get_abi_sizeof(element)
    if nbytes > MAX_PRIVATE_BYTES:
        raise TypingError(f"a private array holds at most {MAX_PRIVATE_BYTES} bytes, got {nbytes}")
    with e.builder.goto_entry_block():
        memory = e.builder.alloca(ir.ArrayType(element, math.prod(sizes)))
    memory.align = 64
    data = e.builder.bitcast(memory, element.as_pointer(PRIVATE))
    if fill_zeros and constant_of(fill_zeros, "fill_zeros"):
        cgutils.memset(e.builder, data, I64(nbytes), 0)
    return _array_over(e, data, sizes, dtype_of(dtype))
