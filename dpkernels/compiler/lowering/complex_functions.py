"""The elementary functions of x + iy, without branches, and with the special cases of C99.

The formulas near branch cuts are Kahan's, from "Branch cuts for complex elementary functions".
"""

from __future__ import annotations

import math
from collections.abc import Callable

from dpkernels.compiler.lowering.reals import Real, where

Pair = tuple[Real, Real]
Function = Callable[[Real, Real], Pair]
_WHOLE_BITS = 7  # of an exponent that is taken by multiplying, as NumPy does below 100


def _chosen(condition: Real, a: Pair, b: Pair) -> Pair:
    return where(condition, a[0], b[0]), where(condition, a[1], b[1])


def _times(a: Pair, b: Pair) -> Pair:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _times_exp(x: Real, factor: Real) -> Real:
    """It overflows only if the product does."""
    half = where(is_large := x > 80, x / 2, x).exp()
    return factor * half * where(is_large, half, 1)


def _is_huge(x: Real, y: Real) -> Real:
    """Whether 1 vanishes beside it. Below that, squares do not overflow."""
    return (abs(x) > x.limits.max**0.4) | (abs(y) > x.limits.max**0.4)


def _rescaled(x: Real, y: Real) -> tuple[Real, Real, Real]:
    """Times a power of 4 that keeps the length from overflowing or losing digits, and its root."""
    size, limits = abs(x).maximum(abs(y)), x.limits
    root = where(size < limits.tiny * 4, x.constant(2.0**30), 1)
    root = where(size > limits.max / 4, 0.5, root)
    return x * (root * root), y * (root * root), root


def _log_length(x: Real, y: Real) -> Real:
    large, small = abs(x).maximum(abs(y)), abs(x).minimum(abs(y))
    x, y, root = _rescaled(x, y)
    near_one = ((large - 1) * (large + 1) + small * small).log1p() / 2
    return where((large > 0.7) & (large < 1.4), near_one, x.hypot(y).log() - 2 * root.log())


def sqrt(x: Real, y: Real) -> Pair:
    a, b, root = _rescaled(x, y)
    major = ((abs(a) + a.hypot(b)) / 2).sqrt() / root
    minor = where(major > 0, abs(y) / (2 * major), major)
    real, imaginary = _chosen(x < 0, (minor, major), (major, minor))
    return _chosen(y.isinf(), (abs(y), y), (real, imaginary.copysign(y)))


def exp(x: Real, y: Real) -> Pair:
    found = _times_exp(x, y.cos()), where(y == 0, y, _times_exp(x, y.sin()))
    far = x.exp(), where(x < 0, 0, y - y)
    return _chosen(x.isinf() & ~y.isfinite(), far, found)


def exp2(x: Real, y: Real) -> Pair:
    return exp(x * math.log(2), y * math.log(2))


def expm1(x: Real, y: Real) -> Pair:
    (real, imaginary), sine = exp(x, y), (y / 2).sin()
    return where(abs(x) < 1, x.expm1() * y.cos() - 2 * sine * sine + 0, real - 1), imaginary


def log(x: Real, y: Real) -> Pair:
    return _log_length(x, y), y.atan2(x)


def log1p(x: Real, y: Real) -> Pair:
    near_zero = (x * (2 + x) + y * y).log1p() / 2
    real = where((abs(x) < 0.5) & (abs(y) < 0.5), near_zero, _log_length(1 + x, y))
    return real, y.atan2(1 + x)


def _to_base(base: int) -> Function:
    def logarithm(x: Real, y: Real) -> Pair:
        real, imaginary = log(x, y)
        return real / math.log(base), imaginary / math.log(base)

    return logarithm


def _hyperbolic(x: Real, even: Real, odd: Real) -> Pair:
    """cosh(x) * even, and sinh(x) * odd."""
    far = _times_exp(abs(x), even / 2), _times_exp(abs(x), odd * x.constant(0.5).copysign(x))
    return _chosen(abs(x) > 40, far, (x.cosh() * even, x.sinh() * odd))


def cosh(x: Real, y: Real) -> Pair:
    (real, imaginary), is_lost = _hyperbolic(x, y.cos(), y.sin()), ~y.isfinite()
    imaginary = where(y == 0, y * x.constant(1).copysign(x), imaginary)
    return where(is_lost & x.isinf(), abs(x), real), where(is_lost & (x == 0), x, imaginary)


def sinh(x: Real, y: Real) -> Pair:
    imaginary, real = _hyperbolic(x, y.sin(), y.cos())
    return where(~y.isfinite() & ((x == 0) | x.isinf()), x, real), where(y == 0, y, imaginary)


def tanh(x: Real, y: Real) -> Pair:
    tangent, sine, one = y.tan(), x.sinh(), x.constant(1).copysign(x)
    secant = 1 + tangent * tangent
    below = 1 + secant * sine * sine
    near = secant * x.cosh() * sine / below, tangent / below
    far = one + (y - y), 4 * y.sin() * y.cos() * (-2 * abs(x)).exp()
    found = _chosen(abs(x) > (10 if x.limits.bits == 32 else 20), far, near)
    real, imaginary = _chosen(x.isinf(), (one, y.constant(0).copysign(y)), found)
    return where(x == 0, x, real), where(y == 0, y, imaginary)


def asinh(x: Real, y: Real) -> Pair:
    (a, b), (c, d) = sqrt(1 + y, -x), sqrt(1 - y, x)
    near = (a * d - c * b).asinh(), y.atan2(a * c - b * d)
    far = _log_length(x, y) + math.log(2), y.atan2(abs(x))
    real, imaginary = _chosen(_is_huge(x, y), far, near)
    return real.copysign(x), where(y == 0, y, imaginary)


def acos(x: Real, y: Real) -> Pair:
    (a, b), (c, d) = sqrt(1 - x, -y), sqrt(1 + x, y)
    near = where(x == 0, math.pi / 2, 2 * a.atan2(c)), (c * b - d * a).asinh()
    far = abs(y).atan2(x), _log_length(x, y) + math.log(2)
    real, imaginary = _chosen(_is_huge(x, y), far, near)
    return real, -imaginary.copysign(y)


def acosh(x: Real, y: Real) -> Pair:
    real, imaginary = acos(x, y)
    return abs(imaginary), real.copysign(y)


def atanh(x: Real, y: Real) -> Pair:
    a, b, length = abs(x), abs(y), x.hypot(y)
    near = (4 * a / ((1 - a) * (1 - a) + b * b)).log1p() / 4
    at_pole = (b.hypot(b.constant(2)).log() - b.log()) / 2
    near = where((a == 1) & (b < 1e-10), at_pole, near)
    angle = (2 * b).atan2((1 - a) * (1 + a) - b * b) / 2
    angle = where((a == 1) & (b > 0) & (b < 1e-10), math.pi / 4, angle)
    far = where(length.isinf(), 0, a / length / length), where(b == b, math.pi / 2, b)
    real, imaginary = _chosen(_is_huge(x, y), far, (where(a == 0, a, near), angle))
    return real.copysign(x), imaginary.copysign(y)


def _circular(function: Function) -> Function:
    """f(z) = -i g(iz)"""

    def turned(x: Real, y: Real) -> Pair:
        real, imaginary = function(-y, x)
        return imaginary, -real

    return turned


def direction(x: Real, y: Real) -> Pair:
    x, y, _ = _rescaled(x, y)
    one, length = x.constant(1), x.hypot(y)
    near = x / where(length == 0, 1, length), y / where(length == 0, 1, length)
    far = where(x.isinf(), one.copysign(x), 0 * x), where(y.isinf(), one.copysign(y), 0 * y)
    return _chosen((x.isinf() ^ y.isinf()) & (x == x) & (y == y), far, near)


def power(x: Real, y: Real, p: Real, q: Real) -> Pair:
    length = where(is_negative := p < 0, x.hypot(y), 1)
    base = x / length / length, where(is_negative, -y, y) / length / length
    whole, left, is_started = (x.constant(1), x.constant(0)), abs(p), p != p
    for _ in range(_WHOLE_BITS):
        is_odd = left != 2 * (half := (left / 2).floor())
        whole = _chosen(is_odd, _chosen(is_started, _times(whole, base), base), whole)
        base, left, is_started = _times(base, base), half, is_started | is_odd
    is_whole = (q == 0) & (p == p.floor()) & (abs(p) < 100)
    found = _chosen(is_whole, whole, exp(*_times(log(x, y), (p, q))))
    of_zero = where(p > 0, x.constant(0), math.nan)
    return _chosen((x == 0) & (y == 0) & ((p != 0) | (q != 0)), (of_zero, of_zero), found)


FUNCTIONS: dict[str, Function] = {
    **{each.__name__: each for each in (sqrt, exp, exp2, expm1, log, log1p, direction)},
    **{each.__name__: each for each in (cosh, sinh, tanh, asinh, acos, acosh, atanh)},
    **{each.__name__[:-1]: _circular(each) for each in (sinh, tanh, asinh, atanh)},
    "cos": lambda x, y: cosh(-y, x),
    "log2": _to_base(2),
    "log10": _to_base(10),
    "rint": lambda x, y: (x.rint(), y.rint()),
}
