"""The QR factorisation, and the pseudo-inverse."""

import functools

import numpy as np

from dpkernels.core.registry import custom_op
from dpkernels.functions import creation
from dpkernels.functions.arranging import along
from dpkernels.functions.arranging import matrix_transpose as transposed
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import (
    add,
    subtract,
)
from dpkernels.functions.products.matmul import matmul
from dpkernels.functions.shapes import split
from dpkernels.functions.views import broadcast_to, stacked
from dpkernels.linalg.algebra import (
    adjoint,
    identity_like,
    lower_half,
)
from dpkernels.linalg.triangular import solved
from dpkernels.linalg.vendor import (
    by_vendor,
    gives,
    of_stacks,
    well_conditioned,
)
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array
from dpkernels.transforms.derived_rules import transposed_tangent


@of_stacks
@custom_op("dk::_qr")
def qr(a: Array) -> tuple[Array, Array]:
    """The thin one, of matrices that are no wider than tall, with LAPACK's signs."""
    q, r = by_vendor("qr", [a], [a.shape[-2:], a.shape[-1:] * 2], mode="reduced")
    return q, r


@qr.register_jvp
def _qr_tangent(moved: tuple, out: tuple, a: Array) -> tuple:
    """With X = A' R^-1 and C = Q^H X, Q^H Q' is the skew-Hermitian matrix that C has below its
    diagonal, as R' R^-1 is upper triangular with a real diagonal."""
    q, r = out
    x = transposed(solved(transposed(r), transposed(moved[0]), True))
    half = lower_half(c := matmul(adjoint(q), x))
    upper = subtract(c, subtract(half, adjoint(half)))
    return subtract(x, matmul(q, upper)), creation.triu(matmul(upper, r))


@of_stacks
@custom_op("dk::_complement")
def complement(a: Array) -> Array:
    """The further columns of the complete Q."""
    rows, columns = a.shape[-2:]
    if not a.size:
        unit = along(identity_like(transposed(a)), -1, slice(columns, None))
        return catalogue.copy(broadcast_to(unit, (*a.shape[:-1], rows - columns)))
    q, _ = by_vendor("qr", [a], [(rows, rows), (rows, columns)], mode="complete")
    return catalogue.copy(along(q, -1, slice(columns, None)))


@complement.register_jvp
def _complement_tangent(moved: tuple, out: Array, a: Array) -> Array:
    """Q is a product of reflections, so with D the first columns of Q - I, in the blocks D1 and D2,
    its other columns are those of I plus D D1^-H D2^H."""
    count, (q, r) = a.shape[-1], qr(a)
    of_q = _qr_tangent(moved, (q, r), a)[0]
    d = subtract(q, creation.eye(a.shape[-2], count, dtype=a.dtype, device=arrays.device_of(a)))
    (top, bottom), (of_top, of_bottom) = (split(adjoint(x), [count], -1) for x in (d, of_q))
    x = _unless_singular(top, bottom)
    return add(
        matmul(of_q, x), matmul(d, _unless_singular(top, subtract(of_bottom, matmul(of_top, x))))
    )


def _unless_singular(a: Array, b: Array) -> Array:
    """Else NaN, as the tangent may well go unused."""
    q, r = qr(a)
    return solved(r, matmul(adjoint(q), b), False)


@custom_op("dk::_pinv")
def as_pseudo_inverse(a: Array, found: Array) -> Array:
    """A copy of `found`, which is the pseudo-inverse of tall matrices, and has its derivatives at a
    constant rank. Those of the SVD would be infinite at a repeated value."""
    return catalogue.copy(found)


@as_pseudo_inverse.register_jvp
def _pinv_tangent(moved: tuple, p: Array, a: Array, found: Array) -> Array:
    """-P A' P + P P^H A'^H (I - A P) + (I - P A) A'^H P^H P"""
    pushed, turned = matmul(p, moved[0]), adjoint(moved[0])
    outside = matmul(matmul(p, adjoint(p)), subtract(turned, matmul(matmul(turned, a), p)))
    unseen = subtract(adjoint(pushed), matmul(matmul(p, a), adjoint(pushed)))
    return add(outside, matmul(subtract(unseen, pushed), p))


as_pseudo_inverse.register_vjp(functools.partial(transposed_tangent, as_pseudo_inverse))
as_pseudo_inverse.register_batch(
    lambda size, flags, *given: as_pseudo_inverse(*map(stacked, (size, size), flags, given))
)
as_pseudo_inverse.register_reference(lambda a, found: np.linalg.pinv(a))
as_pseudo_inverse.register_samples(
    lambda rng: [(a := well_conditioned(rng, dtype)[..., :3], np.linalg.pinv(a)) for dtype in "fF"]
)
qr.register_reference(lambda a: tuple(np.linalg.qr(a)))
complement.register_reference(lambda a: np.linalg.qr(a, "complete")[0][..., a.shape[-1] :])
for _op in (qr, complement):
    _op.register_vjp(functools.partial(transposed_tangent, _op))
    _op.register_samples(lambda rng: [(well_conditioned(rng, dtype)[..., :2],) for dtype in "fF"])
qr.rules.takes_absent_cotangents = True
gives(qr, lambda rows, columns: [(rows, columns), (columns, columns)])
gives(complement, lambda rows, columns: [(rows, rows - columns)])
