"""Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), and numbers made from its words.

Block n of a stream is the function at the counter (n's low word, n's high word, 0, stream). Normal
numbers take only operations that IEEE 754 rounds exactly, so their bits too are the same anywhere.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from dpkernels import language as dl
from dpkernels.core.registry import custom_op
from dpkernels.core.rules import keeps_leading_axes
from dpkernels.functions.ordering.keys import flat
from dpkernels.kernels.kernel import Kernel, serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Lanes, Memory
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array

_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_CPU_LANES, _CPU_TURNS = 16, 64


def _wide_product(x: Lanes, multiplier: int) -> tuple:
    product = dl.cast(x, dl.uint64) * dl.uint64(multiplier)
    return dl.cast(product >> dl.uint64(32), dl.uint32), dl.cast(product, dl.uint32)


def philox(a: Lanes, b: Lanes, c: Lanes, d: Lanes, first: int, second: int) -> tuple:
    for turn in range(_ROUNDS):
        high_a, low_a = _wide_product(a, _MULTIPLIERS[0])
        high_c, low_c = _wide_product(c, _MULTIPLIERS[1])
        a = dl.cast(high_c ^ b ^ dl.uint32(dl.int64(first) + turn * _KEY_STEPS[0]), dl.uint32)
        c = dl.cast(high_a ^ d ^ dl.uint32(dl.int64(second) + turn * _KEY_STEPS[1]), dl.uint32)
        b, d = low_c, low_a
    return a, b, c, d


def _joined(low: Lanes, high: Lanes) -> Lanes:
    return dl.cast(high, dl.uint64) << dl.uint64(32) | dl.cast(low, dl.uint64)


def _series(coefficients: tuple) -> Callable[[Lanes], Lanes]:
    """Horner's scheme as nested helpers, since a loop over a tuple stays a loop of branches."""
    *higher, last = coefficients
    inner = _series(tuple(higher)) if higher else None

    def constant(x: Lanes) -> Lanes:
        return last

    def series(x: Lanes) -> Lanes:
        return dl.fma(x, inner(x), last)  # type: ignore[misc]

    return series if higher else constant


def _box_muller(real: type[np.floating]) -> Callable[[Lanes, Lanes], tuple]:
    """From two words as wide as `real` to two normal numbers."""
    width, fraction = np.finfo(real).bits, np.finfo(real).nmant
    signed, terms = (np.int32, range(5)[::-1]) if width == 32 else (np.int64, range(11)[::-1])
    half_root = real(0.5**0.5).view(signed)
    of_atanh = _series(tuple(real(-4 / (2 * n + 1)) for n in terms))
    of_sine = _series(tuple(real((-1) ** n / math.factorial(2 * n + 1)) for n in terms))
    of_cosine = _series(tuple(real((-1) ** n / math.factorial(2 * n)) for n in terms))
    unit, eighth, log_four = (
        real(2.0**-width),
        real(math.pi * 2.0 ** -(width + 1)),
        real(-math.log(4)),
    )

    def pair(radial: Lanes, angular: Lanes) -> tuple:
        # u = m 2**e with m near 1, and log m = 2 atanh((m - 1) / (m + 1)).
        bits = dl.bitcast(dl.fma(dl.cast(radial, real), unit, unit / real(2)), signed)
        exponent = dl.cast((bits - half_root) >> fraction, signed)
        mantissa = dl.bitcast(dl.cast(bits - (exponent << fraction), signed), real)
        ratio = (mantissa - real(1)) / (mantissa + real(1))
        of_exponent = dl.cast(exponent, real) * log_four
        radius = math.sqrt(dl.fma(ratio, of_atanh(ratio * ratio), of_exponent))
        # The top two bits choose a quarter of the circle, and the others an angle within it.
        turn = dl.cast(angular, signed)
        angle = dl.cast(dl.cast(turn << 2, signed), real) * eighth
        x, y = of_cosine(angle * angle), angle * of_sine(angle * angle)
        swaps, radius = dl.cast(turn << 1, signed) < 0, dl.where(turn < 0, -radius, radius)
        return radius * dl.where(swaps, y, x), radius * dl.where(swaps, x, y)

    return pair


def _converter(kind: str, dtype: np.dtype) -> Callable[[Lanes, Lanes], tuple]:
    real = np.float64 if dtype.itemsize == 8 else np.float32
    if kind == "normal":
        return _box_muller(real)
    digits = np.finfo(dtype).nmant + 1 if kind == "uniform" else 0
    dropped, unit = np.finfo(real).bits - digits, real(2.0**-digits)

    def words(first: Lanes, second: Lanes) -> tuple:
        return first, second

    def fractions(first: Lanes, second: Lanes) -> tuple:
        return dl.cast(first >> dropped, real) * unit, dl.cast(second >> dropped, real) * unit

    return fractions if digits else words


@functools.cache
def _kernel(kind: str, dtype: np.dtype, tuning: str) -> Kernel:
    convert, wide, on_cpu = _converter(kind, dtype), dtype.itemsize == 8, tuning == "cpu"
    lanes, turns = (_CPU_LANES, _CPU_TURNS) if on_cpu else (1, 1)
    step, numbers = 2 if wide else 4, np.arange(_CPU_LANES, dtype=np.int64)

    def put(out: Memory, at: int, left: int, values: Lanes) -> None:
        dl.store(out, at, values, step, (left + step - 1) // step)

    def draw(item: Item, keys: Memory, stream: int, count: int, out: Memory) -> None:
        row = item.get_id(0)
        for turn in range(turns):
            first = (item.get_id(1) * turns + turn) * lanes
            block = first + dl.load(numbers, 0, lanes) if on_cpu else first
            counter = dl.cast(block, dl.uint32), dl.cast(block >> 32, dl.uint32)
            rest = dl.full(lanes, 0, dl.uint32), dl.full(lanes, stream, dl.uint32)
            a, b, c, d = philox(
                counter[0], counter[1], rest[0], rest[1], keys[2 * row], keys[2 * row + 1]
            )
            at, left = row * count + first * step, count - first * step
            if wide:
                p, q = convert(_joined(a, b), _joined(c, d))
                put(out, at, left, p)
                put(out, at + 1, left - 1, q)
                continue
            (w, x), (y, z) = convert(a, b), convert(c, d)
            if on_cpu:
                put(out, at, left, w)
                put(out, at + 1, left - 1, x)
                put(out, at + 2, left - 2, y)
                put(out, at + 3, left - 3, z)
            else:
                lane = dl.load(numbers, 0, 4)
                four = dl.where(lane < 2, dl.where(lane == 0, w, x), dl.where(lane == 2, y, z))
                dl.store(out, at, four, 1, left)

    return serial_kernel(draw, kind)


@custom_op("dk::_random", prepared=True)
def drawn(keys: Array, stream: int, kind: str, shape: tuple, dtype: DTypeLike) -> Array:
    """For each key of (..., 2), an array of "bits", or of "uniform" or "normal" numbers."""
    if keys.shape[-1:] != (2,):
        raise ValueError(f"random: a key has two words, got the shape {keys.shape}")
    device, count, dtype = arrays.device_of(keys), math.prod(shape), np.dtype(dtype)
    out = arrays.allocate((*keys.shape[:-1], *shape), dtype, device)
    share = (2 if dtype.itemsize == 8 else 4) * (
        _CPU_LANES * _CPU_TURNS if device.tuning == "cpu" else 1
    )
    extent = (math.prod(keys.shape[:-1]), -(-count // share))
    launch(_kernel(kind, dtype, device.tuning), extent, flat(keys), stream, count, flat(out))
    return out


def on_host(counters: np.ndarray, key: np.ndarray) -> np.ndarray:
    """The same function in NumPy, for counters of (..., 4)."""
    (a, b, c, d), mask = np.moveaxis(counters.astype(object), -1, 0), 2**32 - 1
    for turn in range(_ROUNDS):
        first, second = ((int(word) + turn * step) & mask for word, step in zip(key, _KEY_STEPS))
        p, q = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b, c, d = q >> 32 ^ b ^ first, q & mask, p >> 32 ^ d ^ second, p & mask
    return np.stack([a, b, c, d], -1).astype(np.uint32)


@drawn.register_reference
def _reference(
    key: np.ndarray, stream: int, kind: str, shape: tuple, dtype: DTypeLike
) -> np.ndarray:
    count, width = math.prod(shape), 64 if np.dtype(dtype).itemsize == 8 else 32
    counters = np.array([(n, 0, 0, stream) for n in range(count + 1)])
    values = on_host(counters, key).ravel().view(f"u{width // 8}")
    if kind == "uniform":
        digits = np.finfo(dtype).nmant + 1  # type: ignore[arg-type]
        values = (values >> values.dtype.type(width - digits)) * 2.0**-digits
    elif kind == "normal":
        radius = np.sqrt(-2 * np.log((values[::2] + 0.5) * 2.0**-width))
        quarter, within = np.divmod(values[1::2] * 2.0 ** (2 - width), 1)
        angle = (within - (within >= 0.5)) * np.pi / 2
        x, y = np.cos(angle), np.sin(angle)
        values = (np.where(quarter % 2, [y, x], [x, y]) * np.where(quarter > 1, -radius, radius)).T
    return values.ravel()[:count].astype(dtype).reshape(shape)


keeps_leading_axes(drawn)
drawn.register_samples(
    lambda rng: [
        (rng.integers(2**32, size=2, dtype=np.uint32), 0, kind, (3, 23), dtype)
        for kind, dtype in (("bits", np.uint32), ("uniform", np.float32), ("normal", np.float32))
    ]
)
