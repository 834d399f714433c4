"""Running sums and products, in a fixed order."""

import functools

import numpy as np
from numpy.typing import DTypeLike

from dpkernels.core.placement import placed
from dpkernels.core.registry import custom_op
from dpkernels.core.rules import declare_linear, keeps_leading_axes
from dpkernels.functions import creation
from dpkernels.functions.arranging import along, flat_unless, flip, moveaxis
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import astype, where
from dpkernels.functions.elementwise.op import ElementwiseOp, fixed
from dpkernels.functions.reducers.kernels import plus
from dpkernels.functions.reducers.scanning import scanned, times
from dpkernels.functions.shapes import concatenate, split
from dpkernels.language import promotion
from dpkernels.language.expression import Symbol, apply
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array


@custom_op("dk::_running_sums", prepared=True)
def _running_sums(x: Array) -> Array:
    """Along the last axis."""
    if x.dtype.kind == "c":
        return catalogue.from_parts(
            scanned(plus, catalogue.real(x)), scanned(plus, catalogue.imag(x))
        )
    return scanned(plus, x)


_FRACTION = 30  # bits of a logarithm in fixed point


def _logarithm(x: Symbol) -> Symbol:
    counts = catalogue.isfinite(x) & (x != 0)
    return (catalogue.log2(where(counts, abs(x), 1)) * 2.0**_FRACTION).astype("i8")


_logarithms = fixed(_logarithm, "cumprod")


@functools.cache
def _rescalings(dtype: np.dtype) -> tuple[ElementwiseOp, ElementwiseOp]:
    """From factors to those whose running products stay near 1, and from such products back."""
    reach = np.finfo(dtype).maxexp * 5 // 2

    def doubled(x: Symbol, times: Symbol) -> Symbol:
        times = catalogue.clip(times, -reach, reach).astype(dtype)
        third = catalogue.trunc(times / 3)
        return x * apply("exp2", times - 2 * third) * apply("exp2", third) * apply("exp2", third)

    def lowered(x: Symbol, sums: Symbol) -> Symbol:
        return doubled(x, (sums - _logarithm(x) >> _FRACTION) - (sums >> _FRACTION))

    return fixed(lowered, "cumprod"), fixed(
        lambda y, sums: doubled(y, sums >> _FRACTION), "cumprod"
    )


@custom_op("dk::_running_products", prepared=True)
def _running_products(x: Array) -> Array:
    """Later factors are multiplied apart from earlier ones, and as they are could overflow."""
    if x.dtype.kind == "c":
        return by_doubling(catalogue.multiply, x)
    if x.dtype.kind != "f":
        return scanned(times, x)
    sums, (lowered, restored) = _running_sums(_logarithms(x)), _rescalings(x.dtype)
    return restored(scanned(times, lowered(x, sums)), sums)


def _absorbing(a: Symbol, b: Symbol) -> Symbol:
    """a * b for products of factors: a zero among them outweighs an overflow."""
    clash = ((a == 0) & catalogue.isinf(b)) | ((b == 0) & catalogue.isinf(a))
    return where(clash, 0, a) * where(clash, 0, b)


_joined = fixed(_absorbing, "cumprod")


def _shifted(x: Array, steps: int, fill: int, keep_all: bool = False) -> Array:
    """Moved to the right along the last axis."""
    steps = steps if keep_all else min(steps, x.shape[-1])
    front = creation.full((*x.shape[:-1], steps), fill, x.dtype, device=arrays.device_of(x))
    return concatenate([front, x if keep_all else along(x, -1, slice(x.shape[-1] - steps))], -1)


def by_doubling(op: ElementwiseOp, x: Array) -> Array:
    """The running results along the last axis, for any op that is associative."""
    for level in range(max(x.shape[-1] - 1, 1).bit_length()):
        first, later = split(x, [1 << level], -1)
        x = concatenate([first, op(along(x, -1, slice(later.shape[-1])), later)], -1)
    return x


def _recurrence(factors: Array, terms: Array) -> Array:
    """y[i] = factors[i] * y[i - 1] + terms[i], by doubling. Nothing divides, so zeros are safe."""
    for level in range(max(terms.shape[-1] - 1, 1).bit_length()):
        terms = catalogue.add(_joined(factors, _shifted(terms, 1 << level, 0)), terms)
        factors = _joined(factors, _shifted(factors, 1 << level, 1))
    return terms


@_running_products.register_vjp
def _products_gradient(grad: Array, out: Array, x: Array) -> tuple:
    later = _recurrence(_shifted(flip(x, -1), 1, 0), flip(grad, -1))
    return (_joined(_shifted(out, 1, 1), flip(later, -1)),)


_running_products.register_jvp(
    lambda tangents, out, x: _recurrence(x, _joined(_shifted(out, 1, 1), tangents[0]))
)
_running_products.register_reference(lambda x: np.cumprod(x, -1))
_running_products.register_samples(lambda: [(np.array([[2, -1, 0, 3, 1], [1, 0, 2, 0, 4]], "f4"),)])
_running_sums.register_vjp(lambda grad, out, x: (flip(_running_sums(flip(grad, -1)), -1),))
_running_sums.register_reference(lambda x: np.cumsum(x, -1))
_running_sums.register_samples(lambda rng: [(rng.standard_normal((3, 77), np.float32),)])
declare_linear(_running_sums)
keeps_leading_axes(_running_sums)
keeps_leading_axes(_running_products)


def _accumulating(x: Array, dtype: DTypeLike) -> tuple[Array, np.dtype]:
    """`x` in the type that is accumulated, and the type of the result."""
    widest = {"b": np.int64, "i": np.int64, "u": np.uint64}
    dtype = arrays.checked_dtype(widest.get(x.dtype.kind, x.dtype) if dtype is None else dtype)
    return astype(astype(x, dtype), widest.get(dtype.kind, promotion.working(dtype))), dtype


def _cumulative(name: str, x: Array, axis: int | None, dtype: DTypeLike, initial: bool) -> Array:
    if axis is None and x.ndim > 1 and name.startswith("cumulative"):
        raise ValueError(f"{name}: an array of shape {x.shape} needs an axis")
    (x, axis), products = flat_unless(name, x, axis), name.endswith("prod")
    wide, dtype = _accumulating(moveaxis(x, axis, -1), dtype)
    found = (_running_products if products else _running_sums)(wide)
    found = _shifted(found, 1, int(products), keep_all=True) if initial else found
    return moveaxis(astype(found, dtype), -1, axis)


@placed("x")
def cumulative_sum(
    x: Array, /, *, axis: int | None = None, dtype: DTypeLike = None, include_initial: bool = False
) -> Array:
    """Running sums, added in a fixed order. `include_initial` puts a 0 first."""
    return _cumulative("cumulative_sum", x, axis, dtype, include_initial)


@placed("x")
def cumulative_prod(
    x: Array, /, *, axis: int | None = None, dtype: DTypeLike = None, include_initial: bool = False
) -> Array:
    """Running products. `include_initial` puts a 1 first."""
    return _cumulative("cumulative_prod", x, axis, dtype, include_initial)


@placed("x")
def cumsum(x: Array, /, axis: int | None = None, dtype: DTypeLike = None) -> Array:
    """The running sums along an axis, or without one, of the flattened array."""
    return _cumulative("cumsum", x, axis, dtype, False)


@placed("x")
def cumprod(x: Array, /, axis: int | None = None, dtype: DTypeLike = None) -> Array:
    """The running products along an axis, or without one, of the flattened array."""
    return _cumulative("cumprod", x, axis, dtype, False)
