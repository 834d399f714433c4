"""Where cuSOLVER has a faster way than the one that CuPy takes."""

import cupy

_PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}
_LOWER = 0


def cholesky(a: cupy.ndarray) -> cupy.ndarray:
    """For one matrix, the lower triangle by columns takes under half as long as the upper."""
    if a.ndim > 2:
        return cupy.linalg.cholesky(a)
    from cupy_backends.cuda.libs import cusolver  # which loads the library

    factor, name = cupy.array(a, order="F"), f"{_PREFIXES[a.dtype.char]}potrf"
    given = cupy.cuda.device.get_cusolver_handle(), _LOWER, len(a), factor.data.ptr, len(a)
    room = getattr(cusolver, f"{name}_bufferSize")(*given)
    scratch, failure = cupy.empty(room, a.dtype), cupy.empty(1, "int32")
    getattr(cusolver, name)(*given, scratch.data.ptr, room, failure.data.ptr)
    return cupy.ascontiguousarray(cupy.where(failure != 0, a.dtype.type("nan"), cupy.tril(factor)))
