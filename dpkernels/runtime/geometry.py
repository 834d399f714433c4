"""What an array is to the library, and the arithmetic of shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

Shape = tuple[int, ...]
Axes = int | Sequence[int]


@runtime_checkable
class Array(Protocol):
    """A dpnp, usm_ndarray, CuPy, NumPy or traced array. It annotates an op's arrays."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def ndim(self) -> int: ...

    @property
    def size(self) -> int: ...

    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Any: ...


def ranges_overlap(first: tuple[int, int], second: tuple[int, int]) -> bool:
    return max(first[0], second[0]) < min(first[1], second[1])


def c_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(reversed(strides))


def in_c_order(shape: Shape, strides: Shape) -> bool:
    dense = c_strides(shape)
    return 0 in shape or all(n == 1 or a == b for n, a, b in zip(shape, strides, dense))
