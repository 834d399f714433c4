"""softmax, log_softmax and logsumexp, with their rules."""

import math

import numpy as np

from dpkernels.core.op import Op
from dpkernels.core.registry import custom_op
from dpkernels.core.tracer import as_constant
from dpkernels.functions import reductions
from dpkernels.functions.elementwise.catalogue import (
    astype,
    contiguous,
    exp,
    isfinite,
    log,
    multiply,
    subtract,
    where,
)
from dpkernels.functions.elementwise.op import fixed
from dpkernels.functions.reducers.normalising import (
    run_rows,
    softmax_kernel,
)
from dpkernels.functions.reductions import inexact_type, reduced_axes, reduced_shape
from dpkernels.functions.views import checked_axes, inverse, past_batch, reshape, transpose
from dpkernels.language import promotion
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array, Axes


def real_type(name: str, *operands: Array | None) -> np.dtype:
    given = [x for x in operands if x is not None]
    dtype = promotion.promote([x.dtype for x in given])
    if dtype.kind == "c":
        raise TypeError(f"{name}: expected real arrays, got {dtype}")
    return arrays.device_of(given[0]).narrowed(dtype if dtype.kind == "f" else np.float64)


def _softmax_op(name: str, summary: str) -> Op:
    def function(x: Array, axis: Axes | None = -1) -> Array:
        axes = checked_axes(name, range(x.ndim) if axis is None else axis, x.ndim)
        order = [n for n in range(x.ndim) if n not in axes] + sorted(axes)
        x, moved = astype(x, real_type(name, x)), order != sorted(order)
        kernel = softmax_kernel(name == "log_softmax", arrays.device_of(x).tuning)
        length = math.prod([x.shape[n] for n in axes])
        out = run_rows(kernel, transpose(x, order) if moved else x, length, x.dtype)
        return contiguous(transpose(out, inverse(order))) if moved else out

    function.__name__, function.__doc__ = name, summary
    op = custom_op(f"dk::{name}", prepared=True)(function)
    op.register_batch(lambda size, _, x, axis: op(x, past_batch(name, axis, x)))
    op.register_samples(
        lambda rng: [(rng.standard_normal((3, 4, 37), np.float32), n) for n in (-1, 0)]
    )
    return op


softmax = _softmax_op("softmax", "exp(x) / sum(exp(x)) along the axis, without overflow.")
log_softmax = _softmax_op("log_softmax", "x - logsumexp(x) along the axis.")


@log_softmax.register_reference
def _log_softmax_reference(x: np.ndarray, axis: Axes | None) -> np.ndarray:
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


softmax.register_reference(lambda x, axis: np.exp(_log_softmax_reference(x, axis)))

_softmax_step = fixed(lambda grad, y, total: y * (grad - total), "softmax_gradient")
_log_softmax_step = fixed(lambda grad, y, total: grad - exp(y) * total, "log_softmax_gradient")


@softmax.register_vjp
def _softmax_gradient(grad: Array, y: Array, x: Array, axis: Axes | None) -> tuple:
    return _softmax_step(grad, y, reductions.sum(multiply(grad, y), axis, True)), None


@log_softmax.register_vjp
def log_softmax_gradient(grad: Array, y: Array, x: Array, axis: Axes | None) -> tuple:
    total = reductions.sum(astype(grad, promotion.working(grad.dtype)), axis, True)
    return _log_softmax_step(grad, y, total), None


# Its Jacobian is symmetric.
softmax.register_jvp(lambda tangents, y, x, axis: _softmax_gradient(tangents[0], y, x, axis)[0])
_weighted_by_exp = fixed(lambda tangent, y: tangent * exp(y), "log_softmax_tangent")


@log_softmax.register_jvp
def log_softmax_tangent(tangents: tuple, y: Array, x: Array, axis: Axes | None) -> Array:
    return subtract(tangents[0], reductions.sum(_weighted_by_exp(tangents[0], y), axis, True))


_shifted_exp = fixed(lambda x, top: exp(x - where(isfinite(top), top, 0)), "logsumexp")
_unshifted_log = fixed(lambda total, top: log(total) + where(isfinite(top), top, 0), "logsumexp")


@reductions.batched_by_axis
@custom_op("dk::logsumexp", prepared=True)
def logsumexp(x: Array, axis: Axes | None = None, keepdims: bool = False) -> Array:
    """log(sum(exp(x))) over the axes, without overflow."""
    dtype = inexact_type(x)
    wide = astype(x, promotion.working(dtype))
    top = reductions.max(wide, axis, True) if x.size else 0.0
    result = _unshifted_log(reductions.sum(_shifted_exp(wide, top), axis, True), top)
    return astype(
        reshape(result, reduced_shape(x.shape, reduced_axes("logsumexp", x, axis), keepdims)), dtype
    )


@logsumexp.register_reference
def _logsumexp_reference(x: np.ndarray, axis: Axes | None, keepdims: bool) -> np.ndarray:
    total = x
    for each in reduced_axes("logsumexp", x, axis):
        total = np.logaddexp.reduce(total, each, keepdims=True)
    return total.reshape(reduced_shape(x.shape, reduced_axes("logsumexp", x, axis), keepdims))


_tied_at_infinity = fixed(
    lambda x, total: where(abs(total) == math.inf, where(x == total, 0, -math.inf).astype("f4"), x),
    "logsumexp",
)


def _shares(x: Array, out: Array, axis: Axes | None) -> Array:
    """Not exp(x - out): far from 0, `out` has lost the logarithm of the count."""
    wide = astype(x, promotion.working(x.dtype))
    return softmax(_tied_at_infinity(wide, as_constant(reductions.spread(out, x, axis))), axis)


logsumexp.register_vjp(
    lambda grad, out, x, axis, keepdims: (
        multiply(reductions.spread(grad, x, axis), _shares(x, out, axis)),
        None,
        None,
    )
)
logsumexp.register_jvp(
    lambda tangents, out, x, axis, keepdims: reductions.sum(
        multiply(tangents[0], _shares(x, out, axis)), axis, keepdims
    )
)
logsumexp.register_samples(reductions.axis_samples)
