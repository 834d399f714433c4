"""The kernels of softmax and the norms, each of which keeps its row in cache."""

import functools
import math

import numpy as np

from dpkernels import language as dl
from dpkernels.functions import teams
from dpkernels.functions.elementwise.catalogue import (
    contiguous,
)
from dpkernels.functions.elementwise.evaluation import STREAM_BYTES
from dpkernels.kernels.kernel import Kernel, serial_kernel
from dpkernels.language.types import Item, Lanes, Memory
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array

_BLOCK = 64  # vectors that are summed apart, to keep a long row's rounding errors small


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
def softmax_kernel(logarithm: bool, tuning: str) -> Kernel:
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


def run_rows(kernel: Kernel, x: Array, length: int, dtype: np.dtype, *arguments: object) -> Array:
    source = arrays.describe(contiguous(x))
    out, tuning = arrays.allocate(source.shape, dtype, source.device), source.device.tuning
    size = math.prod(source.shape)
    flat, target = source.flat(0, size), arrays.describe(out).flat(0, size)
    team = teams.team_size(length, tuning)
    teams.launch_teams(
        kernel, size // max(length, 1), team, tuning, flat, length, *arguments, target
    )
    return out


@functools.cache
def norm_kernel(centred: bool, scaled: bool, shifted: bool, tuning: str) -> Kernel:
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


@functools.cache
def norm_gradient_kernel(centred: bool, scaled: bool, tuning: str) -> Kernel:
    lanes, cooperates = teams.LANES[tuning], tuning == "gpu"

    def over_team(item: Item, team: int, sums: Lanes) -> Lanes:
        total = dl.lane_sum(sums)
        return dl.group_sum(item, total) if cooperates and team > 1 else total

    def norm_gradient(
        item: Item, rows: int, team: int, x: Memory, length: int, grad: Memory, weight: Memory,
        eps: float, products: Memory, out: Memory,
    ) -> None:  # fmt: skip
        """`products` gets grad * u, whose sum over the rows is the weight's gradient."""
        row, stride = item.get_id(0) // team, team * lanes
        start = row * length
        first = start + item.get_id(0) % team * lanes
        end = start + length if row < rows else first
        zero, centre = dl.full(lanes, 0, x.dtype), dl.cast(0, x.dtype)
        for _ in range(2 if centred else 0):  # the second time removes most of the rounding
            sums = zero
            for at in range(first, end, stride):
                sums += dl.load(x, at, lanes, 1, end - at, centre) - centre
            centre += over_team(item, team, sums) / length
        sums = squares = slopes = along = zero
        for block in range(first, end, stride * _BLOCK):
            a = b = c = d = zero
            for at in range(block, min(end, block + stride * _BLOCK), stride):
                values = dl.load(x, at, lanes, 1, end - at, centre) - centre
                g = dl.load(grad, at, lanes, 1, end - at)
                if scaled:
                    g *= dl.load(weight, at - start, lanes, 1, end - at)
                a, b, c, d = a + values, dl.fma(values, values, b), c + g, dl.fma(g, values, d)
            sums, squares, slopes, along = sums + a, squares + b, slopes + c, along + d
        drift = mean = dl.cast(0, x.dtype)
        if centred:
            drift, mean = (
                over_team(item, team, sums) / length,
                over_team(item, team, slopes) / length,
            )
        variance = max(over_team(item, team, squares) / length - drift * drift, 0)
        scale = 1 / math.sqrt(variance + dl.cast(eps, x.dtype))
        overlap = (over_team(item, team, along) / length - drift * mean) * scale
        for at in range(first, end, stride):
            unit = (dl.load(x, at, lanes, 1, end - at) - centre - drift) * scale
            g = dl.load(grad, at, lanes, 1, end - at)
            dl.store(products, at, g * unit, 1, end - at)
            if scaled:
                g *= dl.load(weight, at - start, lanes, 1, end - at)
            dl.store(out, at, (g - mean - unit * overlap) * scale, 1, end - at)

    return serial_kernel(norm_gradient, sums=8 * lanes)
