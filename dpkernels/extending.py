"""What a family of models may use besides the public names. `atomistic` imports nothing else.

These may change from one release to the next.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from dpkernels.core.tracer import is_differentiated
from dpkernels.functions.indexing.alarm import checks_as_flag
from dpkernels.functions.indexing.segments import sum_rows
from dpkernels.kernels.kernel import builtin_kernel, serial_kernel
from dpkernels.kernels.store import bundle
from dpkernels.language.expression import Symbol
from dpkernels.language.types import Item, Memory
from dpkernels.o3.layers.contraction import path_values
from dpkernels.o3.layers.gate import Activation
from dpkernels.o3.product.form import Form, Z
from dpkernels.o3.product.graph import Edges, edges_in_order
from dpkernels.o3.product.tabulated import tabulated_form, tabulated_partials
from dpkernels.random.philox import philox
from dpkernels.runtime import arrays, modes, writes
from dpkernels.runtime.backend import Device
from dpkernels.runtime.devices import DeviceLike, device_in_turn
from dpkernels.runtime.geometry import Array, Shape
from dpkernels.transforms.boundary import Boundary
from dpkernels.transforms.jit.compiled import Compiled
from dpkernels.transforms.reverse import Pullback
from dpkernels.transforms.seals import digests, is_real

__all__ = [
    "Activation", "Device", "DeviceLike", "Digests", "Item", "Memory", "Shape", "Symbol",
    "builtin_kernel", "checks_as_flag", "compiled", "device_in_turn", "edges_in_order",
    "is_bundling", "is_differentiated", "path_values", "philox", "pulled_back", "serial_kernel",
    "sum_rows", "tabulated_convolution", "tabulated_form", "untraced",
]  # fmt: skip
T = TypeVar("T")


def compiled(function: Callable[..., T], static_argnums: Sequence[int]) -> Callable[..., T]:
    """`dk.jit` without its warning of retracing. Its kernels are compiled side by side."""
    return Compiled(function, static_argnums, is_users=False, traces_again=True)


_digests = compiled(digests, ())


class Digests:
    """Tells whether device arrays still hold what they did, whoever may have written to them."""

    def __init__(self, watched: Iterable[Array]) -> None:
        self._watched = list(watched)
        self._are_real = all(map(is_real, self._watched))
        self._then = _digests(self._watched) if self._are_real and self._watched else None

    def unchanged(self) -> bool:
        if self._then is None:
            return self._are_real
        with modes.changed(profiles=()):  # which show what computes results
            now = arrays.asnumpy(_digests(self._watched))
            return np.array_equal(now, arrays.asnumpy(self._then))


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Work that is done now, and whose results are constants to a function that is being traced."""
    with modes.changed(recording=None), writes.followed_by(None):
        yield


def pulled_back(
    function: Callable[..., Sequence[Array]], primals: tuple, cotangents: Sequence[object]
) -> tuple[Sequence[Array], tuple]:
    """`dk.vjp` and its pullback in one, with None for a gradient or a cotangent that is absent."""
    run = Pullback(function, primals, Boundary(primals), has_aux=False)
    return run.value(), run.pull(cotangents, consume=True, zeros=False)


def is_bundling() -> bool:
    """Whether this run collects kernels for another machine."""
    return bundle.recording() is not None


def tabulated_convolution(
    x: Array, y: Array, shares: Array, rows: Array, table: Array, form: Form, edges: Edges
) -> Array:
    """An O(3) convolution whose weights are rows of a table, mixed by each edge's shares."""
    return tabulated_partials(x, y, shares, None, rows, table, form, edges, (Z,))[0]
