"""The variance and the standard deviation."""

import functools
import math

from dpkernels.core.placement import placed
from dpkernels.functions import reductions
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import astype
from dpkernels.functions.reductions import inexact_type, reduced_axes
from dpkernels.functions.statistics import length
from dpkernels.language import promotion
from dpkernels.runtime.geometry import Array, Axes, Shape
from dpkernels.runtime.programs.numbers import derive
from dpkernels.transforms.jit.compiled import Compiled


@functools.partial(Compiled, static_argnums=(2, 3, 4), is_users=False, inlines=True)
def _spread(x: Array, freedom: float, axes: Shape, keepdims: bool, root: bool) -> Array:
    """Compiled, so that the squares are summed as they are made."""
    wide = astype(x, promotion.working(dtype := inexact_type(x)))
    deviations = catalogue.subtract(wide, reductions.mean(wide, axes, True))
    if root:
        return astype(length([deviations], axes, keepdims, freedom), dtype)
    squares = reductions.sum(catalogue.square(deviations), axes, keepdims)
    return astype(catalogue.divide(squares, freedom), dtype)


def _freedom(name: str, count: int, correction: float, ddof: float) -> float:
    if correction and ddof:
        raise ValueError(f"{name}: correction and ddof are one option; give only one")
    return float(max(count - correction - ddof, 0))


def _variation(
    name: str, x: Array, axis: Axes | None, correction: float, ddof: float, keepdims: bool
) -> Array:
    axes = reduced_axes(name, x, axis)
    freedom = derive(_freedom, name, math.prod(x.shape[n] for n in axes), correction, ddof)
    return _spread(x, freedom, axes, bool(keepdims), name == "std")


@placed("x")
def var(
    x: Array,
    /,
    axis: Axes | None = None,
    *,
    correction: float = 0.0,
    ddof: float = 0,
    keepdims: bool = False,
) -> Array:
    """`ddof` is NumPy's name for `correction`."""
    return _variation("var", x, axis, correction, ddof, keepdims)


@placed("x")
def std(
    x: Array,
    /,
    axis: Axes | None = None,
    *,
    correction: float = 0.0,
    ddof: float = 0,
    keepdims: bool = False,
) -> Array:
    """`ddof` is NumPy's name for `correction`."""
    return _variation("std", x, axis, correction, ddof, keepdims)
