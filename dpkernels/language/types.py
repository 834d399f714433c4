"""Annotations for the built-in kernels' parameters. The compiler ignores them."""

from typing import Any, Protocol, SupportsIndex

import numpy as np

Lanes = Any  # a scalar or a vector, whose type only the compiler knows


class Item(Protocol):
    def get_id(self, axis: int) -> int: ...

    def get_range(self, axis: int) -> int: ...

    def get_local_id(self, axis: int) -> int: ...

    def get_group_id(self, axis: int) -> int: ...

    def get_group_range(self, axis: int) -> int: ...


class Memory(Protocol):
    """An array, as a kernel sees it."""

    shape: tuple[int, ...]
    size: int
    itemsize: int
    dtype: np.dtype

    def __getitem__(self, index: SupportsIndex | tuple[SupportsIndex, ...]) -> Lanes: ...

    def __setitem__(self, index: int | tuple[int, ...], value: Lanes) -> None: ...
