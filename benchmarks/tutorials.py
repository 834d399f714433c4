"""The first tutorial's kernels, with their index checks and without."""

import math
from collections.abc import Callable

import dpkernels as dk
from dpkernels import language as dl
from dpkernels.language.types import Item, Memory


def muladd(item: Item, a: Memory, b: Memory, c: float, out: Memory) -> None:
    i = item.get_id(0)
    out[i] = a[i] * b[i] + c


def row_norms(item: Item, x: Memory, out: Memory) -> None:
    row, lane = item.get_id(0), item.get_local_id(1)
    partial = dl.local_array(64, x.dtype)
    total = 0.0
    for column in range(lane, x.shape[1], 64):
        total += x[row, column] ** 2
    partial[lane] = total
    dl.barrier(item)
    if lane == 0:
        for other in range(1, 64):
            total += partial[other]
        out[row] = math.sqrt(total)


def launcher(name: str, checked: bool, x: dk.Array) -> Callable[[], dk.Array]:
    if name == "muladd":
        kernel, out = dk.kernel(muladd, checked=checked), dk.empty_like(x)
        return lambda: dk.launch(kernel, x.shape, x, x, 1.0, out) or out
    kernel, out = dk.kernel(row_norms, checked=checked), dk.empty(len(x))
    return lambda: dk.launch(kernel, (len(x), 64), x, out, local_size=(1, 64)) or out
