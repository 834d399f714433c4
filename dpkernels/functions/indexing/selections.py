"""`x[mask]` under `jit`, whose length is not known while tracing.

It keeps an element for each place, so elementwise functions work on it, and `y[mask] = ...` takes
the result back. A place that is not selected holds 1, and gets no gradient.
"""

from __future__ import annotations

from typing import NoReturn

import numpy as np

from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import where
from dpkernels.functions.elementwise.op import ElementwiseOp
from dpkernels.functions.indexing.assertions import expect
from dpkernels.functions.views import reshape
from dpkernels.language.primitives import install_operators
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.traced import Unshaped

_OTHER_MASKS = "under dk.jit, x[mask] meets only what was selected by an equal mask; use dk.where"


def _spread(mask: Array, x: Array) -> Array:
    return reshape(mask, mask.shape + (1,) * max(x.ndim - mask.ndim, 0))


class Selected(Unshaped):
    def __init__(self, mask: Array, whole: Array) -> None:
        self.mask, self.whole, self.dtype = mask, whole, whole.dtype

    @staticmethod
    def of(x: Array, mask: Array) -> Selected:
        return Selected(catalogue.copy(mask), where(_spread(mask, x), x, True))

    def values_for(self, mask: Array, rank: int) -> Array:
        """`rank` is that of the array that it meets, before any selection."""
        if mask.shape != self.mask.shape or self.whole.ndim != rank:
            self.refuse()
        if mask is not self.mask:
            expect(catalogue.equal(mask, self.mask), _OTHER_MASKS)
        return self.whole

    def computed(self, op: ElementwiseOp, operands: tuple) -> Selected | tuple[Selected, ...]:
        """The other operands must be the same for all selected places."""

        def whole(x: object) -> object:
            if isinstance(x, Selected):
                return x.values_for(self.mask, self.whole.ndim)
            if np.ndim(x) > self.whole.ndim - self.mask.ndim:  # type: ignore[arg-type]
                self.refuse()
            is_inexact = getattr(x, "dtype", np.dtype(int)).kind in "fc"
            return where(_spread(self.mask, self.whole), x, True) if is_inexact else x

        def kept(x: Array) -> Selected:
            return Selected(self.mask, where(_spread(self.mask, x), x, True))

        found = op(*map(whole, operands))
        return tuple(map(kept, found)) if isinstance(found, tuple) else kept(found)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *operands: object, **options: object
    ) -> object:
        op = catalogue.BY_NAME.get(ufunc.__name__) or getattr(catalogue, ufunc.__name__, None)
        return self.refuse() if op is None or method != "__call__" or options else op(*operands)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self.refuse()


install_operators(Selected, lambda name, *operands: catalogue.BY_NAME[name](*operands))
