"""The elementwise functions that no device has built in."""

import math
import statistics
from collections.abc import Callable

from dpkernels import language as dl
from dpkernels.language.types import Lanes

_SHIFT = 8
# B(2n) / 2n, from Bernoulli's numbers, highest first.
_ASYMPTOTIC = (1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12)
_SLOPE = 2 / math.sqrt(math.pi)  # of erf at 0
_WINITZKI = 0.147
_HALF_PRECISION_BITS = 11


def integer_power(base: int, exponent: int) -> Lanes:
    result, factor, left = dl.int64(1), dl.int64(base), dl.uint64(exponent)
    while left:
        if left & dl.uint64(1):
            result *= factor
        factor *= factor
        left >>= dl.uint64(1)
    return result


def inverse_erf(y: Lanes) -> Lanes:
    """Winitzki's approximation, which is within 0.2%, and then Halley's method."""
    size = abs(y)
    logarithm = math.log1p(size) + math.log1p(-size)
    middle = 2 / (math.pi * _WINITZKI) + logarithm / 2
    x: Lanes = math.sqrt(math.sqrt(middle * middle - logarithm / _WINITZKI) - middle)
    x = dl.where(size < 0.1, size / _SLOPE, x)
    for _ in range(3):
        excess = dl.where(size < 0.5, math.erf(x) - size, (1 - size) - math.erfc(x))
        x = x - excess / (_SLOPE * math.exp(-x * x) + x * excess)
    return math.copysign(dl.where(size == 1, math.inf, x), y)


def inverse_erf_on_host(y: float) -> float:
    if not abs(y) < 1:
        return math.inf * y if abs(y) == 1 else math.nan
    x = -statistics.NormalDist().inv_cdf((1 - abs(float(y))) / 2) / math.sqrt(2)
    return math.copysign(x - (math.erf(x) - abs(y)) / _SLOPE if abs(y) < 1e-3 else x, y)


def log_gamma_on_host(x: float) -> float:
    return math.inf if (x <= 0 and not x % 1) or x > 2.5e305 else math.lgamma(x)


def _times(constant: float, x: Lanes) -> Lanes:
    """A number beside float16 is rounded to that, so the constant comes in two parts. They have
    one sign, as x may be infinite."""
    step = 2.0 ** (math.frexp(constant)[1] - _HALF_PRECISION_BITS)
    leading = math.trunc(constant / step) * step
    return leading * x + (constant - leading) * x


def normal_distribution(f: Callable[..., Lanes], x: Lanes) -> Lanes:
    return 0.5 * f("erfc", _times(-math.sqrt(0.5), x))


def digamma(f: Callable[..., Lanes], x: Lanes) -> Lanes:
    """In primitives, so that it has every derivative. psi(x) = psi(1 - x) - pi / tan(pi x) and
    psi(x) = psi(x + 1) - 1 / x lead to where its asymptotic series holds."""
    x = f("_promoted", x, f("exp", x))
    z = f("where", x < 0, 1 - x, x)
    steps, far, series = sum(1 / (z + n) for n in range(1, _SHIFT)), 1 / (z + _SHIFT), 0.0
    for coefficient in _ASYMPTOTIC:
        series = (series + coefficient) * (far * far)
    offset = f("where", x < 0, x - f("rint", x), 0.25)
    angle = _times(math.pi, offset)
    mirrored = f("where", offset == 0, math.nan, _times(math.pi, 1 / f("tan", angle)))
    return f("log", z + _SHIFT) - far / 2 - series - steps - 1 / z - f("where", x < 0, mirrored, 0)
