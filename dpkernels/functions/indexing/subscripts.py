"""NumPy's indexing, for traced arrays: basic, advanced and boolean, in any mix."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from dpkernels.core.tracer import is_array
from dpkernels.functions import shapes, views
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.indexing.grouping import checked_records
from dpkernels.functions.indexing.segments import take
from dpkernels.functions.indexing.sorting import POSITION_BITS
from dpkernels.language.promotion import type_of
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array


def _normalised(part: object) -> Any:
    """None, ..., a slice, an integer, or an array of integers or booleans."""
    if part is None or part is ... or isinstance(part, slice):
        return part
    if isinstance(part, (bool, np.bool_, Sequence)) and not isinstance(part, (str, bytes)):
        part = np.asarray(part)
        part = part if part.size else part.astype(np.int64)
    if is_array(part) and type_of(part).kind in "biu":
        return part
    if not is_array(part) and hasattr(part, "__index__"):
        return operator.index(part)
    raise IndexError(
        "an index is an integer, a slice, None, ... or an array of integers or booleans, "
        f"got {getattr(part, 'dtype', type(part).__name__)}"
    )


def _is_mask(part: Any) -> bool:
    return is_array(part) and part.dtype == bool


def _is_advanced(part: object) -> bool:
    return isinstance(part, int) or is_array(part)


def _separated(shape: tuple[int, ...], parts: list[Any]) -> tuple[list[Any], dict[int, Any]]:
    """A basic index that keeps the axes of the advanced parts, and those parts by axis."""
    used = [part.ndim if _is_mask(part) else part is not None and part is not ... for part in parts]
    if sum(used) > len(shape) or sum(part is ... for part in parts) > 1:
        raise IndexError(f"too many indices for an array of shape {shape}")
    basic: list[Any] = []
    advanced, axis, has_arrays = {}, 0, any(map(is_array, parts))
    for part, count in zip(parts, used):
        if part is ...:
            count = len(shape) - sum(used)
            basic += [slice(None)] * count
        elif _is_mask(part):
            if part.shape != shape[axis : axis + count]:
                raise IndexError(
                    f"a mask of shape {part.shape} does not fit an array of shape {shape}"
                )
            for ids in np.nonzero(np.atleast_1d(arrays.asnumpy(part))):
                advanced[len(basic)] = ids
                basic.append(slice(None) if count else None)  # a lone flag adds an axis
        elif has_arrays and _is_advanced(part):  # beside arrays, an integer counts as one
            if isinstance(part, int) and not -shape[axis] <= part < shape[axis]:
                raise IndexError(
                    f"index {part} is out of bounds for axis {axis} with size {shape[axis]}"
                )
            advanced[len(basic)] = np.asarray(part) if isinstance(part, int) else part
            basic.append(slice(None))
        else:
            basic.append(part)
        axis += count
    return basic, advanced


def _flat_positions(x: Array, advanced: dict[int, Any]) -> Array:
    """Where the index arrays point, in C order over their axes."""
    given = [ids.shape for ids in advanced.values()]
    try:
        shape = np.broadcast_shapes(*given)
    except ValueError:
        raise IndexError(f"index arrays of the shapes {given} do not broadcast together") from None
    if len(advanced) == 1:
        return next(iter(advanced.values()))
    flat: Any = np.zeros(shape, np.int64) if 0 in shape else 0
    for axis, ids in advanced.items():
        if 0 in shape and ids.ndim:  # NumPy checks only single integers when nothing is selected
            continue
        ids, size = arrays.asarray(ids, device=arrays.device_of(x)), x.shape[axis]
        records = checked_records(ids, size, True, "indexing", f"index {axis}")
        rows = catalogue.BY_NAME["floor_divide"](
            views.reshape(records, ids.shape), 1 << POSITION_BITS
        )
        flat = catalogue.muladd(flat, size, rows)
    return flat


def index(x: Array, given: object) -> Any:
    parts = [_normalised(part) for part in (given if isinstance(given, tuple) else (given,))]
    basic, advanced = _separated(x.shape, parts)
    base = shapes.basic_index(x, tuple(basic))
    if not advanced:
        return base
    # The broadcast axes stay in place only if nothing stands between the advanced parts, not even
    # an ellipsis that stands for no axis.
    written = [n for n, part in enumerate(parts) if _is_advanced(part)]
    place = min(advanced) if written[-1] - written[0] < len(written) else 0
    positions = _flat_positions(base, advanced)
    if len(advanced) > 1:
        others = [n for n in range(base.ndim) if n not in advanced]
        sizes = [base.shape[n] for n in others]
        sizes.insert(place, math.prod(base.shape[n] for n in advanced))
        moved = views.transpose(base, [*others[:place], *advanced, *others[place:]])
        base = views.reshape(moved, sizes)
    return take(base, positions, place)
