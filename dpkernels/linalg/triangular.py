"""Triangular systems, by the vendor's BLAS, and the Cholesky factor."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.linalg import LinAlgError

from dpkernels.core.registry import custom_op
from dpkernels.functions import creation, statistics
from dpkernels.functions.arranging import diagonal
from dpkernels.functions.arranging import matrix_transpose as transposed
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import (
    add,
    negative,
    subtract,
    where,
)
from dpkernels.functions.indexing.limits import expect_between
from dpkernels.functions.products.matmul import matmul
from dpkernels.functions.products.vendor import lies_by_columns
from dpkernels.functions.views import reshape, stacked
from dpkernels.linalg.algebra import (
    adjoint,
    folded,
    identity_like,
    lower_half,
    mirrored,
    real_part,
    scalars,
)
from dpkernels.linalg.vendor import (
    by_vendor,
    of_stacks,
    well_conditioned,
)
from dpkernels.runtime import arrays
from dpkernels.runtime.backend import Triangles
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.recording import perform
from dpkernels.runtime.programs.steps import Step

_SINGULAR = "Singular matrix: a triangle has a zero on its diagonal"


def _read_part(a: Array, lower: bool, unit: bool) -> Array:
    return creation.tril(a, -unit) if lower else creation.triu(a, unit)


def _by_columns(x: Array) -> bool:
    return lies_by_columns(arrays.describe(x))


@custom_op("dk::_solve_triangular", prepared=True)
def solve_triangular(a: Array, b: Array, lower: bool, unit: bool, checked: bool) -> Array:
    """For matrices with the same leading axes. Unless `checked`, a singular one gives NaN."""
    if checked and not unit:
        expect_between(catalogue.equal(diagonal(a), 0), 0, 0, LinAlgError, _SINGULAR)
    if not b.size:
        return catalogue.copy(b)
    device, turns_a, turns_b = arrays.device_of(a), _by_columns(a), _by_columns(b)
    turns_b |= b.shape[-1] == 1  # one column lies both ways, and cuBLAS is far faster so
    shape = math.prod(b.shape[:-2]), b.shape[-2], b.shape[-1]
    room = max(device.limits.product_scratch)
    systems = Triangles(a.dtype, *shape, lower != turns_a, turns_a != turns_b, unit, turns_b, room)
    if (run := device.triangular_solver(systems)) is None:
        return _as_general(_read_part(a, lower, unit), b, unit)
    triangles = catalogue.contiguous(transposed(a) if turns_a else a)
    x = catalogue.copy(transposed(b) if turns_b else b)
    given = triangles, x, arrays.empty(room, np.uint8, device)
    perform(Step("solve_triangular", device, run, list(map(arrays.describe, given)), [1, 2]))
    return transposed(x) if turns_b else x


def _as_general(a: Array, b: Array, unit: bool) -> Array:
    """Where BLAS is out of reach, or would take a call for each of many small matrices."""
    a = add(a, identity_like(a)) if unit else a
    is_singular = scalars(statistics.any(catalogue.equal(diagonal(a), 0), -1))
    count = [math.prod(a.shape[:-2])] * (math.prod(a.shape[:-2]) > 1)
    given = where(is_singular, identity_like(a), a), catalogue.copy(b)
    a, flat = (reshape(x, (*count, *x.shape[-2:])) for x in given)
    found = arrays.by_library("linalg.solve", flat.shape, b.dtype, a, flat)
    return where(is_singular, math.nan, reshape(found, b.shape))


@solve_triangular.register_vjp
def _triangular_gradient(
    grad: Array,
    x: Array,
    a: Array,
    b: Array,
    lower: bool,
    unit: bool,
    checked: bool,
    needs: Sequence[bool],
) -> tuple:
    of_b = solve_triangular(transposed(a), grad, not lower, unit, False)
    of_a = _read_part(matmul(negative(of_b), transposed(x)), lower, unit) if needs[0] else None
    return of_a, of_b, None, None, None


@solve_triangular.register_jvp
def _triangular_tangent(
    moved: tuple, x: Array, a: Array, b: Array, lower: bool, unit: bool, checked: bool
) -> Array:
    side = subtract(moved[1], matmul(_read_part(moved[0], lower, unit), x))
    return solve_triangular(a, side, lower, unit, False)


@solve_triangular.register_reference
def _triangular_reference(
    a: np.ndarray, b: np.ndarray, lower: bool, unit: bool, checked: bool
) -> np.ndarray:
    part = np.tril(a, -unit) if lower else np.triu(a, unit)
    return np.linalg.solve(part + unit * np.eye(a.shape[-1]), b)


solve_triangular.register_batch(
    lambda size, flags, a, b, *options: solve_triangular(
        stacked(size, flags[0], a), stacked(size, flags[1], b), *options
    )
)
solve_triangular.register_samples(
    lambda rng: [
        (well_conditioned(rng, dtype), well_conditioned(rng, dtype)[..., :3], flag, flag, False)
        for dtype, flag in (("f", False), ("F", True))
    ]
)


def solved(a: Array, b: Array, lower: bool) -> Array:
    """For rules."""
    return solve_triangular(a, b, lower, False, False)


@of_stacks
@custom_op("dk::_cholesky")
def cholesky(a: Array) -> Array:
    device = arrays.device_of(a)
    is_direct = a.size and device.tuning == "cpu"  # so that a bundle has the kernels of a GPU
    if is_direct and (run := device.cholesky(a.dtype, math.prod(a.shape[:-2]), a.shape[-1])):
        factor = catalogue.contiguous(creation.tril(a))
        perform(Step("cholesky", device, run, [arrays.describe(factor)], [0]))
    else:
        (factor,) = by_vendor("cholesky", [a], [a.shape[-2:]])
    is_positive = catalogue.greater(real_part(diagonal(factor)), 0)
    expect_between(is_positive, 1, 1, LinAlgError, "Matrix is not positive definite")
    return factor


@cholesky.register_vjp
def _cholesky_gradient(grad: Array, factor: Array, a: Array) -> tuple:
    """L^-T P conj(L)^-1, where P is the lower half of L^T G."""
    upper = transposed(factor)
    middle = solved(upper, lower_half(matmul(upper, grad)), False)
    return (folded(solved(upper, adjoint(middle), False)),)


@cholesky.register_jvp
def _cholesky_tangent(moved: tuple, factor: Array, a: Array) -> Array:
    """L P, where P is the lower half of L^-1 A' L^-H."""
    middle = solved(factor, adjoint(solved(factor, mirrored(moved[0]), True)), True)
    return matmul(factor, lower_half(middle))


cholesky.register_reference(lambda a: np.linalg.cholesky(a))
cholesky.rules.blank = arrays.empty_like
