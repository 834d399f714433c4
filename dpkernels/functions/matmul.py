"""Matrix multiplication, by dpnp or CuPy."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dpkernels.core.registry import custom_op
from dpkernels.core.schema import Array
from dpkernels.functions.elementwise.catalogue import astype, contiguous
from dpkernels.functions.shapes import broadcast_to, reshape, swap_axes
from dpkernels.language import promotion
from dpkernels.runtime import arrays


def _transposed(x: Any) -> bool:
    return x.ndim == 2 and x.flags.f_contiguous and not x.flags.c_contiguous


def multiply_into(out: Any, a: Any, b: Any) -> None:
    """`out[...] = a @ b` for a C-ordered `out`, and operands of its type and leading axes."""
    found = arrays.describe(out)
    if not a.size or not b.size:
        found.device._clear(found)
        return
    # dpnp 0.15 is reliable for C-ordered stacks, and for matrices of which one is transposed.
    a = a if _transposed(a) else contiguous(a)
    b = b if _transposed(b) and not _transposed(a) else contiguous(b)
    found.device._call_library("matmul", a, b, out=out)


@custom_op("dk::matmul")
def matmul(a: Array, b: Array) -> Array:
    """`a @ b` for floating-point arrays, with NumPy's rules for vectors and stacks."""
    problem = f"matmul: cannot multiply shapes {a.shape} and {b.shape}"
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(-2, -b.ndim)]:
        raise ValueError(problem)
    dtype = promotion.promote([a.dtype, b.dtype])
    if dtype.kind not in "fc":
        raise TypeError(f"matmul: expected floating-point arrays, got {a.dtype} and {b.dtype}")
    try:
        leading = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(problem) from None
    shape = leading + a.shape[-2:-1] + (b.shape[-1:] if b.ndim > 1 else ())
    working = promotion.working(dtype)
    left, right = _as_matrices(astype(a, working), astype(b, working))
    if right.ndim == 2 and left.ndim > 2:
        left = reshape(left, (math.prod(left.shape[:-1]), left.shape[-1]))
    elif leading:
        left, right = (broadcast_to(x, leading + x.shape[-2:]) for x in (left, right))
    out = arrays.allocate((*left.shape[:-1], right.shape[-1]), working, arrays.device_of(a))
    multiply_into(out, left, right)
    return astype(out if out.shape == shape else arrays.view(out, shape), dtype)


def _as_matrices(a: Any, b: Any) -> tuple[Any, Any]:
    return reshape(a, (1, a.size)) if a.ndim == 1 else a, reshape(
        b, (b.size, 1)
    ) if b.ndim == 1 else b


@matmul.register_vjp
def _matmul_gradient(grad: Any, out: Any, a: Any, b: Any, needs: Sequence[bool]) -> tuple:
    left, right = _as_matrices(a, b)
    if right.ndim == 2 and left.ndim > 2:
        left = reshape(left, (math.prod(left.shape[:-1]), left.shape[-1]))
    leading = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    grad = reshape(grad, (*leading, left.shape[-2], right.shape[-1]))
    for_a = for_b = None
    if needs[0]:
        for_a = matmul(grad, swap_axes(right, -1, -2))
        for_a = reshape(for_a, a.shape) if right.ndim == 2 else for_a
    if needs[1]:
        for_b = matmul(swap_axes(left, -1, -2), grad)
        for_b = reshape(for_b, for_b.shape[:-1]) if b.ndim == 1 else for_b
    return for_a, for_b


matmul.register_reference(lambda a, b: a @ b)


@matmul.register_samples
def _matmul_samples(rng: np.random.Generator) -> Any:
    for shapes in [
        ((3, 4), (4, 5)),
        ((2, 3, 4), (4,)),
        ((4,), (2, 4, 5)),
        ((2, 1, 3, 4), (5, 4, 2)),
    ]:
        yield [rng.standard_normal(shape, np.float32) for shape in shapes]
