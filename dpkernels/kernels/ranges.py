"""Descriptions of a launch's work-items: SYCL's, and a range of tiles."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from dpkernels.compiler import TILE_SIDES
from dpkernels.runtime.geometry import Axes


class Range(tuple[int, ...]):
    """The number of work-items along 1 to 3 axes, of which the last varies fastest."""

    __slots__ = ()

    def __new__(cls, dim0: int, dim1: int | None = None, dim2: int | None = None) -> Range:
        given = (dim0, dim1, dim2)[: 3 if dim2 is not None else 2 if dim1 is not None else 1]
        if not all(hasattr(size, "__index__") for size in given):
            raise TypeError(f"Range: expected 1 to 3 integers, as in Range(4, 8), got {given}")
        return super().__new__(cls, map(operator.index, given))  # type: ignore[arg-type]

    def __getnewargs__(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(self)

    def get(self, index: int) -> int:
        return self[index]

    def size(self) -> int:
        return math.prod(self)

    ndim = property(len)
    dim0, dim1, dim2 = (property(lambda x, n=n: (*x, -1, -1)[n]) for n in range(3))  # type: ignore[misc]


@dataclass(init=False, unsafe_hash=True)
class NdRange:
    """A range, and the shape of the work-groups that divide it."""

    global_range: Range
    local_range: Range

    def __init__(self, global_size: Sequence[int], local_size: Sequence[int]) -> None:
        if not all(isinstance(each, (tuple, list)) for each in (global_size, local_size)):
            raise TypeError(
                "NdRange: expected two ranges or tuples, as in NdRange((16,), (4,)), got "
                f"{global_size!r} and {local_size!r}"
            )
        whole, group = self.global_range, self.local_range = Range(*global_size), Range(*local_size)
        if len(whole) != len(group) or 0 in group or any(map(operator.mod, whole, group)):
            raise ValueError(f"NdRange: the local range {group} must divide {whole} on every axis")

    def get_global_range(self) -> Range:
        return self.global_range

    def get_local_range(self) -> Range:
        return self.local_range


@dataclass(frozen=True)
class Tiles:
    """A launch with a work-group for each of `counts` tiles, along 1 to 3 axes. The kernel's tiles
    have this many `rows`, and the device decides how many work-items share them."""

    counts: Axes
    rows: int

    def __post_init__(self) -> None:
        if operator.index(self.rows) not in TILE_SIDES:
            raise ValueError(
                f"Tiles: rows must be a multiple of 16 up to {TILE_SIDES[-1]}, got {self.rows}"
            )
