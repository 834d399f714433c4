"""Elementwise functions and tests that are a formula in others."""

import math

import numpy as np

from dpkernels.core.placement import placed
from dpkernels.everyday.joining import shape
from dpkernels.functions import statistics
from dpkernels.functions.dtypes import result_type
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import (
    Operand,
    astype,
    isnan,
    multiply,
    where,
)
from dpkernels.functions.elementwise.op import fixed
from dpkernels.language.expression import Symbol, apply
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.traced import Traced

_PER_DEGREE = math.pi / 180


def _as_float(x: Symbol) -> Symbol:
    return apply("_promoted", x, catalogue.exp(x))


@fixed
def deg2rad(x: Symbol) -> Symbol:
    """Degrees as radians."""
    return _as_float(x) * _PER_DEGREE


@fixed
def rad2deg(x: Symbol) -> Symbol:
    """Radians as degrees."""
    return _as_float(x) / _PER_DEGREE


@fixed
def fabs(x: Symbol) -> Symbol:
    """The absolute value, as a float."""
    return catalogue.copysign(x, 1)


@fixed
def sinc(x: Symbol) -> Symbol:
    """sin(pi x) / (pi x), and 1 at 0."""
    y = _as_float(x) * math.pi
    near, far = where(abs(y) < 1e-2, y, 0) ** 2, where(abs(y) < 1e-2, 1, y)
    return where(
        abs(y) < 1e-2, 1 - near / 6 * (1 - near / 20 * (1 - near / 42)), catalogue.sin(far) / far
    )


@fixed
def cbrt(x: Symbol) -> Symbol:
    """The real cube root."""
    size = abs(_as_float(x))
    root = size ** (1 / 3)
    better = root + (size / (root * root) - root) / 3
    return catalogue.copysign(where(catalogue.isfinite(better), better, root), x)


@fixed
def fmod(x: Symbol, y: Symbol) -> Symbol:
    """The remainder that has the sign of x."""
    return where(x < 0, -(-x % abs(y)), x % abs(y))


@fixed
def fmax(x: Symbol, y: Symbol) -> Symbol:
    """`maximum` that passes over a NaN."""
    return catalogue.maximum(where(x != x, y, x), where(y != y, x, y))


@fixed
def fmin(x: Symbol, y: Symbol) -> Symbol:
    """`minimum` that passes over a NaN."""
    return catalogue.minimum(where(x != x, y, x), where(y != y, x, y))


@fixed
def heaviside(x: Symbol, at_zero: Symbol) -> Symbol:
    """0 below zero, and 1 above."""
    return where(x == 0, at_zero, (catalogue.sign(_as_float(x)) + 1) / 2)


@fixed
def isposinf(x: Symbol) -> Symbol:
    """Whether each element is +inf."""
    return catalogue.isinf(x) & (x > 0)


@fixed
def isneginf(x: Symbol) -> Symbol:
    """Whether each element is -inf."""
    return catalogue.isinf(x) & (x < 0)


@fixed
def isreal(x: Symbol) -> Symbol:
    """Whether each element's imaginary part is 0."""
    return catalogue.imag(x) == 0


@fixed
def iscomplex(x: Symbol) -> Symbol:
    """Whether each element's imaginary part is not 0."""
    return catalogue.imag(x) != 0


def iscomplexobj(x: Operand, /) -> bool:
    """Whether an array's type is complex."""
    return result_type(arrays.on_host(x) if isinstance(x, (list, tuple)) else x).kind == "c"


def isrealobj(x: Operand, /) -> bool:
    """Whether an array's type is not complex."""
    return not iscomplexobj(x)


def divmod(x: Operand, y: Operand, /) -> tuple[Array, Array]:
    """`floor_divide` and `remainder`."""
    return catalogue.floor_divide(x, y), catalogue.remainder(x, y)


_angle = fixed(lambda z: catalogue.arctan2(catalogue.imag(z), catalogue.real(z)), "angle")


def angle(z: Operand, /, deg: bool = False) -> Array:
    """The angle of each complex number, from -pi to pi."""
    return rad2deg(_angle(z)) if deg else _angle(z)


_replaced = fixed(
    lambda x, nan, top, bottom: where(
        x != x, nan, where(catalogue.isinf(x), where(x > 0, top, bottom), x)
    ),
    "nan_to_num",
)


@placed("x")
def nan_to_num(
    x: Array, /, *, nan: Operand = 0.0, posinf: Operand | None = None, neginf: Operand | None = None
) -> Array:
    """Replace NaN and the infinities by numbers: by default, 0 and the type's extremes."""
    if x.dtype.kind == "c":
        parts = catalogue.real(x), catalogue.imag(x)
        return catalogue.from_parts(
            *(nan_to_num(y, nan=nan, posinf=posinf, neginf=neginf) for y in parts)
        )
    if x.dtype.kind != "f":
        return catalogue.copy(x)
    top = np.finfo(x.dtype).max
    return astype(
        _replaced(x, nan, top if posinf is None else posinf, -top if neginf is None else neginf),
        x.dtype,
    )


@fixed
def _isclose(a: Symbol, b: Symbol, rtol: Symbol, atol: Symbol, equal_nan: Symbol) -> Symbol:
    b = b * 1.0
    is_near = (abs(a - b) <= atol + rtol * abs(b)) & catalogue.isfinite(b)
    return is_near | (a == b) | ((a != a) & (b != b) & (equal_nan != 0))


@placed("a", "b")
def isclose(
    a: Array, b: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Array:
    """Whether |a - b| <= atol + rtol |b|, for each element."""
    return _isclose(a, b, rtol, atol, int(equal_nan))


def _verdict(flags: Array) -> Array | bool:
    found = statistics.all(flags)
    return found if isinstance(found, Traced) else bool(arrays.asnumpy(found))


def allclose(
    a: Array, b: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Array | bool:
    """Whether all elements are close. The result is a Python bool, unless it is traced."""
    return _verdict(isclose(a, b, rtol, atol, equal_nan))


def array_equal(a: Array, b: Array, equal_nan: bool = False) -> Array | bool:
    """Whether the shapes and all elements are equal. It is Python's bool, as in `allclose`."""
    if shape(a) != shape(b):
        return False
    same = catalogue.equal(a, b)
    return _verdict(catalogue.logical_or(same, multiply(isnan(a), isnan(b))) if equal_nan else same)


radians = deg2rad
degrees = rad2deg
fix = catalogue.trunc
around = catalogue.round
