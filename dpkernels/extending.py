"""What a family of models may use besides the public names. `atomistic` imports nothing else.

These may change from one release to the next.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from dpkernels.functions.indexing.segments import sum_rows
from dpkernels.kernels.kernel import serial_kernel
from dpkernels.kernels.store import bundle
from dpkernels.kernels.store.ahead import with_parallel_compiles
from dpkernels.language.expression import Symbol
from dpkernels.language.types import Item, Memory
from dpkernels.o3.layers.contraction import path_values
from dpkernels.o3.layers.gate import Activation
from dpkernels.o3.product.form import Form, Z
from dpkernels.o3.product.graph import Edges, edges_of
from dpkernels.o3.product.tabulated import tabulated_form, tabulated_partials
from dpkernels.runtime import arrays
from dpkernels.runtime.backend import Device
from dpkernels.runtime.devices import DeviceLike
from dpkernels.runtime.geometry import Array, Shape
from dpkernels.transforms.jit.compiled import Compiled
from dpkernels.transforms.seals import Seals, is_real

__all__ = [
    "Activation", "Device", "DeviceLike", "Digests", "Item", "Memory", "Shape", "Symbol",
    "compiled", "edges_of", "is_bundling", "path_values", "serial_kernel", "sum_rows",
    "tabulated_convolution", "tabulated_form",
]  # fmt: skip
T = TypeVar("T")


class Digests:
    """Tells whether device arrays still hold what they did, whoever may have written to them."""

    def __init__(self, watched: Iterable[Array]) -> None:
        listed, self._seals = list(watched), Seals()
        self._are_real = all(map(is_real, listed))
        found = map(arrays.describe, listed if self._are_real else ())
        self._marks = [self._seals.of(array) for array in found if array.nbytes]

    def unchanged(self) -> bool:
        return self._are_real and not self._seals.broken(self._marks)


def compiled(function: Callable[..., T], static_argnums: Sequence[int]) -> Callable[..., T]:
    """`dk.jit` without its warning of retracing. Its kernels are compiled side by side."""
    return functools.partial(
        with_parallel_compiles, Compiled(function, static_argnums, is_users=False)
    )


def is_bundling() -> bool:
    """Whether this run collects kernels for another machine."""
    return bundle.recording() is not None


def tabulated_convolution(
    x: Array, y: Array, shares: Array, rows: Array, table: Array, form: Form, edges: Edges
) -> Array:
    """An O(3) convolution whose weights are rows of a table, mixed by each edge's shares."""
    return tabulated_partials(x, y, shares, None, rows, table, form, edges, (Z,))[0]
