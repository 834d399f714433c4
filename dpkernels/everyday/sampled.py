"""Functions that are known at samples: slopes, integrals, interpolation and convolution."""

import functools
import math

import numpy as np

from dpkernels import linalg
from dpkernels.core.placement import placed
from dpkernels.core.tracer import as_constant
from dpkernels.everyday.joining import shape
from dpkernels.functions import arranging, creation, reductions, scans, statistics
from dpkernels.functions.arranging import (
    along,
    expand_dims,
    flip,
    moveaxis,
    pad,
    ravel,
)
from dpkernels.functions.dtypes import result_type
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import (
    Operand,
    add,
    astype,
    divide,
    isnan,
    multiply,
    subtract,
    where,
)
from dpkernels.functions.elementwise.op import fixed
from dpkernels.functions.indexing.assertions import expect
from dpkernels.functions.indexing.gathering import picked
from dpkernels.functions.ordering import searching
from dpkernels.functions.ordering.sort import argsort
from dpkernels.functions.reductions import inexact_type
from dpkernels.functions.shapes import concatenate
from dpkernels.functions.views import broadcast_to, checked_axes, reshape
from dpkernels.functions.windows import windows
from dpkernels.language import promotion
from dpkernels.language.expression import Symbol
from dpkernels.plumbing.choices import choice
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array, Axes
from dpkernels.transforms.jit.compiled import Compiled


def _at(x: Array, start: int | None, stop: int | None) -> Array:
    return along(x, -1, slice(start, stop))


def _slopes(y: Array, spacing: Operand, edge_order: int) -> Array:
    """Along the last axis, those of the parabolas through each three neighbours."""
    if y.shape[-1] <= edge_order:
        raise ValueError(
            f"gradient: an axis needs {edge_order + 1} elements or more, got {y.shape[-1]}"
        )
    if not shape(spacing):
        steps = creation.full(
            y.shape[-1] - 1, spacing, np.finfo(y.dtype).dtype, device=arrays.device_of(y)
        )
    elif shape(spacing) == y.shape[-1:]:
        points = creation.asarray(spacing, device=arrays.device_of(y))
        steps = astype(
            arranging.diff(astype(points, inexact_type(points))), np.finfo(y.dtype).dtype
        )
    else:
        raise ValueError(
            f"gradient: coordinates of shape {shape(spacing)} do not fit {y.shape[-1]} samples"
        )
    chords, before, after = divide(arranging.diff(y), steps), _at(steps, 0, -1), _at(steps, 1, None)
    bends = divide(arranging.diff(chords), add(before, after))
    first, last = _at(chords, 0, 1), _at(chords, -1, None)
    if edge_order == 2:
        first = subtract(first, multiply(_at(bends, 0, 1), _at(steps, 0, 1)))
        last = add(last, multiply(_at(bends, -1, None), _at(steps, -1, None)))
    inner = _weighted(_at(chords, 0, -1), _at(chords, 1, None), before, after)
    if not shape(spacing):  # the middle sample drops out, even if it is not finite
        inner = divide(subtract(_at(y, 2, None), _at(y, 0, -2)), add(before, after))
    return concatenate([first, inner, last], -1)


_weighted = fixed(lambda left, right, a, b: (left * b + right * a) / (a + b), "gradient")


@placed("y")
def gradient(
    y: Array, /, *spacings: Operand, axis: Axes | None = None, edge_order: int = 1
) -> Array | tuple[Array, ...]:
    """Central differences along each axis. A spacing is a number, or the samples' coordinates."""
    axes = checked_axes("gradient", range(y.ndim) if axis is None else axis, y.ndim)
    if len(spacings) <= 1 and not (spacings and shape(spacings[0])):
        spacings = (spacings or (1,)) * len(axes)
    if len(spacings) != len(axes) or edge_order not in (1, 2):
        raise ValueError(
            f"gradient: expected a spacing for each of {len(axes)} axes, and edge_order 1 or 2"
        )
    y = astype(y, inexact_type(y))
    found = tuple(
        moveaxis(_slopes(moveaxis(y, n, -1), spacing, edge_order), -1, n)
        for n, spacing in zip(axes, spacings)
    )
    return found[0] if len(found) == 1 else found


@placed("y", "x", "dx")
def trapezoid(y: Array, /, x: Array | None = None, dx: Operand = 1.0, axis: int = -1) -> Array:
    """The integral along an axis, by the trapezoidal rule."""
    y = moveaxis(astype(y, inexact_type(y)), axis, -1)
    if x is not None:
        dx = arranging.diff(x if x.ndim == 1 else moveaxis(x, axis, -1))
    return divide(reductions.sum(multiply(add(_at(y, 1, None), _at(y, 0, -1)), dx), -1), 2)


def _line(x: Symbol, x0: Symbol, x1: Symbol, y0: Symbol, y1: Symbol) -> Symbol:
    is_between = x0 < x1
    run, width = where(is_between, x - x0, 0), where(is_between, x1 - x0, 1)
    is_plain = catalogue.isfinite(y1 - y0)
    found = y0 + where(is_plain, y1 - y0, 0) / width * run
    return where(is_plain | (run == 0), found, y0 + y1)


_on_line = fixed(_line, "interp")


@placed("x", "xp", "fp", "left", "right")
def interp(
    x: Array,
    xp: Array,
    fp: Array,
    left: Operand | None = None,
    right: Operand | None = None,
    period: float | None = None,
) -> Array:
    """Straight lines through the points (xp, fp), where xp rises. Outside them it is `left` and
    `right`; by default, the nearest value."""
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ValueError(
            f"interp: expected two vectors of one length, got {xp.shape} and {fp.shape}"
        )
    dtype = arrays.device_of(x).narrowed(result_type(x, xp, 1.0))
    x, xp, fp = astype(x, dtype), astype(xp, dtype), astype(fp, inexact_type(fp))
    if period is not None:
        if not period:
            raise ValueError("interp: the period must not be 0")
        x, xp = (catalogue.remainder(each, abs(period)) for each in (x, xp))
        xp, fp = (picked(each, argsort(xp)) for each in (xp, fp))
        xp = concatenate(
            [subtract(_at(xp, -1, None), abs(period)), xp, add(_at(xp, 0, 1), abs(period))]
        )
        fp = pad(fp, 1, "wrap")
    expect(
        catalogue.logical_not(catalogue.less(arranging.diff(xp), 0)),
        "interp: xp must rise; sort the points",
    )
    after = searching.searchsorted(xp, flat := ravel(x), "right")
    places = [catalogue.clip(subtract(after, back), 0, xp.size - 1) for back in (1, 0)]
    found = _on_line(flat, *(picked(each, at) for each in (xp, fp) for at in places))
    for value, is_beyond, end in ((left, catalogue.less, 0), (right, catalogue.greater, -1)):
        found = found if value is None else where(is_beyond(flat, along(xp, 0, end)), value, found)
    return reshape(where(isnan(flat), math.nan, found), x.shape)


@functools.partial(Compiled, static_argnums=(2, 3), is_users=False, inlines=True)
def _slid(a: Array, v: Array, before: int, after: int) -> Array:
    """Compiled, so that the products are summed as they are made."""
    dtype = arrays.device_of(a).narrowed(result_type(a, v))
    padded = pad(astype(a, promotion.working(dtype)), (before, after))
    return astype(reductions.sum(multiply(windows(padded, v.size, 0), v), -1), dtype)


def _convolved(name: str, a: Array, v: Array, mode: str) -> Array:
    if a.ndim > 1 or v.ndim > 1 or not a.size or not v.size:
        raise ValueError(
            f"{name}: expected two vectors that are not empty, got {a.shape} and {v.shape}"
        )
    short, long = sorted((ravel(v), ravel(a)), key=len)
    reach = short.size - 1
    before = (reach + (name == "convolve" or a.size >= v.size)) // 2
    ends = {"full": (reach, reach), "same": (before, reach - before), "valid": (0, 0)}
    return _slid(long, flip(short), *ends[choice(name, "mode", mode, tuple(ends))])


@placed("a", "v")
def convolve(a: Array, v: Array, mode: str = "full") -> Array:
    """Convolve two vectors in the mode "full", "same" or "valid". It uses no FFT."""
    return _convolved("convolve", a, v, mode)


@placed("a", "v")
def correlate(a: Array, v: Array, mode: str = "valid") -> Array:
    """`convolve` with v reversed and conjugated."""
    return _convolved("correlate", a, flip(catalogue.conj(v) if v.dtype.kind == "c" else v), mode)


@placed("x")
def unwrap(x: Array, /, *, axis: int = -1, period: float = 2 * math.pi) -> Array:
    """Add multiples of the period, so that no step along the axis is longer than half of it."""
    turns = divide(arranging.diff(as_constant(x), axis=axis), period)
    whole = catalogue.copysign(catalogue.ceil(subtract(catalogue.absolute(turns), 0.5)), turns)
    return subtract(
        x, multiply(scans.cumulative_sum(whole, axis=axis, include_initial=True), period)
    )


@placed("p", "x")
def polyval(p: Array, x: Operand) -> Array:
    """Evaluate a polynomial, whose coefficients start with that of the highest power."""
    found = multiply(
        catalogue.not_equal(x, x), astype(reductions.sum(along(p, 0, slice(0)), 0), p.dtype)
    )
    for coefficient in arranging.unstack(p):
        found = catalogue.muladd(found, x, coefficient)
    return found


@placed("x")
def vander(x: Array, /, N: int | None = None, increasing: bool = False) -> Array:
    """A row of N powers for each element of a vector, the highest first."""
    if x.ndim != 1:
        raise ValueError(f"vander: expected a vector, got the shape {x.shape}")
    count = x.size if N is None else N
    factors = broadcast_to(expand_dims(x, 1), (x.size, max(count - 1, 0)))
    found = _at(scans.cumulative_prod(factors, axis=1, include_initial=True), 0, count)
    return found if increasing else flip(found, 1)


@placed("x", "y")
def polyfit(x: Array, y: Array, deg: int) -> Array:
    """The coefficients of the polynomial that fits by least squares, for `polyval`."""
    powers = vander(astype(x, inexact_type(x)), deg + 1)
    scale = statistics.as_scale(linalg.vector_norm(as_constant(powers), axis=0))
    found = linalg.lstsq(divide(powers, scale), y).solution
    return divide(found, scale if y.ndim == 1 else expand_dims(scale, 1))
