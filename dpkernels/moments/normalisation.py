"""layer_norm and rms_norm, with their rules."""

import functools
import math
from typing import Any

import numpy as np

from dpkernels.core.op import Op
from dpkernels.core.registry import custom_op
from dpkernels.core.rules import example_shapes
from dpkernels.functions import reductions
from dpkernels.functions.elementwise.catalogue import (
    add,
    astype,
    contiguous,
    multiply,
    rsqrt,
    square,
    subtract,
    total,
)
from dpkernels.functions.elementwise.op import fixed
from dpkernels.functions.reducers.normalising import (
    norm_gradient_kernel,
    norm_kernel,
    run_rows,
)
from dpkernels.functions.softmax import real_type
from dpkernels.functions.views import aligned, reshape
from dpkernels.language import promotion
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array, Shape
from dpkernels.runtime.programs.numbers import derive
from dpkernels.transforms.derived_rules import takes_rules_from


def _normalised_axes(x: Array, *parameters: Array | None) -> tuple[int, ...]:
    """The last axis, or as many as the weight or the bias has."""
    count = max([each.ndim for each in parameters if each is not None], default=1)
    return tuple(range(x.ndim - count, x.ndim))


def _expect_axis_and_eps(name: str, shape: tuple[int, ...], eps: float) -> None:
    if not shape or not eps >= 0:
        raise ValueError(
            f"{name}: expected an array with an axis and eps >= 0, got {shape} and {eps}"
        )


def _expect_fit(name: str, eps: float, shape: Shape, *parameters: Shape | None) -> None:
    derive(_expect_axis_and_eps, name, shape, eps)
    count = max([len(each) for each in parameters if each is not None], default=1)
    for label, each in zip(("weight", "bias"), parameters):
        if each is not None and (not count or each != shape[-count:] or count > len(shape)):
            raise ValueError(f"{name}: {label} has shape {each}, which does not end x's {shape}")


def _norm(name: str, x: Array, weight: Array | None, bias: Array | None, eps: float) -> Array:
    axes = _normalised_axes(x, weight, bias)
    _expect_fit(name, eps, x.shape, *(None if p is None else p.shape for p in (weight, bias)))
    dtype = real_type(name, x, weight, bias)
    weight, bias = (
        None if each is None else contiguous(astype(each, dtype)) for each in (weight, bias)
    )
    tuning = arrays.device_of(x).tuning
    kernel = norm_kernel(name == "layer_norm", weight is not None, bias is not None, tuning)
    return run_rows(
        kernel, astype(x, dtype), math.prod(x.shape[axes[0] :]), dtype, weight, bias, eps
    )


def _norm_reference(
    x: np.ndarray, weight: np.ndarray | None, bias: np.ndarray | None, eps: float, centred: bool
) -> np.ndarray:
    axes = _normalised_axes(x, weight, bias)
    count, values = math.prod(x.shape[axes[0] :]), x.astype(np.float64)
    values = values - values.sum(axes, keepdims=True) / count if centred else values
    values = values / np.sqrt(np.square(values).sum(axes, keepdims=True) / count + eps)
    return values * (1 if weight is None else weight) + (0 if bias is None else bias)


_scaled_down = fixed(lambda x, variance, eps: x * rsqrt(variance + eps), "normalise")
_norm_step = fixed(
    lambda g, unit, mean, along, variance, eps: (g - mean - unit * along) * rsqrt(variance + eps),
    "norm_gradient",
)


def _gradients_in_ops(
    grad: Array, x: Array, weight: Array | None, count: int, eps: float, centred: bool
) -> tuple[Array, Array]:
    """With u = (x - mean) / sigma and g = grad * weight, these are (g - mean(g) - u mean(g u)) /
    sigma, and grad * u."""
    axes = tuple(range(-count, 0))
    for _ in range(2 * centred):  # the second time removes the first one's rounding
        x = subtract(x, reductions.mean(x, axes, True))
    variance = reductions.mean(square(x), axes, True)
    unit, g = _scaled_down(x, variance, eps), grad if weight is None else multiply(grad, weight)
    mean = reductions.mean(g, axes, True) if centred else 0.0
    along = reductions.mean(multiply(g, unit), axes, True)
    return _norm_step(g, unit, mean, along, variance, eps), multiply(grad, unit)


@custom_op("dk::_norm_gradient", prepared=True)
def _gradients_at_once(
    grad: Array, x: Array, weight: Array | None, count: int, eps: float, centred: bool
) -> tuple[Array, Array]:
    """Over the last `count` axes, in one launch."""
    if grad.shape != x.shape or (weight is not None and weight.shape != x.shape[-count:]):
        raise ValueError(f"norm: a gradient or a weight does not fit the shape {x.shape}")
    kernel = norm_gradient_kernel(centred, weight is not None, arrays.device_of(x).tuning)
    given = [None if each is None else contiguous(astype(each, x.dtype)) for each in (grad, weight)]
    products, length = arrays.empty_like(x), math.prod(x.shape[-count:])
    flat = [y if y is None else arrays.describe(y).flat(0, y.size) for y in (*given, products)]
    return run_rows(kernel, x, length, x.dtype, *flat[:2], eps, flat[2]), products


@_gradients_at_once.register_reference
def _gradients_reference(
    grad: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray | None,
    count: int,
    eps: float,
    centred: bool,
) -> tuple[np.ndarray, np.ndarray]:
    def mean(values: np.ndarray) -> np.ndarray:
        return values.sum(tuple(range(-count, 0)), keepdims=True) / math.prod(x.shape[-count:])

    x, g = x - centred * mean(x), grad if weight is None else grad * weight
    sigma = np.sqrt(mean(x * x) + eps)
    return (g - centred * mean(g) - x * mean(g * x) / sigma**2) / sigma, grad * x / sigma


takes_rules_from(_gradients_at_once, _gradients_in_ops)
_gradients_at_once.register_samples(
    lambda rng: [(*rng.standard_normal((2, 3, 37), "f4"), rng.random(37, "f4"), 1, 1e-5, True)]
)


def _norm_gradients(
    grad: Array, x: Array, weight: Array | None, axes: tuple, eps: float, centred: bool
) -> tuple[Array, Array]:
    grad, x = (astype(each, promotion.working(grad.dtype)) for each in (grad, x))
    return _gradients_at_once(grad, x, weight, len(axes), eps, centred)


@custom_op("dk::layer_norm", prepared=True)
def layer_norm(
    x: Array, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5
) -> Array:
    """(x - mean) / sqrt(variance + eps) * weight + bias, over the last axis or the weight's
    axes."""
    return _norm("layer_norm", x, weight, bias, eps)


@layer_norm.register_vjp
def _layer_norm_gradient(
    grad: Array, out: Array, x: Array, weight: Array, bias: Array | None, eps: float
) -> tuple:
    axes = _normalised_axes(x, weight, bias)
    for_x, for_weight = _norm_gradients(grad, x, weight, axes, eps, True)
    return for_x, None if weight is None else for_weight, grad, None


@custom_op("dk::rms_norm", prepared=True)
def rms_norm(x: Array, weight: Array | None = None, eps: float = 1e-5) -> Array:
    """x / sqrt(mean(x**2) + eps) * weight, over the last axis or the weight's axes."""
    return _norm("rms_norm", x, weight, None, eps)


@rms_norm.register_vjp
def _rms_norm_gradient(grad: Array, out: Array, x: Array, weight: Array, eps: float) -> tuple:
    for_x, for_weight = _norm_gradients(grad, x, weight, _normalised_axes(x, weight), eps, False)
    return for_x, None if weight is None else for_weight, None


def _norm_tangent(
    tangents: tuple, x: Array, weight: Array | None, bias: Array | None, eps: float, centred: bool
) -> Array | None:
    """Normalising has a symmetric Jacobian, so its gradient is its tangent too."""
    of_x, of_weight, of_bias, *_ = (*tangents, None)
    axes, terms = _normalised_axes(x, weight, bias), [of_bias]
    if of_x is not None:
        moved = _norm_gradients(of_x, x, None, axes, eps, centred)[0]
        terms.append(moved if weight is None else multiply(moved, weight))
    if of_weight is not None:
        terms.append((layer_norm if centred else rms_norm)(x, of_weight, eps=eps))
    return total(terms)


def _norm_batch(op: Op, batched: tuple, x: Array, *arguments: Any) -> Array:
    """The kernel takes one weight for all rows, so batched ones are applied after it."""
    *parameters, eps = arguments
    shape, *shapes = example_shapes(batched, (x, *parameters))
    _expect_fit(
        op.__name__, eps, shape, *(None if p is None else s for p, s in zip(parameters, shapes))
    )
    if not any(batched[1:]):
        return op(x, *arguments)
    dtype, split = real_type(op.__name__, x, *parameters), x.ndim - max(map(len, shapes))
    rows = reshape(
        astype(x, promotion.working(dtype)), (*x.shape[:split], math.prod(x.shape[split:]))
    )
    out = reshape(op(rows, eps=eps), x.shape)
    for combine, flag, each in zip((multiply, add), batched[1:], parameters):
        if each is not None:
            out = combine(out, astype(aligned(each, len(shape)) if flag else each, out.dtype))
    return astype(out, dtype)


layer_norm.register_jvp(
    lambda tangents, out, x, weight, bias, eps, needs: _norm_tangent(
        tangents, x, weight, bias, eps, True
    )
)
rms_norm.register_jvp(
    lambda tangents, out, x, weight, eps, needs: _norm_tangent(
        tangents, x, weight, None, eps, False
    )
)
layer_norm.register_batch(lambda size, *given: _norm_batch(layer_norm, *given))
rms_norm.register_batch(lambda size, *given: _norm_batch(rms_norm, *given))


def _norm_sample(rng: np.random.Generator, parameters: int) -> list[object]:
    return [[rng.standard_normal(shape, np.float32) for shape in [(3, 37)] + [(37,)] * parameters]]


layer_norm.register_reference(functools.partial(_norm_reference, centred=True))
rms_norm.register_reference(lambda x, weight, eps: _norm_reference(x, weight, None, eps, False))
layer_norm.register_samples(lambda rng: _norm_sample(rng, 2))
rms_norm.register_samples(lambda rng: _norm_sample(rng, 1))
