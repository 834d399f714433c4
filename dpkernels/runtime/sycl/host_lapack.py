"""Factorisations on the CPU by oneMKL itself. Through dpnp, a small matrix takes milliseconds."""

import ctypes
import math
from collections.abc import Callable, Sequence
from ctypes import c_char, c_int, c_int64, c_void_p

import numpy as np

from dpkernels.runtime.backend import Run
from dpkernels.runtime.sycl import mkl

_QR_BLOCK = 256  # elements of workspace for each column
_OUT_OF_MEMORY = (-1010, -1011)


def _addresses(stack: np.ndarray, rank: int) -> range:
    """Of each vector or matrix."""
    first, step = stack.ctypes.data, math.prod(stack.shape[-rank:]) * stack.itemsize
    return range(first, first + stack.nbytes, step)


def _expect_converged(status: int, subject: str) -> None:
    if status in _OUT_OF_MEMORY:
        raise MemoryError("there is no memory for LAPACK's workspace")
    if status:
        raise np.linalg.LinAlgError(f"{subject} did not converge")


def cholesky(dtype: np.dtype, stack: int, size: int, wait: Callable[[], None]) -> Run:
    potrf = mkl.routine(
        f"LAPACKE_{mkl.PREFIXES[dtype.char]}potrf_work", c_int, c_char, c_int64, c_void_p, c_int64
    )
    failed, step = np.array(np.nan, dtype).tobytes(), size * size * dtype.itemsize

    def run(first: int) -> None:
        wait()
        for matrix in range(first, first + stack * step, step):
            if potrf(mkl.COLUMN_MAJOR, b"U", size, matrix, size):  # by rows, the lower triangle
                ctypes.memmove(matrix, failed, len(failed))

    return run


def eig(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """It overwrites the matrix."""
    size, is_real = len(matrix), matrix.dtype.kind == "f"
    parts, vectors = np.empty((1 + is_real, size), matrix.dtype), np.empty_like(matrix)
    geev = mkl.routine(
        f"LAPACKE_{mkl.PREFIXES[matrix.dtype.char]}geev",
        c_int, c_char, c_char, c_int64, c_void_p, c_int64, *[c_void_p] * len(parts),
        *[c_void_p, c_int64] * 2,
    )  # fmt: skip
    given = matrix.ctypes.data, size, *(each.ctypes.data for each in parts)
    status = geev(mkl.ROW_MAJOR, b"N", b"V", size, *given, None, size, vectors.ctypes.data, size)
    _expect_converged(status, "Eigenvalues")
    if not is_real:
        return parts[0], vectors
    # A conjugate pair's two columns hold its real part and its imaginary one.
    first, joined = np.flatnonzero(parts[1] > 0), vectors + 0j
    joined[:, first] += 1j * vectors[:, first + 1]
    joined[:, first + 1] = joined[:, first].conj()
    return parts[0] + 1j * parts[1], joined


def qr(matrices: np.ndarray, mode: str) -> tuple[np.ndarray, np.ndarray]:
    """Of matrices that are no wider than tall."""
    (*stack, rows, columns), dtype = matrices.shape, matrices.dtype
    width, prefix = rows if mode == "complete" else columns, mkl.PREFIXES[dtype.char]
    by_columns = np.zeros((*stack, width, rows), dtype)
    by_columns[..., :columns, :] = matrices.swapaxes(-1, -2)
    scales, work = np.empty((*stack, columns), dtype), np.empty(_QR_BLOCK * width, dtype)

    def of_each(name: str, *sizes: int) -> None:
        routine = mkl.routine(
            f"LAPACKE_{prefix}{name}_work",
            c_int, *[c_int64] * len(sizes), c_void_p, c_int64, c_void_p, c_void_p, c_int64,
        )  # fmt: skip
        room = work.ctypes.data, work.size
        for matrix, own in zip(_addresses(by_columns, 2), _addresses(scales, 1)):
            routine(mkl.COLUMN_MAJOR, *sizes, matrix, rows, own, *room)

    of_each("geqrf", rows, columns)
    r = np.triu(by_columns[..., :columns, :width].swapaxes(-1, -2))
    of_each("ungqr" if dtype.kind == "c" else "orgqr", rows, width, columns)
    return np.ascontiguousarray(by_columns.swapaxes(-1, -2)), np.ascontiguousarray(r)


def eigh(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The vectors overwrite the matrices."""
    size, dtype = matrices.shape[-1], matrices.dtype
    values = np.empty(matrices.shape[:-1], np.finfo(dtype).dtype)
    evd = mkl.routine(
        f"LAPACKE_{mkl.PREFIXES[dtype.char]}{'he' if dtype.kind == 'c' else 'sy'}evd",
        c_int, c_char, c_char, c_int64, c_void_p, c_int64, c_void_p,
    )  # fmt: skip
    for matrix, own in zip(_addresses(matrices, 2), _addresses(values, 1)):
        _expect_converged(evd(mkl.ROW_MAJOR, b"V", b"L", size, matrix, size, own), "Eigenvalues")
    return values, matrices


def svd(matrices: np.ndarray, full_matrices: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of matrices that are no wider than tall, which it overwrites."""
    (*stack, rows, columns), dtype = matrices.shape, matrices.dtype
    job, width = (b"A", rows) if full_matrices else (b"S", columns)
    u, vh = (np.empty((*stack, *tail), dtype) for tail in ((rows, width), (columns, columns)))
    values = np.empty((*stack, columns), np.finfo(dtype).dtype)
    gesdd = mkl.routine(
        f"LAPACKE_{mkl.PREFIXES[dtype.char]}gesdd",
        c_int, c_char, c_int64, c_int64, c_void_p, c_int64, c_void_p, *[c_void_p, c_int64] * 2,
    )  # fmt: skip
    for a, own, left, right in zip(*map(_addresses, (matrices, values, u, vh), (2, 1, 2, 2))):
        given = rows, columns, a, columns, own, left, width, right, columns
        _expect_converged(gesdd(mkl.ROW_MAJOR, job, *given), "SVD")
    return u, values, vh


# Each takes the keywords that we give to dpnp's function of its name.
OF_STACKS: dict[str, Callable[..., Sequence[np.ndarray]]] = {
    "linalg.qr": qr,
    "linalg.eigh": eigh,
    "linalg.svd": svd,
}
