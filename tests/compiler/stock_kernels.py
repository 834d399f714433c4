"""Kernels written for numba-dpex alone."""

import math

import dpnp
import numba_dpex as dpex
from numba_dpex import kernel_api

local_tile = kernel_api.LocalAccessor(4, dpnp.float32)


@dpex.device_func
def mirrored(lane):
    return 3 - lane


@dpex.kernel
def count_and_reverse(item, x, total, tile):
    i, lane = item.get_global_id(0), item.get_local_id(0)
    kept = kernel_api.PrivateArray(1, dpnp.float32)
    tile[lane] = kept[0] = x[i]
    kernel_api.group_barrier(item.get_group())
    x[i] = tile[mirrored(lane)]
    kernel_api.AtomicRef(total, 0).fetch_add(kept[0])


@dpex.kernel
def count_at(item, total, at):
    kernel_api.AtomicRef(total, index=at).fetch_add(dpnp.float32(1))


@dpex.device_func
def blend(a, b):
    return 0.3 * a + b / 7


@dpex.kernel
def arithmetic(item, x, n, u, scale, out):
    i = item.get_id(0)
    v, k, total = x[i], n[i], 0.0
    for j in range(x.shape[0]):
        total += x[j]
    out[i, 0], out[i, 1], out[i, 2] = total - 100, v * 3 - 1, (v + scale) - v
    out[i, 3], out[i, 4], out[i, 5] = blend(v, k) - 0.1, v * v - 0.01, k * v - k / 10
    out[i, 6], out[i, 7], out[i, 8] = max(v, 0) / 3 - 0.03, min(k, v), abs(-v) * 1e9 - 1e8
    out[i, 9], out[i, 10], out[i, 11] = v**4, v**0.5 - 0.3, math.sqrt(k * v) - 1
    out[i, 12], out[i, 13], out[i, 14] = math.floor(v * 30), k // 3 + k % -4, u[i] - k - 5
    out[i, 15], out[i, 16], out[i, 17] = math.pow(v, 2) - 0.01, int(k * 0.5), math.exp(v) - 1.1
    out[i, 18], out[i, 19], out[i, 20] = max(v, math.nan), float(v) / 3, math.atan2(v, 0.3) - 0.3
    out[i, 21], out[i, 22] = v**k, k**2
