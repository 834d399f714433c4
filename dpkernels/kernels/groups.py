"""A launch's range, and the work-groups that cover it."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from dpkernels.compiler.request import Tiling
from dpkernels.errors import UnfitError, UntraceableError
from dpkernels.kernels.kernel import Loaded
from dpkernels.kernels.ranges import Tiles
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Axes, Shape
from dpkernels.runtime.strided import Strided

MAX_ITEMS = 2**31 - 1024
_GPU_GROUP = 256
_CPU_GROUP = 4096
_CPU_GROUPS_PER_CORE = 16
_CPU_LANES = 16
_SMALL_BYTES, _SMALL_ITEMS = 1 << 19, 1 << 15


def sizes_of(name: str, what: str, given: Any) -> Shape:
    if type(given) is int and given >= 0:
        return (given,)
    try:
        sizes = tuple(map(operator.index, given if hasattr(given, "__len__") else (given,)))
    except UntraceableError:
        raise
    except TypeError:
        raise TypeError(
            f"{name}: {what} must be an integer or a tuple of them, got {given!r}"
        ) from None
    if not 1 <= len(sizes) <= 3 or min(sizes) < 0:
        raise ValueError(f"{name}: {what} must have 1 to 3 sizes, none negative, got {sizes}")
    return sizes


def extent_of(name: str, shape: object) -> Shape:
    extent = sizes_of(name, "the range", shape)
    if math.prod(extent) > MAX_ITEMS:
        raise UnfitError(
            f"{name}: the range {extent} has more than {MAX_ITEMS:,} work-items; "
            "let each handle several elements"
        )
    return extent


def tiled(name: str, tiles: Tiles, device: Device) -> tuple[Shape, Shape, Tiling]:
    """The range, the work-group's shape, and how that holds its tiles."""
    (*outer, last), in_warps = sizes_of(name, "the tiles", tiles.counts), device.tuning == "gpu"
    units = device.limits.matrix_units if in_warps else device.limits.wide_vectors
    tiling = Tiling(operator.index(tiles.rows), in_warps, units)
    return (*outer, last * tiling.members), (*[1] * len(outer), tiling.members), tiling


@functools.lru_cache(maxsize=4096)
def _automatic_groups(extent: Shape, largest: int, cores: int | None) -> tuple[Shape, Shape]:
    """The number and size of groups, which cover the range with some padding.

    A CPU (`cores`) gets several groups a core, and whole vectors along the fastest axis.
    """
    room = min(_GPU_GROUP, largest)
    if cores is not None:
        share = math.prod(extent) // (cores * _CPU_GROUPS_PER_CORE)
        room = min(max(share, 1), _CPU_GROUP, largest)
        room -= room % _CPU_LANES if room > _CPU_LANES else 0
    size: list[int] = []
    for length in reversed(extent):
        size.insert(0, min(length if cores else 1 << (length - 1).bit_length(), room))
        room //= size[0]
    return tuple(-(-length // members) for length, members in zip(extent, size)), tuple(size)


def groups_of(
    name: str, loaded: Loaded, device: Device, extent: Shape, local_size: Axes | None
) -> tuple[Shape, Shape]:
    if local_size is None:
        if loaded.needs_groups:
            raise ValueError(
                f"{name} uses local or group ids, barriers, local memory or group operations, so "
                "it needs local_size="
            )
        cores = device.limits.compute_units if device.kind == "cpu" else None
        return _automatic_groups(extent, loaded.launcher.largest_group, cores)
    size = sizes_of(name, "local_size", local_size)
    if len(size) != len(extent) or 0 in size or any(map(operator.mod, extent, size)):
        raise UnfitError(f"{name}: local_size {size} must divide the range {extent} on every axis")
    if math.prod(size) > loaded.launcher.largest_group:
        raise UnfitError(
            f"{name}: local_size {size} is too large; {device.filter_string} runs this kernel in "
            f"groups of at most {loaded.launcher.largest_group}"
        )
    return tuple(map(operator.floordiv, extent, size)), size


def is_small(loaded: Loaded, extent: Shape, given: Sequence[Strided], has_tiles: bool) -> bool:
    """Whether a CPU should run the launch in the calling thread. Its groups stay the same, and so
    do its bits. The size says nothing of how long a user's loop runs, and tiles do far more
    work for each byte."""
    if loaded.capture.has_users_loops or math.prod(extent) > _SMALL_ITEMS:
        return False
    return sum([array.nbytes for array in given]) <= _SMALL_BYTES >> 3 * has_tiles
