"""Kernels as they are written for numba-dpex. Only the two imports are ours."""

import math

import numpy as np

import dpkernels.dpex as dpex
from dpkernels.dpex import kernel_api as kapi


@dpex.device_func
def blend(a, b):
    return 0.3 * a + b / 7


@dpex.kernel
def arithmetic(item: kapi.Item, x, out):
    row, column, total = item.get_id(0), item.get_id(1), 0.0
    for k in range(x.shape[1]):
        total += x[row, k] * 0.1
    out[row, column] = blend(total, item.get_linear_id()) + math.sqrt(1.0 * item.get_range(1))


@dpex.kernel
def positions(item: kapi.NdItem, out):
    group, at = item.get_group(), item.get_global_linear_id()
    out[at, 0], out[at, 1] = item.get_global_id(0), item.get_local_id(1)
    out[at, 2], out[at, 3] = item.get_local_linear_id(), group.get_group_linear_id()
    out[at, 4], out[at, 5] = group.get_group_id(1), group.get_group_range(0)
    out[at, 6], out[at, 7] = item.get_local_linear_range(), item.get_global_range(1)
    out[at, 8], out[at, 9] = group.leader, item.dimensions


@dpex.kernel
def group_sums(item: kapi.NdItem, x, sums, shared):
    lane, reach = item.get_local_id(0), item.get_local_range(0) // 2
    kept = kapi.PrivateArray(2, x.dtype, fill_zeros=True)
    kept[1] += x[item.get_global_id(0)]
    shared[lane] = kept[0] + kept[1]
    while reach > 0:
        kapi.group_barrier(item.get_group(), kapi.MemoryScope.WORK_GROUP)
        if lane < reach:
            shared[lane] += shared[lane + reach]
        reach //= 2
    if lane == 0:
        sums[item.get_group().get_group_id(0)] = shared[0]


@dpex.kernel
def ordered_atomics(item: kapi.Item, x, out, expected):
    i, value = item.get_id(0), x[item.get_id(0)]
    kapi.AtomicRef(out, 0).fetch_add(value)
    kapi.AtomicRef(out, index=1, memory_order=kapi.MemoryOrder.SEQ_CST).fetch_sub(value)
    kapi.AtomicRef(out, 2, memory_scope=kapi.MemoryScope.SYSTEM).fetch_min(x.dtype.type(-value))
    kapi.AtomicRef(out, 3, address_space=kapi.AddressSpace.GLOBAL).fetch_max(value)
    kapi.atomic_fence(kapi.MemoryOrder.ACQ_REL, kapi.MemoryScope.DEVICE)
    own = kapi.AtomicRef(out, 4 + i)
    own.store(value)
    before = own.exchange(x.dtype.type(own.load() + value))
    if not own.compare_exchange(expected, before, i):
        own.compare_exchange(expected, x.dtype.type(before + expected[i]), i)


@dpex.kernel
def bits_in_local_memory(item: kapi.NdItem, x, out, shared):
    lane, value = item.get_local_id(0), x[item.get_global_id(0)]
    if lane < 3:
        shared[lane] = -(lane == 0)
    kapi.group_barrier(item.get_group())
    kapi.AtomicRef(shared, 0, address_space=kapi.AddressSpace.LOCAL).fetch_and(value)
    kapi.AtomicRef(shared, 1, address_space=kapi.AddressSpace.LOCAL).fetch_or(value)
    kapi.AtomicRef(shared, 2, address_space=kapi.AddressSpace.LOCAL).fetch_xor(value)
    kapi.group_barrier(item.get_group(), kapi.MemoryScope.DEVICE)
    if lane < 3:
        out[item.get_group().get_group_id(0), lane] = shared[lane]


@dpex.kernel
def without_an_item(out):
    out[0] = 7


def run_all(array, wide):
    """`array` puts one of NumPy's on the device. Each result comes with what it should be."""
    x, whole = np.arange(1, 65, dtype="f4").reshape(8, 8) / 3, np.arange(1, 65, dtype="i4") | 8
    if wide:
        dpex.call_kernel(arithmetic, dpex.Range(8, 8), array(x), out := array(np.zeros((8, 8))))
        yield out, 0.03 * x.sum(1)[:, None] + np.arange(64).reshape(8, 8) / 7 + 8**0.5
    dpex.call_kernel(
        positions, dpex.NdRange((4, 6), (2, 3)), out := array(np.zeros((24, 10), "i8"))
    )
    i, j = np.divmod(np.arange(24), 6)
    inner, outer = i % 2 * 3 + j % 3, i // 2 * 2 + j // 3
    yield (
        out,
        np.stack(np.broadcast_arrays(i, j % 3, inner, outer, j // 3, 2, 6, 6, inner == 0, 2), 1),
    )
    for size in (4, 16):
        out, shared = array(np.zeros(64 // size, "f4")), kapi.LocalAccessor(size, np.float32)
        dpex.call_kernel(group_sums, dpex.NdRange((64,), (size,)), array(x.ravel()), out, shared)
        yield out, x.reshape(-1, size).sum(1)
    for dtype in ("i4", "i8", "f4", "f8")[: 3 + wide]:
        out, expected = (array(np.zeros(size, dtype)) for size in (68, 64))
        dpex.call_kernel(ordered_atomics, dpex.Range(64), array(whole.astype(dtype)), out, expected)
        yield out, np.append([whole.sum(), -whole.sum(), -whole.max(), whole.max()], 3 * whole)
    out, shared = array(np.zeros((4, 3), "i4")), kapi.LocalAccessor((3,), np.int32)
    dpex.call_kernel(bits_in_local_memory, dpex.NdRange((64,), (16,)), array(whole), out, shared)
    kinds = np.bitwise_and, np.bitwise_or, np.bitwise_xor
    yield out, np.stack([each.reduce(whole.reshape(4, 16), 1) for each in kinds], 1)
    dpex.call_kernel(without_an_item, dpex.Range(1), out := array(np.zeros(1, "i4")))
    yield out, np.array([7])
