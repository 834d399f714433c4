"""Eigenvalues and singular values, with their vectors.

Each vector's largest component is real and positive, so that every vendor gives the same vectors.
"""

import functools
from typing import NamedTuple

import numpy as np

from dpkernels.core.registry import custom_op
from dpkernels.core.tracer import as_constant
from dpkernels.functions import reductions, statistics
from dpkernels.functions.arranging import diagonal, expand_dims, unstack
from dpkernels.functions.arranging import matrix_transpose as transposed
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import (
    add,
    astype,
    divide,
    multiply,
    real,
    subtract,
    total,
    where,
)
from dpkernels.functions.elementwise.op import fixed
from dpkernels.functions.indexing.gathering import picked
from dpkernels.functions.ordering.extremes import argmax
from dpkernels.functions.ordering.searching import lexical_order
from dpkernels.functions.products.matmul import matmul
from dpkernels.functions.shapes import stack
from dpkernels.functions.views import reshape
from dpkernels.linalg.algebra import (
    adjoint,
    conjugated,
    folded,
    grid,
    mirrored,
    real_part,
)
from dpkernels.linalg.solving import solve
from dpkernels.linalg.vendor import (
    by_vendor,
    expect_finite,
    gives,
    of_stacks,
    well_conditioned,
)
from dpkernels.runtime import arrays, profiling
from dpkernels.runtime.geometry import Array
from dpkernels.transforms.derived_rules import transposed_tangent


class EighResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class EigResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


def _at_largest(x: Array, vectors: Array) -> Array:
    """A row with x's element where each column of `vectors` is largest."""
    if not vectors.size:
        return reductions.sum(x, -2, True)
    places = argmax(catalogue.absolute(transposed(as_constant(vectors))), -1, keepdims=True)
    return transposed(picked(transposed(x), places))


def _phases(vectors: Array) -> Array:
    return conjugated(catalogue.sign(_at_largest(vectors, vectors)))


def _phases_on_host(vectors: np.ndarray) -> np.ndarray:
    largest = np.take_along_axis(vectors, np.abs(vectors).argmax(-2)[..., None, :], -2)
    return np.abs(largest) / largest


def _turning(vectors: Array, moved: Array) -> Array:
    """The factor of each vector that must be taken from its tangent, to keep its phase."""
    rate = divide(_at_largest(moved, vectors), _at_largest(vectors, vectors))
    return subtract(rate, real(rate))


_over_gaps = fixed(
    lambda x, first, second, row, column: (
        where(row == column, 0, x) / where(row == column, 1, second - first)
    ),
    "over_gaps",
)


def _turned(left: Array, mixing: Array, values: Array) -> Array:
    """left @ (mixing[i, j] / (values[j] - values[i])), which is infinite for a repeated value."""
    gaps = (expand_dims(values, -1), expand_dims(values, -2), *grid(mixing))
    return matmul(left, _over_gaps(mixing, *gaps))


_mirrored_lower = fixed(
    lambda x, mirror, row, column: where(row > column, x, where(row < column, mirror, real(x))),
    "eigh",
)


@of_stacks
@custom_op("dk::_eigh")
def eigh(a: Array) -> EighResult:
    expect_finite(a := _mirrored_lower(a, adjoint(a), *grid(a)), "Eigenvalues")
    values, vectors = by_vendor("eigh", [a], [a.shape[-1:], a.shape[-2:]])
    return EighResult(real_part(values), multiply(vectors, _phases(vectors)))


@eigh.register_reference
def _eigh_reference(a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values, vectors = np.linalg.eigh(a)
    return values, vectors * _phases_on_host(vectors)


@eigh.register_jvp
def _eigh_tangent(moved: tuple, out: EighResult, a: Array) -> tuple:
    values, v = out
    mixing = matmul(adjoint(v), matmul(mirrored(moved[0]), v))
    of_v = _turned(v, mixing, values)
    if a.dtype.kind == "c":
        of_v = subtract(of_v, multiply(v, _turning(v, of_v)))
    return real_part(diagonal(mixing)), of_v


@eigh.register_vjp
def _eigh_gradient(grad: tuple, out: EighResult, a: Array) -> tuple:
    (of_values, of_vectors), (values, v) = grad, out
    if of_vectors is not None and a.dtype.kind == "c":
        return transposed_tangent(eigh, grad, out, a)
    terms = [None if of_values is None else multiply(conjugated(v), expand_dims(of_values, -2))]
    if of_vectors is not None:
        terms.append(_turned(v, matmul(transposed(v), of_vectors), values))
    return (folded(matmul(total(terms), transposed(v))),)


@of_stacks
@custom_op("dk::_svd")
def svd(a: Array) -> tuple[Array, Array, Array]:
    """The thin one, of matrices that are no wider than tall: U, the values, and V."""
    rows, columns = a.shape[-2:]
    tails = [(rows, columns), (columns,), (columns, columns)]
    expect_finite(a, "SVD")
    u, values, v = by_vendor("svd", [a], tails, full_matrices=False)
    phases = _phases(v := adjoint(v))
    return multiply(u, phases), real_part(values), multiply(v, phases)


@svd.register_reference
def _svd_reference(a: np.ndarray) -> tuple[np.ndarray, ...]:
    u, values, v = np.linalg.svd(a, full_matrices=False)
    phases = _phases_on_host(v := v.swapaxes(-1, -2).conj())
    return u * phases, values, v * phases


@svd.register_vjp
def _svd_gradient(grad: tuple, out: tuple, a: Array) -> tuple:
    (of_u, of_values, of_v), (u, values, v) = grad, out
    if a.dtype.kind == "c" and not (of_u is None and of_v is None):
        return transposed_tangent(svd, grad, out, a)
    across, squares = expand_dims(values, -2), catalogue.square(values)
    terms = [None if of_values is None else multiply(conjugated(u), expand_dims(of_values, -2))]
    if of_u is not None:
        mixing = matmul(transposed(u), of_u)
        terms.append(multiply(_turned(u, subtract(mixing, transposed(mixing)), squares), across))
        terms.append(divide(subtract(of_u, matmul(u, mixing)), across))
    if of_v is not None:
        mixing = matmul(transposed(v), of_v)
        terms.append(_turned(multiply(u, across), subtract(mixing, transposed(mixing)), squares))
    return (matmul(total(terms), transposed(v)),)


@svd.register_jvp
def _svd_tangent(moved: tuple, out: tuple, a: Array) -> tuple:
    u, values, v = out
    across, squares, pushed = expand_dims(values, -2), catalogue.square(values), matmul(moved[0], v)
    mixing = matmul(adjoint(u), pushed)
    left, right = (multiply(mixing, each) for each in (across, transposed(across)))
    outside = divide(subtract(pushed, matmul(u, mixing)), across)
    of_u = add(_turned(u, add(left, adjoint(left)), squares), outside)
    of_v, rates = _turned(v, add(right, adjoint(right)), squares), diagonal(mixing)
    if a.dtype.kind == "c":
        own, shared = (
            expand_dims(divide(subtract(rates, real(rates)), values), -2),
            _turning(v, of_v),
        )
        of_u, of_v = (
            add(of_u, multiply(u, subtract(own, shared))),
            subtract(of_v, multiply(v, shared)),
        )
    return of_u, real_part(rates), of_v


@of_stacks
@custom_op("dk::_eig")
def eig(a: Array) -> EigResult:
    """The values rise by their real parts, and then by their imaginary ones."""
    expect_finite(a, "Eigenvalues")
    if not a.size:
        return eig.rules.blank(a)  # type: ignore[misc, return-value]
    device, dtype = arrays.device_of(a), np.result_type(a.dtype, np.complex64)
    each = profiling.timed("eig", device, device.eig)
    found = [each(x) for x in unstack(reshape(catalogue.contiguous(a), (-1, *a.shape[-2:])))]
    values, v = (astype(stack(parts), dtype) for parts in zip(*found))
    order = lexical_order(values)
    values, v = picked(values, order), picked(v, expand_dims(order, -2))
    v = multiply(v, divide(_phases(v), statistics.length([catalogue.absolute(v)], (1,), True)))
    return EigResult(reshape(values, a.shape[:-1]), reshape(v, a.shape))


@eig.register_reference
def _eig_reference(a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values, v = np.linalg.eig(a)
    order = np.argsort(values, -1)
    v = np.take_along_axis(v, order[..., None, :], -1)
    return np.take_along_axis(values, order, -1) + 0j, v * _phases_on_host(v) + 0j


@eig.register_jvp
def _eig_tangent(moved: tuple, out: EigResult, a: Array) -> tuple:
    values, v = out
    mixing = solve(v, matmul(moved[0], v))
    of_v = _turned(v, mixing, values)
    growth = real(reductions.sum(multiply(conjugated(v), of_v), -2, True))
    return diagonal(mixing), subtract(of_v, multiply(v, add(growth, _turning(v, of_v))))


eig.register_vjp(functools.partial(transposed_tangent, eig))
svd.register_samples(lambda rng: [(well_conditioned(rng, dtype)[..., :3],) for dtype in "fF"])
for _op in (eigh, svd, eig):
    _op.rules.takes_absent_cotangents = True
gives(eigh, lambda rows, columns: [(rows,), (rows, rows)], EighResult, "f=")
gives(eig, lambda rows, columns: [(rows,), (rows, rows)], EigResult, "cc")
gives(svd, lambda rows, columns: [(rows, columns), (columns,), (columns, columns)], tuple, "=f=")
