"""Matrix products by cuBLAS itself, since CuPy refuses them while a graph is captured."""

import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from ctypes import c_int, c_int64, c_size_t, c_void_p

import cupy
import numpy as np

from dpkernels.runtime.backend import Product, Run

_PREFIXES = {"f": "S", "d": "D", "F": "C", "D": "Z"}
SCRATCH_BYTES = 8 << 20


@functools.cache
def _routine(name: str, *parameters: type) -> Callable[..., int]:
    cupy.cuda.device.get_cublas_handle()  # CuPy finds and loads the library
    major = cupy.cuda.runtime.runtimeGetVersion() // 1000
    library = f"cublas64_{major}.dll" if sys.platform == "win32" else f"libcublas.so.{major}"
    return ctypes.CFUNCTYPE(c_int, *parameters)((name, ctypes.CDLL(library)))


def _expect_success(status: int) -> None:
    if status:
        raise RuntimeError(f"cuBLAS refused a matrix product, with status {status}")


class _Handle:
    """Ours, since CuPy's would keep our stream and scratch memory."""

    def __init__(self) -> None:
        self.value, self.stream = c_void_p(), 0
        self._destroy = _routine("cublasDestroy_v2", c_void_p)
        _expect_success(_routine("cublasCreate_v2", c_void_p)(ctypes.byref(self.value)))

    def __del__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            self._destroy(self.value)


_per_thread = threading.local()


def handle(card: int) -> _Handle:
    handles = vars(_per_thread)
    if (name := f"card {card}") not in handles:
        handles[name] = _Handle()
    return handles[name]


def multiplier(product: Product, card: int) -> Run | None:
    dtype, count, m, n, k, left, right, room = product
    if max(count, m, n, k, left.leading, right.leading) >= 2**31:
        return None
    stacked = count > 1
    matrix = (c_void_p, c_int, *[c_int64] * stacked)
    gemm = _routine(
        f"cublas{_PREFIXES[dtype.char]}gemm{'StridedBatched' if stacked else '_v2'}",
        c_void_p, *[c_int] * 5, c_void_p, *matrix, *matrix, c_void_p, *matrix, *[c_int] * stacked,
    )  # fmt: skip
    set_stream = _routine("cublasSetStream_v2", c_void_p, c_void_p)
    set_scratch = _routine("cublasSetWorkspace_v2", c_void_p, c_void_p, c_size_t)
    one, zero = (np.array(x, dtype).tobytes() for x in (1, 0))
    # cuBLAS is column-major, so it computes the transposed product.
    head = (right.transposed, left.transposed, n, m, k, one)
    of_a, of_b = left[1 : 2 + stacked], right[1 : 2 + stacked]
    of_c = (n, m * n, count) if stacked else (n,)

    def run(a: int, b: int, c: int, scratch: int) -> None:
        mine, stream = handle(card), cupy.cuda.get_current_stream().ptr
        if mine.stream != stream:
            _expect_success(set_stream(mine.value, stream))
            mine.stream = stream
        _expect_success(
            set_scratch(mine.value, scratch, room)
            or gemm(mine.value, *head, b, *of_b, a, *of_a, zero, c, *of_c)
        )

    return run
