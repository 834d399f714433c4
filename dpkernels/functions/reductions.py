"""Sums and extremes over any axes, in a fixed order, so that results repeat bit for bit."""

import math

import numpy as np
from numpy.typing import DTypeLike

from dpkernels.core.op import Op
from dpkernels.core.registry import custom_op
from dpkernels.core.rules import declare_linear
from dpkernels.core.tracer import as_constant
from dpkernels.functions.elementwise.catalogue import (
    astype,
    from_parts,
    imag,
    real,
    where,
)
from dpkernels.functions.elementwise.evaluation import COPY, dense
from dpkernels.functions.elementwise.op import fixed
from dpkernels.functions.elementwise.tasks import Reduction, Task
from dpkernels.functions.reducers import kernels
from dpkernels.functions.views import broadcast_to, checked_axes, past_batch, reshape
from dpkernels.language import promotion
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array, Axes, Shape
from dpkernels.runtime.strided import Strided


def _launch_passes(task: Task) -> None:
    """Each pass reduces chunks along the middle axis of (count, length, width)."""
    form, (x,), (target,) = task.form, task.arrays, task.targets
    assert isinstance(form, Reduction)
    axes, kept = form.axes, [n for n in range(len(x.shape)) if n not in form.axes]
    by_columns = bool(axes) and axes[-1] - axes[0] < len(axes) and axes[-1] < len(x.shape) - 1
    length = math.prod([x.shape[n] for n in axes])
    width = math.prod(x.shape[axes[-1] + 1 :]) if by_columns else 1
    count = math.prod(x.shape[: axes[0]] if by_columns else target.shape)
    chunk = kernels.COLUMN_CHUNK if by_columns else kernels.ROW_CHUNK

    def once(values: Strided, count: int, length: int, out: Strided) -> None:
        values = values.flat(0, count * length * width)
        if by_columns:
            kernels.reduce_columns(form.operation, values, length, width, out)
        else:
            kernels.reduce_rows(form.operation, values, length, out)

    if x.dtype != target.dtype:  # load the kernel that a longer axis would go on with
        once(target, 0, 1, target.flat(0, 0))
    x = dense(x if by_columns else x.permuted([*kept, *axes]))
    while (parts := -(-length // chunk)) > 1:
        partial = arrays.describe(arrays.empty(count * parts * width, target.dtype, x.device))
        once(x, count, length, partial)
        x, length = partial, parts
    once(x, count, length, target.flat(0, count * width))


def inexact_type(x: Array) -> np.dtype:
    return x.dtype if x.dtype.kind in "fc" else arrays.device_of(x).narrowed(np.float64)


def reduced_axes(name: str, x: Array, axis: Axes | None) -> Shape:
    return tuple(range(x.ndim)) if axis is None else tuple(sorted(checked_axes(name, axis, x.ndim)))


def reduced_shape(shape: Shape, axes: Shape, keepdims: bool) -> Shape:
    return tuple(
        1 if n in axes else size for n, size in enumerate(shape) if keepdims or n not in axes
    )


def _reduce(operation: str, x: Array, axis: Axes | None, keepdims: bool) -> Array:
    """The result in the type of the accumulator: at least 32 bits, and 64 for integer sums."""
    axes, dtype = reduced_axes(operation, x, axis), promotion.working(x.dtype)
    if dtype.kind == "c":
        raise TypeError(f"{operation}: expected a real array, got {dtype}")
    if dtype.kind != "f":
        dtype = np.dtype(np.uint64 if dtype.kind == "u" else np.int64)
    shape, length = reduced_shape(x.shape, axes, keepdims), math.prod([x.shape[n] for n in axes])
    if not length and operation != "sum":
        raise ValueError(
            f"{operation}: an empty axis has no {operation}imum; the shape is {x.shape}"
        )
    found = arrays.describe(x)
    out = arrays.allocate(shape, dtype, found.device)
    target = arrays.describe(out).arranged(reduced_shape(x.shape, axes, True))
    form = Reduction(_launch_passes, operation, x.shape, axes)
    Task(COPY._replace(name=operation), [found], [target], form).submit()
    return out


def spread(grad: Array, x: Array, axis: Axes | None) -> Array:
    """A reduction's result or gradient, with the reduced axes back at size one."""
    return reshape(grad, reduced_shape(x.shape, reduced_axes("reduce", x, axis), True))


def axis_samples(rng: np.random.Generator) -> list[tuple]:
    x = rng.standard_normal((3, 5, 37), np.float32)
    return [(x, None, False), (x, 1, True), (x, (0, 2), False)]


def batched_by_axis(op: Op) -> Op:
    op.register_batch(
        lambda size, _, x, axis, keepdims: op(x, past_batch(op.__name__, axis, x), keepdims)
    )
    return op


@batched_by_axis
@custom_op("dk::sum", prepared=True)
def sum(x: Array, axis: Axes | None = None, keepdims: bool = False) -> Array:
    """The sum over the axes. float16 is summed in float32, and integers in 64 bits."""
    if x.dtype.kind == "c":
        return from_parts(sum(real(x), axis, keepdims), sum(imag(x), axis, keepdims))
    total = _reduce("sum", x, axis, keepdims)
    return astype(total, x.dtype) if x.dtype.kind == "f" else total


@sum.extended
def _sum_in(
    x: Array, axis: Axes | None = None, keepdims: bool = False, *, dtype: DTypeLike = None
) -> Array:
    return (
        sum(x, axis, keepdims)
        if dtype is None
        else astype(sum(astype(x, dtype), axis, keepdims), dtype)
    )


sum.register_reference(lambda x, axis, keepdims: np.sum(x, axis, keepdims=keepdims))
sum.register_vjp(
    lambda grad, out, x, axis, keepdims: (broadcast_to(spread(grad, x, axis), x.shape), None, None)
)
sum.register_samples(axis_samples)


@custom_op("dk::_sum_to_shape", prepared=True)
def sum_to_shape(x: Array, shape: tuple) -> Array:
    """Undo the broadcast of `shape` to that of `x`."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple(
        n
        for n, size in enumerate(padded)
        if size == 1 and (x.shape[n] != 1 or n < x.ndim - len(shape))
    )
    return reshape(sum(x, axes) if axes else x, shape)


@sum_to_shape.register_batch
def _sum_to_shape_batch(size: int, batched: tuple, x: Array, shape: tuple) -> Array:
    padded = (size, *[1] * (x.ndim - 1 - len(shape)), *shape)
    return reshape(sum_to_shape(x, padded), (size, *shape))


sum_to_shape.register_reference(
    lambda x, shape: x.sum(tuple(range(x.ndim - len(shape)))).sum(
        tuple(n for n, size in enumerate(shape) if size == 1), keepdims=True
    )
)
sum_to_shape.register_vjp(lambda grad, out, x, shape: (broadcast_to(grad, x.shape), None))
sum_to_shape.register_samples(lambda rng: [(rng.standard_normal((2, 3, 5), np.float32), (3, 1))])


def _count(x: Array, axis: Axes | None) -> float:
    return float(math.prod([x.shape[n] for n in reduced_axes("mean", x, axis)]))


_divided = fixed(lambda total, count: total / count, "mean")


@batched_by_axis
@custom_op("dk::mean", prepared=True)
def mean(x: Array, axis: Axes | None = None, keepdims: bool = False) -> Array:
    """The mean over the axes; of integers, in the device's widest float."""
    if x.dtype.kind == "c":
        return from_parts(mean(real(x), axis, keepdims), mean(imag(x), axis, keepdims))
    x = astype(x, inexact_type(x))
    total = _reduce("sum", x, axis, keepdims)
    return _divided(total, _count(x, axis), arrays.empty_like(total, x.dtype))


@mean.extended
def _mean_in(
    x: Array, axis: Axes | None = None, keepdims: bool = False, *, dtype: DTypeLike = None
) -> Array:
    return (
        mean(x, axis, keepdims)
        if dtype is None
        else astype(mean(astype(x, dtype), axis, keepdims), dtype)
    )


@mean.register_reference
def _mean_reference(x: np.ndarray, axis: Axes | None, keepdims: bool) -> np.ndarray:
    return np.sum(x, axis, keepdims=keepdims) / _count(x, axis)


@mean.register_vjp
def _mean_gradient(grad: Array, out: Array, x: Array, axis: Axes | None, keepdims: bool) -> tuple:
    share = _divided(astype(grad, promotion.working(x.dtype)), _count(x, axis))
    return broadcast_to(spread(share, x, axis), x.shape), None, None


mean.register_samples(axis_samples)
declare_linear(sum, sum_to_shape, mean)

attains = fixed(lambda x, best: (x == best) | ((x != x) & (best != best)), "attains")
shared = fixed(lambda attains, grad, ties: where(attains, grad / ties, 0), "shared")


def _extreme(operation: str) -> Op:
    def extreme(x: Array, axis: Axes | None = None, keepdims: bool = False) -> Array:
        return astype(_reduce(operation, x, axis, keepdims), x.dtype)

    def shared_out(values: Array, out: Array, x: Array, axis: Axes | None) -> Array:
        reached = attains(*as_constant((x, spread(out, x, axis))))
        ties = sum(astype(reached, promotion.working(x.dtype)), axis, True)
        return shared(reached, values, ties)

    def gradient(grad: Array, out: Array, x: Array, axis: Axes | None, keepdims: bool) -> tuple:
        return shared_out(spread(grad, x, axis), out, x, axis), None, None

    def tangent(tangents: tuple, out: Array, x: Array, axis: Axes | None, keepdims: bool) -> Array:
        return sum(shared_out(tangents[0], out, x, axis), axis, keepdims)

    extreme.__name__ = operation
    extreme.__doc__ = (
        f"The {operation}imum over the axes. NaN passes through; ties share the gradient."
    )
    op = custom_op(f"dk::{operation}", prepared=True)(extreme)
    op.register_reference(
        lambda x, axis, keepdims: getattr(np, operation)(x, axis, keepdims=keepdims)
    )
    op.register_vjp(gradient)
    op.register_jvp(tangent)
    op.register_samples(axis_samples)
    return batched_by_axis(op)


max, min = _extreme("max"), _extreme("min")
