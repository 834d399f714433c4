"""The ops that the vendor's LAPACK computes, on stacks of real matrices, and their gradients.

Vendors differ on bad matrices: dpnp 0.15 returns a wrong Cholesky factor without a word, and CuPy
infinities. So failures are read from the results.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.linalg import LinAlgError

from dpkernels.core.op import Op
from dpkernels.core.registry import custom_op
from dpkernels.core.rules import keeps_leading_axes
from dpkernels.functions import creation, reductions, statistics
from dpkernels.functions.arranging import diagonal, expand_dims
from dpkernels.functions.arranging import matrix_transpose as transposed
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import (
    add,
    multiply,
    negative,
    subtract,
    total,
    where,
)
from dpkernels.functions.elementwise.op import fixed
from dpkernels.functions.indexing.gathering import picked
from dpkernels.functions.ordering.extremes import argmax
from dpkernels.functions.products.matmul import matmul
from dpkernels.functions.views import reshape, stacked
from dpkernels.runtime import arrays, profiling
from dpkernels.runtime.geometry import Array, Shape
from dpkernels.runtime.programs.virtual import Virtual, refuse_reading


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


class EighResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


def by_vendor(
    name: str, given: Sequence[Array], tails: Sequence[Shape], **options: bool
) -> list[Array]:
    """Each result has the stack's axes, and then those of its tail."""
    stack, device = given[0].shape[:-2], arrays.device_of(given[0])
    if any(not x.size for x in given):
        return [arrays.zeros((*stack, *tail), given[0].dtype, device) for tail in tails]
    count = [math.prod(stack)] * (math.prod(stack) > 1)
    flat = [reshape(catalogue.contiguous(x), (*count, *x.shape[-2:])) for x in given]
    if type(flat[0]) is Virtual:
        refuse_reading(arrays.describe(flat[0]))
    found = profiling.timed(name, device, device.call_library)(f"linalg.{name}", *flat, **options)
    results = found if isinstance(found, tuple) else [found]
    return [reshape(x, (*stack, *tail)) for x, tail in zip(results, tails, strict=True)]


def anywhere(flags: Array) -> bool:
    return bool(arrays.asnumpy(statistics.any(flags)))


def _unless_singular(a: Array, result: Array) -> Array:
    if anywhere(catalogue.logical_not(catalogue.isfinite(result))) and anywhere(
        catalogue.equal(slogdet(a).sign, 0)
    ):
        raise LinAlgError("Singular matrix")
    return result


def well_conditioned(rng: np.random.Generator) -> np.ndarray:
    x = rng.standard_normal((2, 4, 4), np.float32) / 4
    return x + np.diag(np.array([2, 4, 6, 8], np.float32))


def of_stacks(op: Op) -> Op:
    keeps_leading_axes(op)
    op.register_samples(lambda rng: [(well_conditioned(rng),)])
    return op


def gives(op: Op, tails: Callable[[int, int], Sequence[Shape]], pack: type = tuple) -> None:
    """The results' last axes, from the first matrix's rows and columns. A trace then need not run
    the op, which might fail in a branch that is not taken."""

    def blank(a: Array, *others: Array) -> object:
        shapes = [(*a.shape[:-2], *tail) for tail in tails(*a.shape[-2:])]
        made = [arrays.allocate(shape, a.dtype, arrays.device_of(a)) for shape in shapes]
        return made[0] if len(made) == 1 else getattr(pack, "_make", pack)(made)

    op.rules.blank = blank


def scalars(x: Array) -> Array:
    return expand_dims(x, (-2, -1))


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
    return SlogdetResult(sign, logarithm)


def _log_slope(a: Array, tangent: Array) -> Array:
    return reductions.sum(diagonal(solve(a, tangent)), -1)


slogdet.register_vjp(lambda grad, out, a: (multiply(scalars(grad[1]), transposed(inv(a))),))
slogdet.register_jvp(lambda moved, out, a: (None, _log_slope(a, moved[0])))
slogdet.register_reference(lambda a: tuple(np.linalg.slogdet(a)))


_lower_half = fixed(
    lambda x, row, column: where(row > column, x, where(row == column, x / 2, 0)), "lower_half"
)


def _grid(x: Array) -> tuple[Array, Array]:
    return creation.rows_and_columns(x.shape[-1], x.shape[-1], arrays.device_of(x))


def _folded(gradient: Array) -> Array:
    """That of a symmetric matrix, of which only the lower triangle is read."""
    return _lower_half(add(gradient, transposed(gradient)), *_grid(gradient))


def _mirrored(x: Array) -> Array:
    """The symmetric matrix of a lower triangle."""
    half = _lower_half(x, *_grid(x))
    return add(half, transposed(half))


@of_stacks
@custom_op("dk::_cholesky")
def cholesky(a: Array) -> Array:
    (factor,) = by_vendor("cholesky", [a], [a.shape[-2:]])
    if anywhere(catalogue.logical_not(catalogue.greater(diagonal(factor), 0))):
        raise LinAlgError("Matrix is not positive definite")
    return factor


@cholesky.register_vjp
def _cholesky_gradient(grad: Array, factor: Array, a: Array) -> tuple:
    """L^-T P L^-1, where P is the lower half of L^T G."""
    upper = transposed(factor)
    middle = _lower_half(matmul(upper, grad), *_grid(grad))
    return (_folded(solve(upper, transposed(solve(upper, middle)))),)


@cholesky.register_jvp
def _cholesky_tangent(moved: tuple, factor: Array, a: Array) -> Array:
    """L P, where P is the lower half of L^-1 A' L^-T."""
    middle = solve(factor, transposed(solve(factor, _mirrored(moved[0]))))
    return matmul(factor, _lower_half(middle, *_grid(a)))


cholesky.register_reference(lambda a: np.linalg.cholesky(a))


def _signs(vectors: Array) -> Array:
    """For each row, that of its largest component, so that every vendor gives the same vectors."""
    if not vectors.size:
        return vectors
    return catalogue.sign(picked(vectors, argmax(catalogue.absolute(vectors), -1, keepdims=True)))


def _signs_on_host(vectors: np.ndarray) -> np.ndarray:
    return np.sign(np.take_along_axis(vectors, np.abs(vectors).argmax(-1)[..., None], -1))


_mirrored_lower = fixed(lambda x, mirror, row, column: where(row >= column, x, mirror), "eigh")


def _expect_finite(a: Array, subject: str) -> None:
    if anywhere(catalogue.logical_not(catalogue.isfinite(a))):
        raise LinAlgError(f"{subject} did not converge: the matrix holds NaN or infinity")


@of_stacks
@custom_op("dk::_eigh")
def eigh(a: Array) -> EighResult:
    _expect_finite(a := _mirrored_lower(a, transposed(a), *_grid(a)), "Eigenvalues")
    values, vectors = by_vendor("eigh", [a], [a.shape[-1:], a.shape[-2:]])
    return EighResult(values, multiply(vectors, transposed(_signs(transposed(vectors)))))


@eigh.register_reference
def _eigh_reference(a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values, vectors = np.linalg.eigh(a)
    return values, vectors * _signs_on_host(vectors.swapaxes(-1, -2)).swapaxes(-1, -2)


_over_gaps = fixed(
    lambda x, first, second, row, column: (
        where(row == column, 0, x) / where(row == column, 1, second - first)
    ),
    "over_gaps",
)


def _turned(left: Array, mixing: Array, values: Array) -> Array:
    """left @ (mixing[i, j] / (values[j] - values[i])), which is infinite for a repeated value."""
    gaps = (expand_dims(values, -1), expand_dims(values, -2), *_grid(mixing))
    return matmul(left, _over_gaps(mixing, *gaps))


@eigh.register_vjp
def _eigh_gradient(grad: tuple, out: EighResult, a: Array) -> tuple:
    (of_values, of_vectors), (values, v) = grad, out
    terms = [None if of_values is None else multiply(v, expand_dims(of_values, -2))]
    if of_vectors is not None:
        terms.append(_turned(v, matmul(transposed(v), of_vectors), values))
    return (_folded(matmul(total(terms), transposed(v))),)


@eigh.register_jvp
def _eigh_tangent(moved: tuple, out: EighResult, a: Array) -> tuple:
    values, v = out
    mixing = matmul(transposed(v), matmul(_mirrored(moved[0]), v))
    return diagonal(mixing), _turned(v, mixing, values)


@of_stacks
@custom_op("dk::_svd")
def svd(a: Array) -> tuple[Array, Array, Array]:
    """The thin one, of matrices that are no wider than tall: U, the values, and V."""
    rows, columns = a.shape[-2:]
    tails = [(rows, columns), (columns,), (columns, columns)]
    _expect_finite(a, "SVD")
    u, values, v = by_vendor("svd", [a], tails, full_matrices=False)
    signs = transposed(_signs(v))
    return multiply(u, signs), values, multiply(transposed(v), signs)


@svd.register_reference
def _svd_reference(a: np.ndarray) -> tuple[np.ndarray, ...]:
    u, values, v = np.linalg.svd(a, full_matrices=False)
    signs = _signs_on_host(v).swapaxes(-1, -2)
    return u * signs, values, v.swapaxes(-1, -2) * signs


@svd.register_vjp
def _svd_gradient(grad: tuple, out: tuple, a: Array) -> tuple:
    (of_u, of_values, of_v), (u, values, v) = grad, out
    across, squares = expand_dims(values, -2), catalogue.square(values)
    terms = [None if of_values is None else multiply(u, expand_dims(of_values, -2))]
    if of_u is not None:
        mixing = matmul(transposed(u), of_u)
        terms.append(multiply(_turned(u, subtract(mixing, transposed(mixing)), squares), across))
        terms.append(catalogue.divide(subtract(of_u, matmul(u, mixing)), across))
    if of_v is not None:
        mixing = matmul(transposed(v), of_v)
        terms.append(_turned(multiply(u, across), subtract(mixing, transposed(mixing)), squares))
    return (matmul(total(terms), transposed(v)),)


@svd.register_jvp
def _svd_tangent(moved: tuple, out: tuple, a: Array) -> tuple:
    u, values, v = out
    across, squares, pushed = expand_dims(values, -2), catalogue.square(values), matmul(moved[0], v)
    mixing = matmul(transposed(u), pushed)
    left, right = (multiply(mixing, each) for each in (across, transposed(across)))
    outside = catalogue.divide(subtract(pushed, matmul(u, mixing)), across)
    of_u = add(_turned(u, add(left, transposed(left)), squares), outside)
    return of_u, diagonal(mixing), _turned(v, add(right, transposed(right)), squares)


svd.register_samples(lambda rng: [(well_conditioned(rng)[..., :3],)])
eigh.rules.takes_absent_cotangents = svd.rules.takes_absent_cotangents = True

solve.rules.blank = lambda a, b: arrays.empty_like(b)
inv.rules.blank = cholesky.rules.blank = arrays.empty_like
gives(slogdet, lambda rows, columns: [(), ()], SlogdetResult)
gives(eigh, lambda rows, columns: [(rows,), (rows, rows)], EighResult)
gives(svd, lambda rows, columns: [(rows, columns), (columns,), (columns, columns)])
