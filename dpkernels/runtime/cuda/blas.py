"""Products and triangular systems by cuBLAS itself, as CuPy refuses them in a captured graph."""

import collections
import ctypes
import functools
import sys
from collections.abc import Callable
from ctypes import c_int, c_int64, c_size_t, c_void_p

import cupy
import numpy as np

from dpkernels.runtime.backend import Product, Run, Triangles
from dpkernels.runtime.cuda.nodes import as_run

_PREFIXES = {"f": "S", "d": "D", "F": "C", "D": "Z"}
# cudaDataType, and cublasComputeType_t
_TYPES = {"f": 0, "d": 1, "e": 2, "F": 4, "D": 5}
_SUMS_IN_DOUBLE, _SUMS_BY_PRECISION = 70, {"float32": 68, "bfloat16": 75, "tf32": 77}
_ANY_ALGORITHM, _NO_NARROW_PARTIAL_SUMS = -1, 16
_MOST_CALLS = 16  # for a stack of triangles


def scratch_bytes(capability: int) -> tuple[int, int]:
    """For a short sum, and for a long one. From sm_90, cuBLAS's best kernels need 32 MB. Before it,
    a short sum gets the least: given more, cuBLAS splits that too, which is slower."""
    return (32 << 20, 32 << 20) if capability >= 9 else (16 << 10, 8 << 20)


@functools.cache
def _routine(name: str, *parameters: type) -> Callable[..., int]:
    cupy.cuda.device.get_cublas_handle()  # CuPy finds and loads the library
    major = cupy.cuda.runtime.runtimeGetVersion() // 1000
    library = f"cublas64_{major}.dll" if sys.platform == "win32" else f"libcublas.so.{major}"
    return ctypes.CFUNCTYPE(c_int, *parameters)((name, ctypes.CDLL(library)))


def _expect_success(status: int) -> None:
    if status:
        raise RuntimeError(f"cuBLAS refused a call, with status {status}")


class _Handle:
    """Ours, since CuPy's would keep our stream and scratch memory."""

    def __init__(self) -> None:
        self.value, self.stream = c_void_p(), 0
        _expect_success(_routine("cublasCreate_v2", c_void_p)(ctypes.byref(self.value)))
        set_mode = _routine("cublasSetMathMode", c_void_p, c_int)
        _expect_success(set_mode(self.value, _NO_NARROW_PARTIAL_SUMS))


# By card. None is ever destroyed, as that waits for the device and so spoils any thread's capture.
_idle: dict[int, list[_Handle]] = collections.defaultdict(list)


def _with_handle(call: Callable[..., int], card: int) -> Run:
    idle, set_stream = _idle[card], _routine("cublasSetStream_v2", c_void_p, c_void_p)

    def submit(stream: int, *pointers: int) -> None:
        try:
            mine = idle.pop()
        except IndexError:
            mine = _Handle()
        if mine.stream != stream:
            _expect_success(set_stream(mine.value, stream))
            mine.stream = stream
        _expect_success(call(mine.value, *pointers))
        idle.append(mine)

    return as_run(submit)


def multiplier(product: Product, card: int) -> Run | None:
    dtype, count, m, n, k, left, right, result, room, scale, adds, precision = product
    if max(count, m, n, k, left.leading, right.leading, result.leading) >= 2**31:
        return None
    stacked = count > 1
    matrix = (c_void_p, c_int, c_int, *[c_int64] * stacked)
    gemm = _routine(
        f"cublasGemm{'StridedBatched' * stacked}Ex",
        c_void_p, *[c_int] * 5, c_void_p, *matrix, *matrix, c_void_p, *matrix,
        *[c_int] * (2 + stacked),
    )  # fmt: skip
    alpha, beta = (np.array(x, np.result_type(dtype, "f")).tobytes() for x in (scale, adds))
    # cuBLAS is column-major, so it computes the transposed product.
    head = (right.transposed, left.transposed, n, m, k, alpha)
    of_a, of_b, of_c = ((_TYPES[dtype.char], *x[1 : 2 + stacked]) for x in (left, right, result))
    sums = _SUMS_IN_DOUBLE if dtype.char in "dD" else _SUMS_BY_PRECISION[precision]
    tail = (*[count] * stacked, sums, _ANY_ALGORITHM)

    def call(handle: c_void_p, a: int, b: int, c: int, scratch: int) -> int:
        return set_scratch(handle, scratch, room) or gemm(
            handle, *head, b, *of_b, a, *of_a, beta, c, *of_c, *tail
        )

    set_scratch = _routine("cublasSetWorkspace_v2", c_void_p, c_void_p, c_size_t)
    return _with_handle(call, card)


def triangular_solver(systems: Triangles, card: int) -> Run | None:
    dtype, count, size, columns, lower, transposed, unit, right, room = systems
    if count > _MOST_CALLS or max(size, columns) >= 2**31:
        return None
    trsm = _routine(
        f"cublas{_PREFIXES[dtype.char]}trsm_v2",
        c_void_p, *[c_int] * 6, c_void_p, c_void_p, c_int, c_void_p, c_int,
    )  # fmt: skip
    # Read by columns, every matrix is transposed: so the side and the triangle change.
    m, n = (size, columns) if right else (columns, size)
    head = (not right, lower, transposed, unit, m, n, np.ones((), dtype).tobytes())
    steps = size * size * dtype.itemsize, size * columns * dtype.itemsize
    set_scratch = _routine("cublasSetWorkspace_v2", c_void_p, c_void_p, c_size_t)

    def call(handle: c_void_p, a: int, b: int, scratch: int) -> int:
        status = set_scratch(handle, scratch, room)
        for k in range(count):
            status = status or trsm(handle, *head, a + k * steps[0], size, b + k * steps[1], m)
        return status

    return _with_handle(call, card)
