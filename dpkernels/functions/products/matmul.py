"""Matrix multiplication, by the vendor's BLAS."""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from dpkernels.core.registry import custom_op
from dpkernels.core.rules import declare_linear, example_shapes
from dpkernels.core.tracer import innermost
from dpkernels.functions import reductions
from dpkernels.functions.elementwise.catalogue import add, astype, multiply
from dpkernels.functions.products.vendor import multiply_into
from dpkernels.functions.shapes import split
from dpkernels.functions.views import aligned, broadcast_to, reshape, swap_axes
from dpkernels.language import promotion
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array, Shape

_MOST_TERMS = 1 << 24
_LONG_SUM = 4096  # beyond it, the one accumulator that BLAS may use loses digits


def _lies_by_columns(x: Array) -> bool:
    memory = innermost(x)
    on_device = x.ndim > 1 and arrays.is_device_array(memory)
    return on_device and arrays.describe(memory).strides[-2] == 1 and min(x.shape[-2:]) > 1


def _result_shape(a: Shape, b: Shape) -> tuple[Shape, Shape]:
    """The stack's axes, and all of the product's."""
    problem = f"matmul: cannot multiply shapes {a} and {b}"
    if not a or not b or a[-1] != b[max(-2, -len(b))]:
        raise ValueError(problem)
    try:
        leading = np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ValueError(problem) from None
    return leading, leading + a[-2:-1] + (b[-1:] if len(b) > 1 else ())


@custom_op("dk::matmul", prepared=True)
def matmul(a: Array, b: Array) -> Array:
    """`a @ b`, with NumPy's rules for vectors and stacks. float16 is summed in float32."""
    (leading, shape), dtype = _result_shape(a.shape, b.shape), promotion.promote([a.dtype, b.dtype])
    dtype = arrays.device_of(a).narrowed(dtype)
    if dtype.kind not in "fc":
        return reshape(astype(_by_sums(*_as_matrices(a, b), math.prod(shape)), dtype), shape)
    left, right = _as_matrices(astype(a, dtype), astype(b, dtype))
    if right.ndim == 2 and left.ndim > 2:
        left = reshape(left, (math.prod(left.shape[:-1]), left.shape[-1]))
    elif leading:
        left, right = (broadcast_to(x, leading + x.shape[-2:]) for x in (left, right))
    piece = min(max(16 * min(left.shape[-2], right.shape[-1]), 256), 4 * _LONG_SUM)
    if left.shape[-1] > max(_LONG_SUM, 2 * piece) and dtype != np.float16:
        return reshape(_in_pieces(left, right, piece), shape)
    out = arrays.allocate(shape, dtype, arrays.device_of(a))
    multiply_into(arrays.view(out, (*left.shape[:-1], right.shape[-1])), left, right)
    return out


def _in_pieces(a: Array, b: Array, piece: int) -> Array:
    """The sum of the products of `piece` terms each, which take far less room than a and b."""
    (*stack, rows, depth), columns = a.shape, b.shape[-1]
    count, cut = depth // piece, [depth - depth % piece]
    (a, last_a), (b, last_b) = split(a, cut, -1), split(b, cut, -2)
    a = swap_axes(reshape(a, (*stack, rows, count, piece)), -2, -3)
    total = reductions.sum(matmul(a, reshape(b, (*stack, count, piece, columns))), -3)
    return add(total, matmul(last_a, last_b)) if depth % piece else total


def _by_sums(a: Array, b: Array, results: int) -> Array:
    """BLAS has no integers. A few terms at a time bound the memory."""
    depth, step = a.shape[-1], max(_MOST_TERMS // max(results, 1), 1)
    a, b = a[..., None], b[..., None, :, :]
    cuts = range(step, depth, step)
    parts = zip(split(a, cuts, -2), split(b, cuts, -2))
    return functools.reduce(add, (reductions.sum(multiply(*pair), -2) for pair in parts))


def _as_matrices(a: Array, b: Array) -> tuple[Array, Array]:
    return reshape(a, (1, a.size)) if a.ndim == 1 else a, reshape(
        b, (b.size, 1)
    ) if b.ndim == 1 else b


@matmul.register_vjp
def _matmul_gradient(grad: Array, out: Array, a: Array, b: Array, needs: Sequence[bool]) -> tuple:
    left, right = _as_matrices(a, b)
    if right.ndim == 2 and left.ndim > 2:
        left = reshape(left, (math.prod(left.shape[:-1]), left.shape[-1]))
    if (a.ndim, b.ndim) != (2, 2):
        leading = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        grad = reshape(grad, (*leading, left.shape[-2], right.shape[-1]))
    for_a = for_b = None
    if needs[0]:
        for_a = matmul(grad, swap_axes(right, -1, -2))
        for_a = reshape(for_a, a.shape) if right.ndim == 2 != a.ndim else for_a
    if needs[1] and _lies_by_columns(b):  # so that it lies as b does
        for_b = swap_axes(matmul(swap_axes(grad, -1, -2), left), -1, -2)
    elif needs[1]:
        for_b = matmul(swap_axes(left, -1, -2), grad)
        for_b = reshape(for_b, for_b.shape[:-1]) if b.ndim == 1 else for_b
    return for_a, for_b


@matmul.register_batch
def _matmul_batch(size: int, batched: tuple[bool, bool], a: Array, b: Array) -> Array:
    """Beside one shared matrix, the examples are further rows of one product."""
    first, second = example_shapes(batched, (a, b))
    leading, shape = _result_shape(first, second)
    a = reshape(a, (*a.shape[:-1], 1, *first)) if len(first) == 1 else a
    b = reshape(b, (*b.shape, 1)) if len(second) == 1 else b
    a, b = (aligned(x, len(leading) + 2) if flag else x for flag, x in zip(batched, (a, b)))
    if first[-1] == 1 and promotion.promote([a.dtype, b.dtype]).kind == "f":
        out = multiply(a, b)  # outer products, as in each example's gradient of a weight
    elif a.ndim == 2:
        out = swap_axes(matmul(swap_axes(b, -1, -2), swap_axes(a, -1, -2)), -1, -2)
    else:
        out = matmul(a, b)
    return reshape(out, (size, *shape))


declare_linear(matmul)
matmul.register_reference(lambda a, b: a @ b)


@matmul.register_samples
def _matmul_samples(rng: np.random.Generator) -> Iterator[Sequence[object]]:
    for shapes in [
        ((3, 4), (4, 5)),
        ((2, 3, 4), (4,)),
        ((4,), (2, 4, 5)),
        ((2, 1, 3, 4), (5, 4, 2)),
    ]:
        yield [rng.standard_normal(shape, np.float32) for shape in shapes]
