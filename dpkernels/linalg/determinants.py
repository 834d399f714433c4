"""The determinant, and its derivatives, which exist at singular matrices too.

Its gradient is the matrix of cofactors. Where A = U S V^H, that is conj(U) C V^T times
det(U V^H), and each element of the diagonal C is the product of all singular values but one.
"""

from collections.abc import Sequence

import numpy as np
from numpy.linalg import LinAlgError

from dpkernels.core.registry import custom_op
from dpkernels.core.rules import keeps_leading_axes
from dpkernels.functions import creation, reductions
from dpkernels.functions.arranging import along, diagonal, expand_dims, flip
from dpkernels.functions.arranging import matrix_transpose as transposed
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import add, multiply, subtract, total, where
from dpkernels.functions.products.matmul import matmul
from dpkernels.functions.scans import cumulative_prod
from dpkernels.functions.views import stacked
from dpkernels.linalg.algebra import (
    adjoint,
    conjugated,
    identity_like,
    scalars,
)
from dpkernels.linalg.solving import inv
from dpkernels.linalg.spectra import svd
from dpkernels.linalg.vendor import (
    anywhere,
    by_vendor,
    gives,
    of_stacks,
    well_conditioned,
)
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array


@of_stacks
@custom_op("dk::_det")
def det(a: Array) -> Array:
    (found,) = by_vendor("det", [a], [()])
    return found if a.shape[-1] else add(found, 1)


def _inner(a: Array, b: Array) -> Array:
    return reductions.sum(multiply(a, b), (-2, -1))


det.register_reference(lambda a: np.linalg.det(a))


def _products_of_others(values: Array) -> Array:
    before, after = (
        along(cumulative_prod(x, axis=-1, include_initial=True), -1, slice(-1))
        for x in (values, flip(values, -1))
    )
    return multiply(before, flip(after, -1))


def _oriented(a: Array) -> tuple[Array, Array, Array, Array]:
    """conj(U), S, V and the sign, which is NaN for a matrix that is not finite."""
    u, values, v = svd(where(catalogue.isfinite(a), a, 0))
    sign = catalogue.sign(det(matmul(u, adjoint(v))))
    return conjugated(u), values, v, scalars(add(sign, reductions.sum(multiply(a, 0), (-2, -1))))


@of_stacks
@custom_op("dk::_cofactors")
def _cofactors(a: Array) -> Array:
    size = catalogue.absolute(volume := det(a))
    tiny = catalogue.less(size, float(np.finfo(a.dtype).tiny) ** 0.5)
    if not anywhere(catalogue.logical_or(tiny, catalogue.isinf(size))):
        found = multiply(scalars(volume), transposed(inv(a)))
        if not anywhere(catalogue.isinf(found)):
            return found
    u, values, v, sign = _oriented(a)
    scaled = multiply(u, expand_dims(_products_of_others(values), -2))
    return multiply(sign, matmul(scaled, transposed(v)))


det.register_vjp(lambda grad, y, a: (multiply(scalars(grad), _cofactors(a)),))
det.register_jvp(lambda moved, y, a: _inner(moved[0], _cofactors(a)))
_cofactors.register_reference(
    lambda a: np.linalg.det(a)[..., None, None] * np.linalg.inv(a).swapaxes(-1, -2)
)


@custom_op("dk::_cofactor_slope")
def _curvature(a: Array, e: Array) -> Array:
    """The cofactors' derivative along e. With M[i, j] the product of all singular values but those
    two, and F = U^T e V, it is U (diag(M diag(F)) - M * F^T) V^T."""
    u, values, v, sign = _oriented(a)
    same = creation.eye(a.shape[-1], dtype=bool, device=arrays.device_of(a))
    pairs = where(same, 0, _products_of_others(where(same, 1, expand_dims(values, -2))))
    f = matmul(transposed(u), matmul(e, v))
    middle = where(
        same,
        matmul(pairs, expand_dims(diagonal(f), -1)),
        multiply(pairs, catalogue.negative(transposed(f))),
    )
    return multiply(sign, matmul(u, matmul(middle, transposed(v))))


_cofactors.register_vjp(lambda grad, out, a: (_curvature(a, grad),))
_cofactors.register_jvp(lambda moved, out, a: _curvature(a, moved[0]))


@custom_op("dk::_regular")
def _regular(a: Array) -> Array:
    """A copy, or a refusal. As an op, it sees the values at each call of a compiled function."""
    values = svd(a)[1]
    floor = multiply(along(values, -1, slice(1)), float(np.finfo(a.dtype).eps) ** 0.25)
    if anywhere(catalogue.less_equal(values, floor)):
        raise LinAlgError("det has only two derivatives at a matrix that is this nearly singular")
    return catalogue.copy(a)


_regular.register_reference(np.copy)
_regular.register_vjp(lambda grad, out, a: (grad,))
_regular.register_jvp(lambda moved, out, a: moved[0])
_regular.register_samples(lambda rng: [(rng.random((2, 3, 3)) + 4 * np.eye(3),)])
keeps_leading_axes(_regular)


def _third_derivative(a: Array, e: Array, g: Array) -> Array:
    """Through the inverse, whose terms cancel where a is nearly singular."""
    y = inv(_regular(a))
    p, q = matmul(y, e), matmul(y, g)
    pq, unit = matmul(p, q), identity_like(a)
    of_p, of_q, of_pq = (scalars(reductions.sum(diagonal(x), -1)) for x in (p, q, pq))
    mixed = subtract(add(pq, matmul(q, p)), add(multiply(of_p, q), multiply(of_q, p)))
    whole = catalogue.muladd(subtract(multiply(of_p, of_q), of_pq), unit, mixed)
    return multiply(scalars(det(a)), transposed(matmul(whole, y)))


@_curvature.register_vjp
def _curvature_gradient(
    grad: Array, out: Array, a: Array, e: Array, needs: Sequence[bool]
) -> tuple:
    for_a = _third_derivative(a, e, grad) if needs[0] else None
    return for_a, _curvature(a, grad) if needs[1] else None


@_curvature.register_jvp
def _curvature_tangent(
    moved: tuple, out: Array, a: Array, e: Array, needs: Sequence[bool]
) -> Array | None:
    linear = _curvature(a, moved[1]) if needs[1] else None
    return total([linear, _third_derivative(a, e, moved[0]) if needs[0] else None])


_curvature.register_batch(
    lambda size, flags, *given: _curvature(*map(stacked, (size, size), flags, given))
)
_curvature.register_samples(
    lambda rng: [(well_conditioned(rng, dtype), well_conditioned(rng, dtype)) for dtype in "fF"]
)


@_curvature.register_reference
def _curvature_reference(a: np.ndarray, e: np.ndarray) -> np.ndarray:
    y = np.linalg.inv(a)
    slope = np.einsum("...ij,...ji", y, e)[..., None, None] * y - y @ e @ y
    return np.linalg.det(a)[..., None, None] * slope.swapaxes(-1, -2)


gives(det, lambda rows, columns: [()])
_cofactors.rules.blank = _curvature.rules.blank = lambda a, *along: arrays.empty_like(a)
