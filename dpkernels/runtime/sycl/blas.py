"""Matrix products on the CPU, by the oneMKL that dpnp has loaded, without dpnp's 300 us a call."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable
from ctypes import c_int, c_int64, c_void_p

import numpy as np

from dpkernels.runtime.backend import Product, Run

_LIBRARIES = ("libmkl_intel_ilp64.so.2", "libmkl_intel_ilp64.so.3")  # pinned, and current
_ROW_MAJOR, _AS_STORED = 101, 111  # CBLAS's enumerators; a transposed matrix has the next
_PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}


@functools.cache
def _routine(char: str, stacked: bool) -> Callable[..., None] | None:
    scalar = {"f": ctypes.c_float, "d": ctypes.c_double}.get(char, c_void_p)
    matrix = (c_void_p, c_int64, *[c_int64] * stacked)
    parameters = (*[c_int] * 3, *[c_int64] * 3, scalar, *matrix, *matrix, scalar, *matrix)
    name = f"cblas_{_PREFIXES[char]}gemm{'_batch_strided' * stacked}"
    for library in _LIBRARIES if hasattr(os, "RTLD_NOLOAD") else ():
        with contextlib.suppress(OSError):
            loaded = ctypes.CDLL(library, os.RTLD_NOLOAD)
            return ctypes.CFUNCTYPE(None, *parameters, *[c_int64] * stacked)((name, loaded))
    return None


def multiplier(product: Product, wait: Callable[[], None]) -> Run | None:
    dtype, count, m, n, k, left, right, result, _, scale, adds = product
    stacked = count > 1
    gemm = _routine(dtype.char, stacked)
    if gemm is None:
        return None
    alpha, beta = (np.array(x, dtype).tobytes() if dtype.kind == "c" else x for x in (scale, adds))
    head = (_ROW_MAJOR, _AS_STORED + left.transposed, _AS_STORED + right.transposed, m, n, k, alpha)
    of_a, of_b = left[1 : 2 + stacked], right[1 : 2 + stacked]
    of_c = (*result[1:], count) if stacked else (result.leading,)

    def run(a: int, b: int, c: int, scratch: int) -> None:
        wait()
        gemm(*head, a, *of_a, b, *of_b, beta, c, *of_c)

    return run
