"""What every array under a transformation has in common."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from dpkernels.errors import NoSuchMethodError
from dpkernels.plumbing.branches import attribute_names
from dpkernels.plumbing.callers import asked_by_user
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array, Shape

T = TypeVar("T", bound="Traced")


class Traced:
    """Stands for an array under a transformation. `functions.methods` adds NumPy's operators."""

    __slots__ = ("__weakref__", "is_number", "on_host", "was_updated")
    __hash__ = None  # type: ignore[assignment]
    on_host: bool  # whether the plain function would have NumPy's array here, or a number
    is_number: bool  # whether it would have a number, which `+=` does not change
    was_updated: bool  # by `+=` or its kin, after which `x[i] += y` need not write it again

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
        if not name.startswith("__") and hasattr(self.home.array_class, name):
            raise NoSuchMethodError(
                f"a traced array has no {name}, which needs real memory; use dk's functions, or "
                "put the call in a dk.custom_op"
            )
        raise AttributeError(f"a traced array has no attribute {name!r}")

    if TYPE_CHECKING:

        def __getitem__(self, index: object, /) -> Traced: ...
