"""Real spherical harmonics, as polynomials in x, y and z, with y as the polar axis."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from dpkernels.core.placement import Placement
from dpkernels.functions import reductions
from dpkernels.functions.elementwise.catalogue import rsqrt, square, where
from dpkernels.functions.elementwise.op import fixed
from dpkernels.functions.views import reshape
from dpkernels.language.expression import Symbol
from dpkernels.language.formula import Formula
from dpkernels.language.types import Lanes
from dpkernels.o3.algebra.irreps import Irreps
from dpkernels.o3.algebra.wigner import checked_degree
from dpkernels.o3.checks import expect_one_precision
from dpkernels.o3.layers.channel_map import ChannelMap, Part, Slot, apply_map
from dpkernels.o3.product.form import Segment
from dpkernels.plumbing.choices import choice
from dpkernels.runtime.geometry import Array

_NAME = "spherical_harmonics"
MAX_DEGREES = 1024
_SHORTEST = 1e-12
_SQUARED_SCALES = {
    "norm": lambda l: 1.0,
    "component": lambda l: 2 * l + 1,
    "integral": lambda l: (2 * l + 1) / (4 * math.pi),
}


def _to_unit(x: Symbol, length2: Symbol) -> Symbol:
    long_enough = ~(length2 <= _SHORTEST**2)
    return x * where(long_enough, rsqrt(where(long_enough, length2, 1)), 1 / _SHORTEST)


_normalised = fixed(_to_unit, "unit_vector")


@functools.cache
def _mapping(degrees: tuple[int, ...], normalization: str) -> ChannelMap:
    def harmonics(vector: list) -> list:
        """Y[l, ±n] = P[l, n] times the real or imaginary part of (z + ix)^n, where
        P[l, n] = sqrt((l - n)! / (l + n)!) r^(l - n) (d/dt)^n Legendre_l(t) at t = y / r."""
        x, y, z = vector
        radius2, top = x * x + y * y + z * z, max(degrees)
        cosine: Lanes = 1.0
        sine: Lanes = 0.0
        diagonal, found = 1.0, {}
        for n in range(top + 1):
            before: Lanes = 0.0
            current: Lanes = diagonal
            for l in range(n, top + 1):
                scale = math.sqrt(_SQUARED_SCALES[normalization](l) * (2 if n else 1))
                found[l, -n], found[l, n] = scale * current * sine, scale * current * cosine
                divisor = math.sqrt((l + 1 - n) * (l + 1 + n))
                falling = math.sqrt((l - n) * (l + n)) / divisor * before * radius2
                before, current = current, (2 * l + 1) / divisor * current * y - falling
            cosine, sine = z * cosine - x * sine, z * sine + x * cosine
            diagonal *= math.sqrt((2 * n + 1) / (2 * n + 2))
        return [found[l, m] for l in degrees for m in range(-l, l + 1)]

    width = sum(2 * l + 1 for l in degrees)
    reads, writes = (((0, Segment(0, 1, size, 1, 1)),) for size in (3, width))
    part = Part(Formula.trace(harmonics, 3).expression, reads, writes)
    return ChannelMap(_NAME, (part,), (Slot("x", 3),), (Slot("y", width),))


def spherical_harmonics(
    l: int | Sequence[int] | Irreps | str,
    x: Array,
    normalize: bool,
    normalization: str = "integral",
) -> Array:
    """The harmonics of vectors (..., 3) for a degree, a list of degrees or irreps, side by side.

    `normalize` first divides each vector by max(length, 1e-12).
    """
    listed = l if np.iterable(l) else [l]
    if isinstance(l, (str, Irreps)):
        listed = (ir.l for mul, ir in Irreps(l) for _ in range(mul))
    degrees = tuple(checked_degree(_NAME, n) for n in itertools.islice(listed, MAX_DEGREES + 1))
    if not 1 <= len(degrees) <= MAX_DEGREES:
        raise ValueError(f"{_NAME}: expected at least one degree, and at most the limit of 1,024")
    normalization = choice(_NAME, "normalization", normalization, _SQUARED_SCALES)
    call = Placement(_NAME, x=x)
    (x,) = call.arrays
    expect_one_precision(_NAME, x=x)
    if x.shape[-1:] != (3,):
        raise ValueError(f"{_NAME}: x must have shape (..., 3), got {x.shape}")
    rows = x if x.ndim == 2 else reshape(x, (x.size // 3, 3))
    if normalize:
        rows = _normalised(rows, reductions.sum(square(rows), -1, True))
    (values,) = apply_map([rows], _mapping(degrees, normalization), None)
    return call.result(values if x.ndim == 2 else reshape(values, (*x.shape[:-1], values.shape[1])))
