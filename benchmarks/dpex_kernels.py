"""Three typical kernels of numba-dpex's users, for that package and for `dpkernels.dpex`."""

import importlib
import math
from collections.abc import Callable

import numpy as np

import dpkernels as dk

_TILE = 16


def dpex_kernel(name: str, size: int, package: str = "dpkernels.dpex") -> Callable[[], dk.Array]:
    dpex, kapi = map(importlib.import_module, (package, f"{package}.kernel_api"))

    @dpex.kernel
    def vector_sum(item, a, b, out):
        i = item.get_id(0)
        out[i] = a[i] + b[i]

    @dpex.kernel
    def distances(item, a, b, out):
        i, j, total = item.get_id(0), item.get_id(1), a.dtype.type(0)
        for k in range(a.shape[1]):
            apart = a[i, k] - b[j, k]
            total += apart * apart
        out[i, j] = math.sqrt(total)

    @dpex.kernel
    def tiled_product(item, a, b, out, left, right):
        i, j = item.get_global_id(0), item.get_global_id(1)
        row, column, total = item.get_local_id(0), item.get_local_id(1), a.dtype.type(0)
        for start in range(0, a.shape[1], _TILE):
            left[row, column], right[row, column] = a[i, start + column], b[start + row, j]
            kapi.group_barrier(item.get_group())
            for k in range(_TILE):
                total += left[row, k] * right[k, column]
            kapi.group_barrier(item.get_group())
        out[i, j] = total

    square, tile = (size, size), (_TILE, _TILE)
    tiles = [kapi.LocalAccessor(tile, np.float32) for _ in range(2)]
    kernel, space, given, result, extra = {
        "vector_sum": (vector_sum, dpex.Range(size), (size,), (size,), []),
        "distances": (distances, dpex.Range(*square), (size, 3), square, []),
        "tiled_product": (tiled_product, dpex.NdRange(square, tile), square, square, tiles),
    }[name]
    rng = np.random.default_rng(0)
    a, b = (dk.asarray(rng.standard_normal(given, np.float32)) for _ in range(2))
    out = dk.empty(result)

    def call() -> dk.Array:
        dpex.call_kernel(kernel, space, a, b, out, *extra)
        return out

    return call
