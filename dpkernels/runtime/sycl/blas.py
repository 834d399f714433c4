"""Matrix products and triangular systems on the CPU."""

from collections.abc import Callable
from ctypes import c_double, c_float, c_int, c_int64, c_void_p

import numpy as np

from dpkernels.runtime.backend import Product, Run, Triangles
from dpkernels.runtime.sycl.mkl import PREFIXES, ROW_MAJOR, routine

# CBLAS's enumerators. Transposed, lower, a unit diagonal and the right side each have the next.
_AS_STORED, _UPPER, _ANY_DIAGONAL, _LEFT = 111, 121, 131, 141


def _scalar_type(dtype: np.dtype) -> type:
    return {"f": c_float, "d": c_double}.get(dtype.char, c_void_p)


def _scalar(value: float, dtype: np.dtype) -> float | bytes:
    return np.array(value, dtype).tobytes() if dtype.kind == "c" else value


def multiplier(product: Product, wait: Callable[[], None]) -> Run:
    dtype, count, m, n, k, left, right, result, _, scale, adds, _ = product
    stacked, scalar = count > 1, _scalar_type(dtype)
    matrix = (c_void_p, c_int64, *[c_int64] * stacked)
    gemm = routine(
        f"cblas_{PREFIXES[dtype.char]}gemm{'_batch_strided' * stacked}",
        *[c_int] * 3, *[c_int64] * 3, scalar, *matrix, *matrix, scalar, *matrix,
        *[c_int64] * stacked,
    )  # fmt: skip
    alpha, beta = _scalar(scale, dtype), _scalar(adds, dtype)
    head = (ROW_MAJOR, _AS_STORED + left.transposed, _AS_STORED + right.transposed, m, n, k, alpha)
    of_a, of_b = left[1 : 2 + stacked], right[1 : 2 + stacked]
    of_c = (*result[1:], count) if stacked else (result.leading,)

    def run(a: int, b: int, c: int, scratch: int) -> None:
        wait()
        gemm(*head, a, *of_a, b, *of_b, beta, c, *of_c)

    return run


def triangular_solver(systems: Triangles, wait: Callable[[], None]) -> Run:
    dtype, count, size, columns, lower, transposed, unit, right, _ = systems
    stacked, (m, n) = count > 1, (columns, size) if right else (size, columns)
    matrix = (c_void_p, c_int64, *[c_int64] * stacked)
    trsm = routine(
        f"cblas_{PREFIXES[dtype.char]}trsm{'_batch_strided' * stacked}",
        *[c_int] * 5, c_int64, c_int64, _scalar_type(dtype), *matrix, *matrix, *[c_int64] * stacked,
    )  # fmt: skip
    options = _LEFT + right, _UPPER + lower, _AS_STORED + transposed, _ANY_DIAGONAL + unit
    head = (ROW_MAJOR, *options, m, n, _scalar(1, dtype))
    of_a, of_b = (size, *[size * size] * stacked), (n, *[m * n, count] * stacked)

    def run(a: int, b: int, scratch: int) -> None:
        wait()
        trsm(*head, a, *of_a, b, *of_b)

    return run
