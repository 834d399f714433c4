"""softmax, log_softmax, layer_norm and rms_norm: one kernel each, which keeps its row in cache."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dpkernels import language as dl
from dpkernels.core.op import Op
from dpkernels.core.registry import custom_op
from dpkernels.functions import reductions, teams
from dpkernels.functions.elementwise.catalogue import (
    astype,
    contiguous,
    exp,
    multiply,
    rsqrt,
    square,
    subtract,
)
from dpkernels.functions.elementwise.evaluation import STREAM_BYTES
from dpkernels.functions.elementwise.fuse import fixed
from dpkernels.functions.shapes import checked_axes, inverse, transpose
from dpkernels.kernels.kernel import Kernel, serial_kernel
from dpkernels.language import promotion
from dpkernels.language.types import Item, Lanes, Memory
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array, Axes
from dpkernels.runtime.programs.numbers import derive

_BLOCK = 64  # vectors that are summed apart, to keep a long row's rounding errors small


def _real_type(name: str, *operands: Any) -> np.dtype:
    dtype = promotion.promote([x.dtype for x in operands if x is not None])
    if dtype.kind == "c":
        raise TypeError(f"{name}: expected real arrays, got {dtype}")
    return dtype if dtype.kind == "f" else np.dtype(np.float64)


def _load_share(x: Memory, first: int, stride: int, end: int, fill: Lanes) -> tuple:
    """On a GPU, a work-item's whole share of a row that fits its team's registers."""
    second, third, fourth = first + stride, first + 2 * stride, first + 3 * stride
    return (
        dl.load(x, first, 4, 1, end - first, fill),
        dl.load(x, second, 4, 1, end - second, fill),
        dl.load(x, third, 4, 1, end - third, fill),
        dl.load(x, fourth, 4, 1, end - fourth, fill),
    )


def _store_share(
    out: Memory, first: int, stride: int, end: int, share: tuple, scale: Lanes, shift: Lanes
) -> None:
    for n in range(4):
        dl.store(out, first + n * stride, share[n] * scale + shift, 1, end - first - n * stride)


@functools.cache
def _softmax_kernel(logarithm: bool, tuning: str) -> Kernel:
    lanes, cooperates = teams.LANES[tuning], tuning == "gpu"

    def softmax_rows(item: Item, rows: int, team: int, x: Memory, length: int, out: Memory) -> None:
        row = item.get_id(0) // team
        first, stride = row * length + item.get_id(0) % team * lanes, team * lanes
        end = (row + 1) * length if row < rows else first
        if cooperates and team > 1 and length <= team * teams.ELEMENTS_PER_MEMBER:
            a, b, c, d = _load_share(x, first, stride, end, -math.inf)
            top = dl.group_max(item, dl.lane_max(max(a, b, c, d)))
            shifted = a - top, b - top, c - top, d - top
            a, b, c, d = (
                math.exp(shifted[0]),
                math.exp(shifted[1]),
                math.exp(shifted[2]),
                math.exp(shifted[3]),
            )
            total = dl.group_sum(item, dl.lane_sum(a + b + c + d))
            if logarithm:
                _store_share(out, first, stride, end, shifted, 1, -math.log(total))
            else:
                _store_share(out, first, stride, end, (a, b, c, d), 1 / total, 0)
            return
        tops = dl.full(lanes, -math.inf, x.dtype)
        for at in range(first, end, stride):
            values = dl.load(x, at, lanes, 1, end - at, -math.inf)
            tops = dl.where(values > tops, values, tops)
        top = dl.lane_max(tops)
        if cooperates and team > 1:
            top = dl.group_max(item, top)
        totals = dl.full(lanes, 0, x.dtype)
        for block in range(first, end, stride * _BLOCK):
            part = dl.full(lanes, 0, x.dtype)
            for at in range(block, min(end, block + stride * _BLOCK), stride):
                if not cooperates:
                    dl.prefetch(x, at + length, lanes)
                part += math.exp(dl.load(x, at, lanes, 1, end - at, -math.inf) - top)
            totals += part
        total = dl.lane_sum(totals)
        if cooperates and team > 1:
            total = dl.group_sum(item, total)
        scale = math.log(total) if logarithm else 1 / total
        for at in range(first, end, stride):
            values = dl.load(x, at, lanes, 1, end - at) - top
            result = values - scale if logarithm else math.exp(values) * scale
            if out.size * out.itemsize >= STREAM_BYTES:
                dl.store(out, at, result, 1, end - at, True)
            else:
                dl.store(out, at, result, 1, end - at)

    return serial_kernel(softmax_rows, "log_softmax" if logarithm else "softmax")


def _run_rows(kernel: Kernel, x: Array, length: int, dtype: np.dtype, *arguments: object) -> Array:
    source = arrays.describe(contiguous(x))
    out, tuning = arrays.allocate(source.shape, dtype, source.device), source.device.tuning
    size = math.prod(source.shape)
    flat, target = source.flat(0, size), arrays.describe(out).flat(0, size)
    team = teams.team_size(length, tuning)
    teams.launch_teams(
        kernel, size // max(length, 1), team, tuning, flat, length, *arguments, target
    )
    return out


def _softmax_op(name: str, summary: str) -> Op:
    def function(x: Array, axis: Axes | None = -1) -> Array:
        axes = checked_axes(name, range(x.ndim) if axis is None else axis, x.ndim)
        order = [n for n in range(x.ndim) if n not in axes] + sorted(axes)
        x, moved = astype(x, _real_type(name, x)), order != sorted(order)
        kernel = _softmax_kernel(name == "log_softmax", arrays.device_of(x).tuning)
        length = math.prod([x.shape[n] for n in axes])
        out = _run_rows(kernel, transpose(x, order) if moved else x, length, x.dtype)
        return contiguous(transpose(out, inverse(order))) if moved else out

    function.__name__, function.__doc__ = name, summary
    op = custom_op(f"dk::{name}", prepared=True)(function)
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
def _log_softmax_gradient(grad: Array, y: Array, x: Array, axis: Axes | None) -> tuple:
    total = reductions.sum(astype(grad, promotion.working(grad.dtype)), axis, True)
    return _log_softmax_step(grad, y, total), None


@functools.cache
def _norm_kernel(centred: bool, scaled: bool, shifted: bool, tuning: str) -> Kernel:
    lanes, cooperates = teams.LANES[tuning], tuning == "gpu"

    def moments(item: Item, team: int, x: Memory, first: int, end: int, centre: Lanes) -> Lanes:
        """The sums of x - centre and of its square."""
        stride = team * lanes
        sums = squares = dl.full(lanes, 0, x.dtype)
        for block in range(first, end, stride * _BLOCK):
            part = square_part = dl.full(lanes, 0, x.dtype)
            for at in range(block, min(end, block + stride * _BLOCK), stride):
                values = dl.load(x, at, lanes, 1, end - at, centre) - centre
                part += values
                square_part = dl.fma(values, values, square_part)
            sums += part
            squares += square_part
        total, square_total = dl.lane_sum(sums), dl.lane_sum(squares)
        if cooperates and team > 1:
            total, square_total = dl.group_sum(item, total), dl.group_sum(item, square_total)
        return total, square_total

    def inverse_deviation(
        total: Lanes, squares: Lanes, length: int, eps: float, dtype: np.dtype
    ) -> Lanes:
        return 1 / math.sqrt(max(squares / length - (total / length) ** 2, 0) + dl.cast(eps, dtype))

    def affine(unit: Lanes, weight: Memory, bias: Memory, column: int, count: int) -> Lanes:
        if scaled:
            unit *= dl.load(weight, column, lanes, 1, count)
        if shifted:
            unit += dl.load(bias, column, lanes, 1, count)
        return unit

    def normalise_rows(
        item: Item,
        rows: int,
        team: int,
        x: Memory,
        length: int,
        weight: Memory,
        bias: Memory,
        eps: float,
        out: Memory,
    ) -> None:
        row = item.get_id(0) // team
        start = row * length
        first = start + item.get_id(0) % team * lanes
        end = start + length if row < rows else first
        stride, in_registers = team * lanes, team > 1 and length <= team * teams.ELEMENTS_PER_MEMBER
        centre = drift = dl.cast(0, x.dtype)
        if centred:
            if cooperates and in_registers:
                a, b, c, d = _load_share(x, first, stride, end, 0)
                centre = dl.group_sum(item, dl.lane_sum(a + b + c + d)) / length
            else:
                centre = moments(item, team, x, first, end, drift)[0] / length
            # In the stored type, so that it can stand for the lanes past the row's end.
            centre = dl.from_half_bits(dl.to_half_bits(centre)) if x.itemsize == 2 else centre
        if cooperates and in_registers:
            a, b, c, d = _load_share(x, first, stride, end, centre)
            a, b, c, d = a - centre, b - centre, c - centre, d - centre
            total = dl.group_sum(item, dl.lane_sum(a + b + c + d)) if centred else drift
            squares = dl.group_sum(item, dl.lane_sum(a * a + b * b + c * c + d * d))
            scale = inverse_deviation(total, squares, length, eps, x.dtype)
            drift, share = total / length, (a, b, c, d)
            for n in range(4):
                at = first + n * stride
                dl.store(
                    out,
                    at,
                    affine((share[n] - drift) * scale, weight, bias, at - start, end - at),
                    1,
                    end - at,
                )
            return
        total, squares = moments(item, team, x, first, end, centre)
        if centred:  # what the first estimate of the mean missed
            drift = total / length
        scale = inverse_deviation(total if centred else drift, squares, length, eps, x.dtype)
        for at in range(first, end, team * lanes):
            if not cooperates:
                dl.prefetch(x, at + length, lanes)
            unit = (dl.load(x, at, lanes, 1, end - at) - centre - drift) * scale
            result = affine(unit, weight, bias, at - start, end - at)
            if out.size * out.itemsize >= STREAM_BYTES:
                dl.store(out, at, result, 1, end - at, True)
            else:
                dl.store(out, at, result, 1, end - at)

    return serial_kernel(normalise_rows, "layer_norm" if centred else "rms_norm")


def _normalised_axes(x: Array, *parameters: Any) -> tuple[int, ...]:
    """The last axis, or as many as the weight or the bias has."""
    count = max([each.ndim for each in parameters if each is not None], default=1)
    return tuple(range(x.ndim - count, x.ndim))


def _expect_axis_and_eps(name: str, shape: tuple[int, ...], eps: float) -> None:
    if not shape or not eps >= 0:
        raise ValueError(
            f"{name}: expected an array with an axis and eps >= 0, got {shape} and {eps}"
        )


def _norm(name: str, x: Array, weight: Array | None, bias: Array | None, eps: float) -> Array:
    axes = _normalised_axes(x, weight, bias)
    derive(_expect_axis_and_eps, name, x.shape, eps)
    for label, each in (("weight", weight), ("bias", bias)):
        if each is not None and (not axes or axes[0] < 0 or each.shape != x.shape[axes[0] :]):
            raise ValueError(
                f"{name}: {label} has shape {each.shape}, which does not end x's {x.shape}"
            )
    dtype = _real_type(name, x, weight, bias)
    weight, bias = (
        None if each is None else contiguous(astype(each, dtype)) for each in (weight, bias)
    )
    tuning = arrays.device_of(x).tuning
    kernel = _norm_kernel(name == "layer_norm", weight is not None, bias is not None, tuning)
    return _run_rows(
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


def _norm_gradients(
    grad: Array,
    x: Array,
    weight: Array | None,
    axes: tuple,
    eps: float,
    centred: bool,
    needs: Sequence[bool],
) -> tuple:
    """With u = (x - mean) / sigma and g = grad * weight: dx = (g - mean(g) - u mean(g u)) /
    sigma."""
    working = promotion.working(grad.dtype)
    grad, x = astype(grad, working), astype(x, working)
    for _ in range(2 * centred):  # the second time removes the first one's rounding
        x = subtract(x, reductions.mean(x, axes, True))
    variance = reductions.mean(square(x), axes, True)
    unit, for_x = _scaled_down(x, variance, eps), None
    if needs[0]:
        g = grad if weight is None else multiply(grad, weight)
        mean = reductions.mean(g, axes, True) if centred else 0.0
        for_x = _norm_step(
            g, unit, mean, reductions.mean(multiply(g, unit), axes, True), variance, eps
        )
    return for_x, multiply(grad, unit) if needs[1] else None


@custom_op("dk::layer_norm", prepared=True)
def layer_norm(
    x: Array, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5
) -> Array:
    """(x - mean) / sqrt(variance + eps) * weight + bias, over the last axis or the weight's
    axes."""
    return _norm("layer_norm", x, weight, bias, eps)


@layer_norm.register_vjp
def _layer_norm_gradient(
    grad: Array,
    out: Array,
    x: Array,
    weight: Array,
    bias: Array | None,
    eps: float,
    needs: Sequence[bool],
) -> tuple:
    axes = _normalised_axes(x, weight, bias)
    return *_norm_gradients(grad, x, weight, axes, eps, True, needs), grad, None


@custom_op("dk::rms_norm", prepared=True)
def rms_norm(x: Array, weight: Array | None = None, eps: float = 1e-5) -> Array:
    """x / sqrt(mean(x**2) + eps) * weight, over the last axis or the weight's axes."""
    return _norm("rms_norm", x, weight, None, eps)


@rms_norm.register_vjp
def _rms_norm_gradient(
    grad: Array, out: Array, x: Array, weight: Array, eps: float, needs: Sequence[bool]
) -> tuple:
    return *_norm_gradients(grad, x, weight, _normalised_axes(x, weight), eps, False, needs), None


def _norm_sample(rng: np.random.Generator, parameters: int) -> list[Any]:
    return [[rng.standard_normal(shape, np.float32) for shape in [(3, 37)] + [(37,)] * parameters]]


layer_norm.register_reference(functools.partial(_norm_reference, centred=True))
rms_norm.register_reference(lambda x, weight, eps: _norm_reference(x, weight, None, eps, False))
layer_norm.register_samples(lambda rng: _norm_sample(rng, 2))
rms_norm.register_samples(lambda rng: _norm_sample(rng, 1))
