"""The public factorisations."""

from typing import NamedTuple

from dpkernels.core.placement import placed
from dpkernels.functions.arranging import (
    along,
    matrix_transpose,
    pad,
)
from dpkernels.functions.products.matmul import matmul
from dpkernels.functions.shapes import concatenate
from dpkernels.linalg import least_squares, spectra, triangular
from dpkernels.linalg.algebra import adjoint
from dpkernels.linalg.checks import inexact
from dpkernels.linalg.spectra import EighResult, EigResult
from dpkernels.plumbing.choices import choice
from dpkernels.runtime.geometry import Array


class QRResult(NamedTuple):
    Q: Array
    R: Array


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


@placed("x")
def cholesky(x: Array, /, *, upper: bool = False) -> Array:
    """Each positive definite matrix's Cholesky factor. Only that triangle of the input is read."""
    if upper:
        return matrix_transpose(cholesky(matrix_transpose(inexact("cholesky", x))))
    return triangular.cholesky(inexact("cholesky", x))


@placed("x")
def eigh(x: Array, /, UPLO: str = "L") -> EighResult:
    """The eigenvalues and eigenvectors of Hermitian matrices, read from one triangle.

    The values rise, and each vector's largest component is positive.
    """
    x, upper = inexact("eigh", x), choice("eigh", "UPLO", UPLO, ("l", "u")) == "u"
    return spectra.eigh(adjoint(x) if upper else x)


def eigvalsh(x: Array, /, UPLO: str = "L") -> Array:
    """The rising eigenvalues of Hermitian matrices, read from one triangle."""
    return eigh(x, UPLO).eigenvalues


@placed("x")
def svdvals(x: Array, /) -> Array:
    """Each matrix's singular values, largest first."""
    x = inexact("svdvals", x, square=False)
    return spectra.svd(x if x.shape[-2] >= x.shape[-1] else matrix_transpose(x))[1]


@placed("x")
def eig(x: Array, /) -> EigResult:
    """The eigenvalues and eigenvectors of general matrices, always in a complex type.

    The values are sorted by their real parts.
    """
    return spectra.eig(inexact("eig", x))


def eigvals(x: Array, /) -> Array:
    """The eigenvalues of general matrices, as in `eig`."""
    return eig(x).eigenvalues


def _completed(columns: Array, spanned: Array) -> Array:
    is_tall = spanned.shape[-2] > spanned.shape[-1]
    return concatenate([columns, least_squares.complement(spanned)], -1) if is_tall else columns


@placed("x")
def qr(x: Array, /, mode: str = "reduced") -> QRResult | Array:
    """Each matrix's factors Q and R. The mode "complete" makes Q square, and "r" gives R alone."""
    x, mode = (
        inexact("qr", x, square=False),
        choice("qr", "mode", mode, ("reduced", "complete", "r")),
    )
    rows, columns = x.shape[-2:]
    q, r = least_squares.qr(along(x, -1, slice(rows)))
    if rows < columns:
        r = concatenate([r, matmul(adjoint(q), along(x, -1, slice(rows, None)))], -1)
    elif mode == "complete":
        q, r = _completed(q, x), pad(r, [(0, 0)] * (x.ndim - 2) + [(0, rows - columns), (0, 0)])
    return r if mode == "r" else QRResult(q, r)


@placed("x")
def svd(x: Array, /, full_matrices: bool = True, compute_uv: bool = True) -> SVDResult | Array:
    """U, the falling singular values S, and Vh, with `U * S @ Vh == x` in their first columns."""
    x = inexact("svd", x, square=False)
    if not compute_uv:
        return svdvals(x)
    is_wide = x.shape[-2] < x.shape[-1]
    long, values, short = spectra.svd(adjoint(x) if is_wide else x)
    long = _completed(long, long) if full_matrices else long
    u, v = (short, long) if is_wide else (long, short)
    return SVDResult(u, values, adjoint(v))
