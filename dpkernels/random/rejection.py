"""Draws that take a varying number of attempts. Attempt t for element n takes its uniform numbers
from the block at the counter (n, t + 1)."""

import math
from collections.abc import Callable

import numpy as np

from dpkernels import language as dl
from dpkernels.core.registry import custom_op
from dpkernels.functions.ordering.keys import flat
from dpkernels.functions.views import stacked
from dpkernels.kernels.kernel import serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Lanes, Memory
from dpkernels.random.philox import on_host, philox
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array

_UNIT = 2.0**-32
# An attempt gives whether it was accepted, and a value, which the next attempt gets.
Attempt = Callable[..., tuple[bool, Lanes]]


def _gamma(a: Lanes, earlier: Lanes, turn: int, u: Lanes, v: Lanes, w: Lanes) -> tuple[bool, Lanes]:
    """Marsaglia and Tsang (2000), for a >= 1."""
    x, d = math.sqrt(-2 * math.log(u)) * math.cos(2 * math.pi * v), a - 1 / 3
    step = x / math.sqrt(9 * d)
    if step <= -1:
        return False, a
    # d (1 - v + log v) for v = (1 + step)**3, in which the lowest orders cancel.
    excess = 3 * (math.log1p(step) - step + step * step / 2) - step**3
    if abs(step) < 0.01:
        excess = step**4 * (step * (0.6 - step / 2) - 0.75)
    return math.log(w) < d * excess, d * (1 + step) ** 3


def _poisson(
    rate: Lanes, earlier: Lanes, turn: int, u: Lanes, v: Lanes, w: Lanes
) -> tuple[bool, Lanes]:
    """The count less floor(rate). For a small rate, arrivals are counted; else Hörmann's PTRS."""
    whole = math.floor(rate)
    if rate < 10:
        waited = earlier - math.log(u)
        return waited >= rate, (turn - whole if waited >= rate else waited)
    b, centred = 0.931 + 2.53 * math.sqrt(rate), u - 0.5
    a, margin = 0.02483 * b - 0.059, 0.5 - abs(centred)
    offset = math.floor((2 * a / max(margin, 1e-9) + b) * centred + (rate - whole) + 0.43)
    k, excess = whole + offset, offset - (rate - whole)
    if margin >= 0.07 and v <= 0.9277 - 3.6224 / (b - 2):
        return True, offset
    if k < 0 or (margin < 0.013 and v > margin):
        return False, offset
    chance = k * math.log(rate) - rate - math.lgamma(k + 1)
    if k >= 10:  # by Stirling's series, as those terms would cancel
        chance = excess - k * math.log1p(excess / rate) - math.log(2 * math.pi * k) / 2
        chance -= (1 - 1 / (30 * k * k)) / (12 * k)
    hat = (1.1239 + 1.1328 / (b - 3.4)) / (a / (margin * margin) + b)
    return math.log(v * hat) <= chance, offset


_ATTEMPTS: dict[str, Attempt] = {"gamma": _gamma, "poisson": _poisson}


@serial_kernel
def draw(
    item: Item, keys: Memory, count: int, parameters: Memory, out: Memory, attempt: dl.constexpr
) -> None:
    row, n = item.get_id(0), item.get_id(1)
    real, parameter = parameters.dtype, parameters[row * count + n]
    value, turn, is_done = dl.cast(0, real), 0, False
    while not is_done:
        low, high, none = dl.uint32(n), dl.uint32(n >> 32), dl.uint32(0)
        a, b, c, _ = philox(low, high, dl.uint32(turn + 1), none, keys[2 * row], keys[2 * row + 1])
        u, v, w = dl.cast(a, real) + 0.5, dl.cast(b, real) + 0.5, dl.cast(c, real) + 0.5
        is_done, value = attempt(parameter, value, turn, u * _UNIT, v * _UNIT, w * _UNIT)
        is_done, turn = is_done or not math.isfinite(parameter), turn + 1
    out[row * count + n] = value


@custom_op("dk::_random_by_rejection", prepared=True)
def by_rejection(keys: Array, parameters: Array, kind: str) -> Array:
    """`parameters` starts with the leading axes of the keys."""
    if keys.shape[-1:] != (2,):
        raise ValueError(f"a key holds two words, got the shape {keys.shape}")
    out, rows = arrays.empty_like(parameters), math.prod(keys.shape[:-1])
    count = math.prod(parameters.shape[keys.ndim - 1 :])
    launch(draw, (rows, count), flat(keys), count, flat(parameters), flat(out), _ATTEMPTS[kind])
    return out


@by_rejection.register_reference
def _reference(key: np.ndarray, parameters: np.ndarray, kind: str) -> np.ndarray:
    found = []
    for n, parameter in enumerate(parameters.ravel().tolist()):
        value, turn, is_done = 0.0, 0, False
        while not is_done:
            units = (on_host(np.array([[n, 0, turn + 1, 0]]), key)[0, :3] + 0.5) * _UNIT
            (is_done, value), turn = _ATTEMPTS[kind](parameter, value, turn, *units), turn + 1
        found.append(value)
    return np.reshape(found, parameters.shape)


by_rejection.register_batch(
    lambda size, flags, keys, parameters, kind: by_rejection(
        stacked(size, flags[0], keys), stacked(size, flags[1], parameters), kind
    )
)
by_rejection.register_samples(
    lambda rng: [
        (
            rng.integers(2**32, size=2, dtype=np.uint32),
            rng.uniform(1, 30, (3, 7)).astype("f4"),
            kind,
        )
        for kind in _ATTEMPTS
    ]
)
