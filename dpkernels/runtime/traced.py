"""What every array under a transformation has in common."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import numpy as np

from dpkernels.errors import NoSuchMethodError
from dpkernels.plumbing.branches import attribute_names
from dpkernels.plumbing.callers import asked_by_user
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array, Shape

T = TypeVar("T", bound="Traced")
# For what the arrays of JAX and torch have.
CURES = {
    "at": "write dk.at(x)[index].set(y), or assign with x[index] = y",
    "block_until_ready": "use dk.synchronize()",
    **dict.fromkeys(("numpy", "cpu"), "use dk.asnumpy(x), outside any transformation"),
    **dict.fromkeys(("to", "cuda"), "use dk.asarray(x, dtype, device)"),
    **dict.fromkeys(("backward", "grad", "requires_grad"), "use dk.grad(function)(x)"),
    **dict.fromkeys(("float", "double", "half", "long"), "use x.astype(dtype)"),
    "detach": "use dk.stop_gradient(x)",
    "unsqueeze": "use dk.expand_dims(x, axis)",
    "permute": "use x.transpose(axes)",
    "clone": "use x.copy()",
    "contiguous": "use dk.ascontiguousarray(x)",
    "dim": "use x.ndim",
    "numel": "use x.size",
    "clamp": "use x.clip(low, high)",
}


class Unshaped:
    """Traced values whose number is known only when the program runs."""

    __hash__ = None  # type: ignore[assignment]

    def computed(self, op: Any, operands: tuple) -> object:
        """An elementwise op, among whose operands it is."""
        raise NotImplementedError

    def refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        raise NoSuchMethodError(
            "under dk.jit the length of x[mask] is not known, so it serves only for elementwise "
            "work that is assigned back, as in x[mask] = f(x[mask]); otherwise use dk.where, as in "
            "dk.sum(dk.where(mask, x, 0))"
        )

    __bool__ = __len__ = __iter__ = __getitem__ = __setitem__ = __array__ = __float__ = refuse
    __array_function__ = __int__ = __index__ = refuse


class Traced:
    """Stands for an array under a transformation. `functions.methods` adds NumPy's operators."""

    __slots__ = ("__weakref__", "is_number", "on_host", "was_updated")
    __hash__ = None  # type: ignore[assignment]
    on_host: bool  # whether the plain function would have NumPy's array here, or a number
    is_number: bool  # whether it would have a number, which `+=` does not change
    was_updated: bool  # by `+=` or its kin, after which `x[i] += y` need not write it again

    def __init_subclass__(cls) -> None:
        cls.__name__ = "TracedArray"  # in Python's own messages

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.dtype.type if self.is_number and asked_by_user() else type(self)

    def twin(self: T, on_host: bool, is_number: bool = False) -> T:
        """The same array, as another kind."""
        made = object.__new__(type(self))
        for name in attribute_names(self):
            setattr(made, name, getattr(self, name))
        made.on_host, made.is_number = on_host, is_number
        return made

    @property
    def shape(self) -> Shape:
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype:
        raise NotImplementedError

    @property
    def home(self) -> Device:
        raise NotImplementedError

    def blank(self, shape: Shape, dtype: np.dtype) -> Array:
        """New memory that can hold values like its own."""
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d array has no length")
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name in CURES:
            raise NoSuchMethodError(f"a traced array has no {name}; {CURES[name]}")
        if not name.startswith("__") and hasattr(self.home.array_class, name):
            raise NoSuchMethodError(
                f"a traced array has no {name}, which needs real memory; use dk's functions, or "
                "put the call in a dk.custom_op"
            )
        raise AttributeError(f"a traced array has no attribute {name!r}")

    if TYPE_CHECKING:

        def __getitem__(self, index: object, /) -> Traced: ...
