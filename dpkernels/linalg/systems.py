"""The public solvers of linear systems: square, triangular, and by least squares."""

from typing import NamedTuple, cast

import numpy as np

from dpkernels.core.placement import placed
from dpkernels.core.tracer import as_constant
from dpkernels.functions import reductions, statistics
from dpkernels.functions.arranging import (
    along,
    expand_dims,
    matrix_transpose,
    squeeze,
)
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import Operand, astype
from dpkernels.functions.products.matmul import matmul
from dpkernels.functions.views import broadcast_to
from dpkernels.linalg import least_squares, solving, triangular
from dpkernels.linalg.algebra import adjoint, conjugated, real_part
from dpkernels.linalg.checks import inexact, systems
from dpkernels.linalg.decompositions import SVDResult, svd, svdvals
from dpkernels.plumbing.choices import choice
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.recording import current_recording
from dpkernels.runtime.traced import Traced

_TRANSPOSITIONS = {0: "n", 1: "t", 2: "c"}


class LstsqResult(NamedTuple):
    solution: Array
    residuals: Array
    rank: Array
    singular_values: Array


def _as_columns(b: Array) -> Array:
    return expand_dims(b, -1) if b.ndim == 1 else b


def _like(x: Array, b: Array) -> Array:
    return squeeze(x, -1) if b.ndim == 1 else x


@placed("x1", "x2")
def solve(x1: Array, x2: Array, /) -> Array:
    """The x with `x1 @ x == x2`. Only an `x2` with one axis is a vector."""
    return _like(solving.solve(*systems("solve", x1, _as_columns(x2))), x2)


@placed("x")
def inv(x: Array, /) -> Array:
    """Each matrix's inverse. A singular one raises `LinAlgError`."""
    return solving.inv(inexact("inv", x))


@placed("a", "b")
def solve_triangular(
    a: Array, b: Array, trans: int | str = 0, lower: bool = False, unit_diagonal: bool = False
) -> Array:
    """Solve a triangular system, as SciPy does. Only that triangle is read.

    `trans` is "T" to solve with the transpose, or "C" with the conjugate transpose.
    """
    way = choice("solve_triangular", "trans", _TRANSPOSITIONS.get(trans, trans), ("n", "t", "c"))  # type: ignore[arg-type]
    a, sides = systems("solve_triangular", a, _as_columns(b))
    a = a if way == "n" else adjoint(a) if way == "c" else matrix_transpose(a)
    is_lower = bool(lower) == (way == "n")
    return _like(triangular.solve_triangular(a, sides, is_lower, bool(unit_diagonal), True), b)


def cho_solve(c_and_lower: tuple[Array, bool], b: Array) -> Array:
    """As SciPy's: `cho_solve((cholesky(a), True), b)` is the x with `a @ x == b`."""
    if not isinstance(c_and_lower, (tuple, list)) or len(c_and_lower) != 2:
        raise TypeError("cho_solve: expected (factor, lower) first, as in (cholesky(a), True)")
    return _by_both_factors(*c_and_lower, b)


@placed("factor", "b")
def _by_both_factors(factor: Array, lower: bool, b: Array) -> Array:
    first, second = ("n", "c") if lower else ("c", "n")
    halfway = solve_triangular(factor, _as_columns(b), first, lower)
    return _like(solve_triangular(factor, halfway, second, lower), b)


def _for_each(tolerance: Operand) -> Operand:
    """An array has one for each matrix."""
    return expand_dims(cast(Array, tolerance), -1) if hasattr(tolerance, "shape") else tolerance


def _significant(x: Array, values: Array, rtol: Operand | None) -> Array:
    """Which singular values count."""
    rtol = max(x.shape[-2:]) * float(np.finfo(values.dtype).eps) if rtol is None else rtol
    return catalogue.greater(
        values, catalogue.multiply(along(values, -1, slice(1)), _for_each(rtol))
    )


def _pseudo_inverse(x: Array, thin: SVDResult, kept: Array) -> Array:
    u, values, vh = as_constant(tuple(thin))
    inverses = catalogue.where(kept, catalogue.reciprocal(values), 0)
    found = adjoint(matmul(catalogue.multiply(u, expand_dims(inverses, -2)), vh))
    x = broadcast_to(x, found.shape[:-2] + x.shape[-2:])
    if x.shape[-2] >= x.shape[-1]:
        return least_squares.as_pseudo_inverse(x, found)
    return matrix_transpose(least_squares.as_pseudo_inverse(*map(matrix_transpose, (x, found))))


@placed("x", "rcond", "rtol")
def pinv(x: Array, /, rcond: Operand | None = None, *, rtol: Operand | None = None) -> Array:
    """Each matrix's pseudo-inverse.

    Singular values up to `rtol` times the largest count as 0. By default, `rtol` is the longer side
    times the type's precision. `rcond` is NumPy's name for it.
    """
    if rcond is not None and rtol is not None:
        raise ValueError("pinv: rcond and rtol are one option; give only one")
    thin = cast(SVDResult, svd(as_constant(x := inexact("pinv", x, square=False)), False))
    return _pseudo_inverse(x, thin, _significant(x, thin.S, rcond if rtol is None else rtol))


@placed("x", "tol", "rtol")
def matrix_rank(x: Array, /, tol: Operand | None = None, *, rtol: Operand | None = None) -> Array:
    """The number of singular values above `tol`, or above `rtol` as in `pinv`."""
    if tol is not None and rtol is not None:
        raise ValueError("matrix_rank: give tol or rtol, and not both")
    if x.ndim < 2:
        return astype(statistics.any(x), np.int64)
    values = svdvals(as_constant(x))
    if tol is None:
        return statistics.count_nonzero(_significant(x, values, rtol), -1)
    return statistics.count_nonzero(catalogue.greater(values, _for_each(tol)), -1)


def _is_known_to_lack(rank: Array, full: int) -> bool:
    is_readable = not rank.ndim and not isinstance(rank, Traced) and current_recording() is None
    return is_readable and int(arrays.asnumpy(rank)) < full


@placed("a", "b")
def lstsq(a: Array, b: Array, rcond: float | None = None) -> LstsqResult:
    """The shortest x that minimises |a @ x - b|, with the residuals, a's rank and its singular
    values. As in NumPy, the residuals are empty unless a is tall and has full rank; for a stack,
    and under `jit` or `vmap`, a tall matrix always has them."""
    a, sides = systems("lstsq", a, _as_columns(b), square=False)
    thin, (rows, columns) = cast(SVDResult, svd(a, False)), a.shape[-2:]
    if isinstance(rcond, (int, float)) and rcond < 0:
        rcond = float(np.finfo(a.dtype).eps) / 2
    kept = _significant(a, as_constant(thin.S), rcond)
    inverse, rank = _pseudo_inverse(a, thin, kept), statistics.count_nonzero(kept, -1)
    x = matmul(inverse, sides)
    # A product with the inverse is less stable than a solver, and one refinement makes up for it.
    x = catalogue.add(x, matmul(inverse, catalogue.subtract(sides, matmul(a, x))))
    misses = catalogue.subtract(sides, matmul(a, x))
    residuals = reductions.sum(real_part(catalogue.multiply(misses, conjugated(misses))), -2)
    if rows <= columns or _is_known_to_lack(rank, columns):
        residuals = along(residuals, -1, slice(0))
    return LstsqResult(_like(x, b), residuals, rank, thin.S)
