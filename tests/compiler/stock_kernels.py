"""A kernel written for numba-dpex alone."""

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
