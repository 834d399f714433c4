"""Factorisations: oneMKL's own, and dpnp's on a queue of their own.

oneMKL reports a bad matrix asynchronously. On a queue with no handler, as dpnp's are, that ends the
process at some later call.
"""

import ctypes
import functools
from collections.abc import Callable
from ctypes import c_char, c_int, c_int64, c_void_p

import dpctl
import dpnp
import numpy as np

from dpkernels.runtime.backend import Run
from dpkernels.runtime.sycl import mkl
from dpkernels.runtime.sycl.commands import c_function, capsule

_IN_NUMPYS_WORDS = {
    **dict.fromkeys(("solve", "inv"), "Singular matrix"),
    "cholesky": "Matrix is not positive definite",
}
_QR_BLOCK = 256  # elements of workspace for each column
_create = c_function("DPCTLQueue_Create", c_void_p, c_void_p, c_void_p, c_void_p, c_int)
_hand_over_errors = c_function("DPCTLEvent_WaitAndThrow", None, c_void_p)
_CAPSULE_NAME = b"SyclQueueRef"
_ignore = ctypes.CFUNCTYPE(None, c_int)(lambda code: None)  # the caller reads the results instead


@functools.cache
def _forgiving_queue(context: dpctl.SyclContext, device: dpctl.SyclDevice) -> dpctl.SyclQueue:
    handle = _create(context.addressof_ref(), device.addressof_ref(), _ignore, 0)
    return dpctl.SyclQueue(capsule(handle, _CAPSULE_NAME, None))


def cholesky(dtype: np.dtype, stack: int, size: int, wait: Callable[[], None]) -> Run:
    """On the CPU, by oneMKL itself, which is several times faster than through dpnp."""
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
    """On the CPU, by oneMKL itself, as dpnp has none. It overwrites the matrix."""
    size, is_real = len(matrix), matrix.dtype.kind == "f"
    parts, vectors = np.empty((1 + is_real, size), matrix.dtype), np.empty_like(matrix)
    geev = mkl.routine(
        f"LAPACKE_{mkl.PREFIXES[matrix.dtype.char]}geev",
        c_int, c_char, c_char, c_int64, c_void_p, c_int64, *[c_void_p] * len(parts),
        *[c_void_p, c_int64] * 2,
    )  # fmt: skip
    given = matrix.ctypes.data, size, *(each.ctypes.data for each in parts)
    if geev(mkl.ROW_MAJOR, b"N", b"V", size, *given, None, size, vectors.ctypes.data, size):
        raise np.linalg.LinAlgError("Eigenvalues did not converge")
    if not is_real:
        return parts[0], vectors
    # A conjugate pair's two columns hold its real part and its imaginary one.
    first, joined = np.flatnonzero(parts[1] > 0), vectors + 0j
    joined[:, first] += 1j * vectors[:, first + 1]
    joined[:, first + 1] = joined[:, first].conj()
    return parts[0] + 1j * parts[1], joined


def qr(matrices: np.ndarray, is_complete: bool) -> tuple[np.ndarray, np.ndarray]:
    """On the CPU, by oneMKL itself, of matrices that are no wider than tall."""
    (*stack, rows, columns), dtype = matrices.shape, matrices.dtype
    width, prefix = rows if is_complete else columns, mkl.PREFIXES[dtype.char]
    by_columns = np.zeros((*stack, width, rows), dtype)
    by_columns[..., :columns, :] = matrices.swapaxes(-1, -2)
    scales, work = np.empty((*stack, columns), dtype), np.empty(_QR_BLOCK * width, dtype)

    def of_each(name: str, *sizes: int) -> None:
        routine = mkl.routine(
            f"LAPACKE_{prefix}{name}_work",
            c_int, *[c_int64] * len(sizes), c_void_p, c_int64, c_void_p, c_void_p, c_int64,
        )  # fmt: skip
        room = work.ctypes.data, work.size
        for matrix, own in zip(_addresses(by_columns, rows * width), _addresses(scales, columns)):
            routine(mkl.COLUMN_MAJOR, *sizes, matrix, rows, own, *room)

    of_each("geqrf", rows, columns)
    r = np.triu(by_columns[..., :columns, :width].swapaxes(-1, -2))
    of_each("ungqr" if dtype.kind == "c" else "orgqr", rows, width, columns)
    return np.ascontiguousarray(by_columns.swapaxes(-1, -2)), np.ascontiguousarray(r)


def _addresses(array: np.ndarray, step: int) -> range:
    return range(first := array.ctypes.data, first + array.nbytes, step * array.itemsize)


def call(
    name: str, queue: dpctl.SyclQueue, *matrices: dpnp.ndarray, **options: object
) -> dpnp.ndarray:
    """Or a tuple of arrays, where dpnp gives one."""
    apart = _forgiving_queue(queue.sycl_context, queue.sycl_device)
    queue.wait()
    given = [dpnp.asarray(each, sycl_queue=apart) for each in matrices]
    try:
        found = getattr(dpnp.linalg, name)(*given, **options)
    except dpnp.linalg.LinAlgError as error:
        raise np.linalg.LinAlgError(_IN_NUMPYS_WORDS.get(name, str(error))) from None
    except RuntimeError as error:
        if "singular" not in str(error):  # which is how current dpnp reports one of a stack
            raise
        raise np.linalg.LinAlgError(_IN_NUMPYS_WORDS[name]) from None
    finally:
        apart.wait()
        done = apart.submit_barrier()
        _hand_over_errors(done.addressof_ref())
    back = functools.partial(dpnp.asarray, sycl_queue=queue)
    return tuple(map(back, found)) if isinstance(found, tuple) else back(found)
