"""General systems, inverses and logarithms of determinants, by LU factorisation."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.linalg import LinAlgError

from dpkernels.core.registry import custom_op
from dpkernels.functions import reductions
from dpkernels.functions.arranging import diagonal
from dpkernels.functions.arranging import matrix_transpose as transposed
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import (
    add,
    imag,
    multiply,
    negative,
    real,
    subtract,
    where,
)
from dpkernels.functions.products.matmul import matmul
from dpkernels.functions.views import stacked
from dpkernels.linalg.algebra import (
    real_part,
    scalars,
)
from dpkernels.linalg.vendor import (
    anywhere,
    by_vendor,
    gives,
    of_stacks,
    well_conditioned,
)
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


def _unless_singular(a: Array, result: Array) -> Array:
    if anywhere(catalogue.logical_not(catalogue.isfinite(result))) and anywhere(
        catalogue.equal(slogdet(a).sign, 0)
    ):
        raise LinAlgError("Singular matrix")
    return result


@custom_op("dk::_solve")
def solve(a: Array, b: Array) -> Array:
    """For matrices with the same leading axes."""
    return _unless_singular(a, *by_vendor("solve", [a, b], [b.shape[-2:]]))


@solve.register_vjp
def _solve_gradient(grad: Array, x: Array, a: Array, b: Array, needs: Sequence[bool]) -> tuple:
    of_b = solve(transposed(a), grad)
    return negative(matmul(of_b, transposed(x))) if needs[0] else None, of_b


solve.register_jvp(lambda moved, x, a, b: solve(a, subtract(moved[1], matmul(moved[0], x))))
solve.register_batch(lambda size, flags, *given: solve(*map(stacked, (size, size), flags, given)))
solve.register_reference(lambda a, b: np.linalg.solve(a, b))
solve.register_samples(lambda rng: [(well_conditioned(rng), rng.standard_normal((2, 4, 3), "f4"))])


@of_stacks
@custom_op("dk::_inv")
def inv(a: Array) -> Array:
    return _unless_singular(a, *by_vendor("inv", [a], [a.shape[-2:]]))


inv.register_vjp(lambda grad, y, a: (negative(matmul(transposed(y), matmul(grad, transposed(y)))),))
inv.register_jvp(lambda moved, y, a: negative(matmul(y, matmul(moved[0], y))))
inv.register_reference(lambda a: np.linalg.inv(a))


@of_stacks
@custom_op("dk::_slogdet")
def slogdet(a: Array) -> SlogdetResult:
    sign, logarithm = by_vendor("slogdet", [a], [(), ()])
    sign = where(catalogue.equal(logarithm, -math.inf), 0, sign) if a.shape[-1] else add(sign, 1)
    return SlogdetResult(sign, real_part(logarithm))


@slogdet.register_vjp
def _slogdet_gradient(grad: tuple, out: SlogdetResult, a: Array) -> tuple:
    weight = grad[1]
    if a.dtype.kind == "c":
        weight = catalogue.from_parts(weight, imag(multiply(grad[0], out.sign)))
    return (multiply(scalars(weight), transposed(inv(a))),)


@slogdet.register_jvp
def _slogdet_tangent(moved: tuple, out: SlogdetResult, a: Array) -> tuple:
    slope = reductions.sum(diagonal(solve(a, moved[0])), -1)
    if a.dtype.kind != "c":
        return None, slope
    return multiply(out.sign, subtract(slope, real(slope))), real(slope)


slogdet.register_reference(lambda a: tuple(np.linalg.slogdet(a)))
solve.rules.blank = lambda a, b: arrays.empty_like(b)
inv.rules.blank = arrays.empty_like
gives(slogdet, lambda rows, columns: [(), ()], SlogdetResult, "=f")
