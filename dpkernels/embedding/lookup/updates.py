"""What a step does to the elements of a row, once their gradient G is summed."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dpkernels import language as dl
from dpkernels.kernels.kernel import builtin_kernel
from dpkernels.language.types import Item, Lanes, Memory
from dpkernels.random.hashing import GOLDEN, mixed, to_a_neighbouring_half
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import Number

ADAM_STEPS, NOISE = range(2)  # the counters
MOMENTS = {"adagrad": 1, "adam": 2}  # for each weight


class Update(NamedTuple):
    """The rule is "store", "sgd", "rowwise", "adagrad" or "adam"."""

    rule: str
    lr: float | Number = 0.0
    eps: float | Number = 0.0
    l2: float | Number = 0.0
    decoupled: float | Number = 0.0
    first_share: float | Number = 0.0  # 1 - beta1
    second_share: float | Number = 0.0


class Trained(NamedTuple):
    """What a step writes. Each of the moments is laid out as the weights are."""

    weights: Array
    moments: Array | None = None
    counters: Array | None = None
    rounds_at_random: bool = False
    rate: Array | None = None  # one number on the device, which multiplies the learning rate


@builtin_kernel
def advance(item: Item, is_adam: bool, counters: Memory) -> None:
    counters[ADAM_STEPS] += dl.int64(is_adam)
    counters[NOISE] = dl.int64(mixed(dl.uint64(counters[NOISE]) + GOLDEN))


@functools.cache
def row_writer(rule: str, lanes: int, rounds_at_random: bool) -> Callable[..., None]:
    """A helper for kernels, which updates a vector of elements. `rate` is the row's own lr."""
    stores, adagrad, adam = rule == "store", rule == "adagrad", rule == "adam"
    numbers = np.arange(max(lanes, 2), dtype=np.uint64)

    def write(total: Lanes, at: int, count: int, rate: float, targets: tuple) -> None:
        weights, moments, counters, lr, eps, l2, decoupled, first_share, second_share = targets
        if stores:
            dl.store(weights, at, total, 1, count)
            return
        direction = total
        if adagrad:
            squares = dl.fma(total, total, dl.load(moments, at, lanes, 1, count))
            dl.store(moments, at, squares, 1, count)
            scale = math.sqrt(squares) + eps
            direction = total / dl.where(scale == 0, dl.float32(1), scale)
        if adam:
            steps = dl.float32(counters[ADAM_STEPS])
            mean = dl.load(moments, at, lanes, 1, count)
            squares = dl.load(moments, weights.size + at, lanes, 1, count)
            mean = (1 - first_share) * mean + first_share * total
            squares = (1 - second_share) * squares + second_share * total * total
            dl.store(moments, at, mean, 1, count)
            dl.store(moments, weights.size + at, squares, 1, count)
            # 1 - beta**steps, without cancelling
            first_bias = -math.expm1(steps * math.log1p(-first_share))
            second_bias = -math.expm1(steps * math.log1p(-second_share))
            scale = (math.sqrt(squares * (1 / second_bias)) + eps) * first_bias
            direction = mean / dl.where(scale == 0, dl.float32(1), scale)
        row = dl.load(weights, at, lanes, 1, count)
        moved = (1 - rate * l2 - lr * decoupled) * row - rate * direction
        if rounds_at_random:
            elements = dl.uint64(at) + dl.load(numbers, 0, lanes)
            moved = to_a_neighbouring_half(moved, dl.uint64(counters[NOISE]) + elements * GOLDEN)
        dl.store(weights, at, moved, 1, count)

    return write
