"""Gamma, beta and Poisson numbers, and choices among given values. The calls are JAX's."""

import math
import operator

import numpy as np
from numpy.typing import DTypeLike

from dpkernels.core.placement import placed
from dpkernels.core.tracer import as_constant
from dpkernels.functions import statistics
from dpkernels.functions.arranging import along, broadcast_shapes, unstack
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import Operand, astype, exp, log, where
from dpkernels.functions.elementwise.op import fixed
from dpkernels.functions.indexing.assertions import expect
from dpkernels.functions.indexing.segments import take
from dpkernels.functions.ordering.searching import searchsorted
from dpkernels.functions.ordering.top import top_k
from dpkernels.functions.scans import by_doubling, cumsum
from dpkernels.functions.views import broadcast_to, checked_axes, reshape
from dpkernels.language import promotion
from dpkernels.random.distributions import permutation, randint, split, uniform
from dpkernels.random.rejection import by_rejection
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array, Axes, Shape

_is_positive = fixed(lambda x: (x > 0) & catalogue.isfinite(x), "is_positive")
_is_rate = fixed(lambda x: (x >= 0) & (x < 2.0**62), "is_rate")
_raised = fixed(lambda a: where(a < 1, a + 1, a), "gamma")
_log_shrinking = fixed(lambda a, unit: where(a < 1, catalogue.log1p(-unit) / a, 0), "gamma")
_shrunk = fixed(lambda x, logarithm: x * exp(logarithm), "gamma")
_share = fixed(lambda x, p, y, q: catalogue.sigmoid(log(x / y) + (p - q)), "beta")
_count = fixed(
    lambda rate, offset: catalogue.floor(rate).astype("i8") + offset.astype("i8"), "poisson"
)
_race = fixed(
    lambda p, unit: where(p > 0, log(p) - log(-catalogue.log1p(-unit)), -math.inf), "choice"
)


def _shape_for(shape: Axes | None, *parameters: Operand) -> Shape:
    own = (getattr(each, "shape", ()) for each in parameters)
    return broadcast_shapes(*own) if shape is None else arrays.checked_shape(shape)


def _float_type(name: str, dtype: DTypeLike) -> np.dtype:
    if (dtype := arrays.checked_dtype(np.float32 if dtype is None else dtype)).kind != "f":
        raise TypeError(f"{name}: dtype must be a float type, got {dtype}")
    return dtype


def _gamma_parts(
    name: str, key: Array, a: Operand, shape: Shape, dtype: np.dtype
) -> tuple[Array, Array]:
    """x and l, for the number x e**l. Below a = 1, it is one for a + 1 times u**(1 / a)."""
    a, (first, second) = (
        arrays.asarray(a, promotion.working(dtype), arrays.device_of(key)),
        unstack(split(key)),
    )
    expect(_is_positive(a), f"{name}: the parameters must be positive and finite")
    found = by_rejection(first, broadcast_to(_raised(a), shape), "gamma")
    return found, _log_shrinking(a, uniform(second, shape, a.dtype))


@placed("key", "a")
def gamma(
    key: Array, a: Operand, shape: Axes | None = None, dtype: DTypeLike = np.float32
) -> Array:
    """Numbers of the gamma distribution with the shape parameter `a`, and the scale 1."""
    dtype = _float_type("gamma", dtype)
    return astype(_shrunk(*_gamma_parts("gamma", key, a, _shape_for(shape, a), dtype)), dtype)


@placed("key", "a", "b")
def beta(
    key: Array, a: Operand, b: Operand, shape: Axes | None = None, dtype: DTypeLike = np.float32
) -> Array:
    """Numbers from 0 to 1, of the beta distribution."""
    dtype, shape = _float_type("beta", dtype), _shape_for(shape, a, b)
    x, y = (
        _gamma_parts("beta", own, each, shape, dtype)
        for own, each in zip(unstack(split(key)), (a, b))
    )
    return astype(_share(*x, *y), dtype)


@placed("key", "lam")
def poisson(
    key: Array, lam: Operand, shape: Axes | None = None, dtype: DTypeLike = np.int64
) -> Array:
    """Counts with the mean `lam`."""
    device = arrays.device_of(key)
    rate = as_constant(arrays.asarray(lam, device.narrowed(np.float64), device))
    expect(_is_rate(rate), "poisson: lam must be from 0 to 2**62")
    offsets = by_rejection(split(key, ()), broadcast_to(rate, _shape_for(shape, lam)), "poisson")
    return astype(_count(rate, offsets), dtype)


def _by_weight(key: Array, p: Array, shape: Shape, replace: bool) -> Array:
    p = astype(as_constant(p), arrays.device_of(p).narrowed(np.float64))
    expect(_is_rate(p), "choice: p must be finite, and not negative")
    is_enough = catalogue.greater_equal(
        statistics.count_nonzero(p), 1 if replace else math.prod(shape)
    )
    expect(is_enough, "choice: too few elements of p are positive")
    if not replace:
        return reshape(top_k(_race(p, uniform(key, p.shape, p.dtype)), math.prod(shape))[1], shape)
    # The running sums are rounded, so only those of positive weights may be found.
    ends = by_doubling(catalogue.maximum, where(p, cumsum(p), 0))
    return searchsorted(ends, uniform(key, shape, p.dtype, 0.0, along(ends, 0, -1)), "right")


@placed("key", "a", "p")
def choice(
    key: Array,
    a: int | Array,
    shape: Axes = (),
    replace: bool = True,
    p: Array | None = None,
    axis: int = 0,
) -> Array:
    """Draw from `range(a)`, or from an array's slices along an axis, with the weights `p`."""
    is_count, shape = not getattr(a, "ndim", 0), arrays.checked_shape(shape)
    size = operator.index(a) if is_count else a.shape[checked_axes("choice", axis, a.ndim)[0]]  # type: ignore[arg-type, union-attr]
    if math.prod(shape) > (size * math.prod(shape) if replace else size):
        raise ValueError(
            f"choice: cannot draw the shape {shape} from {size} values with replace={replace}"
        )
    if p is not None and p.shape != (size,):
        raise ValueError(f"choice: p has shape {p.shape}, and there are {size} values")
    if p is not None:
        found = _by_weight(key, p, shape, replace)
    elif replace:
        found = randint(key, shape, 0, max(size, 1))
    else:
        found = reshape(along(permutation(key, size), 0, slice(math.prod(shape))), shape)
    return found if is_count else take(a, found, axis)  # type: ignore[arg-type]
