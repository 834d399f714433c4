"""NumPy's indexing, for traced arrays: basic, advanced and boolean, in any mix."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dpkernels.core.tracer import innermost, is_array
from dpkernels.errors import UntraceableError
from dpkernels.functions import shapes, views
from dpkernels.functions.creation import asarray
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.indexing.grouping import checked_records
from dpkernels.functions.indexing.planes import planes, slice_records
from dpkernels.functions.indexing.segments import take
from dpkernels.functions.indexing.selections import Selected
from dpkernels.functions.indexing.sorting import POSITION_BITS
from dpkernels.language.promotion import strong, type_of
from dpkernels.plumbing.trees import leaves
from dpkernels.runtime import arrays
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array, Shape
from dpkernels.runtime.programs.numbers import Number, derive, fixed_integer
from dpkernels.runtime.programs.recording import current_recording, current_stage
from dpkernels.runtime.traced import Traced


class Pick(NamedTuple):
    """The first traced integer or slice of an index, as planes of one axis, and the index that
    then remains for those planes."""

    axis: int
    records: Array
    rest: tuple
    drops_axis: bool = False
    numpy_views: bool = True


class Selection(NamedTuple):
    """What index arrays select: `rows` has their axes as one, at `place`."""

    rows: Array
    positions: Array
    place: int
    unmerged: Array  # the view that `rows` was reshaped from, which may have made a copy


def _is_traced(value: object) -> bool:
    return isinstance(value, (Traced, Number)) or (
        arrays.is_device_array(value) and current_recording() is not None
    )


def _normalised(part: object, device: Device) -> object:
    """None, ..., a slice, an integer, or an array of integers or booleans."""
    if part is None or part is ... or isinstance(part, slice):
        return part
    if type(part) is Number and type_of(part) is not bool and strong(type_of(part)).kind in "iu":
        part = catalogue.full((), part, np.int64, device)
        part.is_weak = True  # type: ignore[attr-defined]
    if isinstance(part, (bool, np.bool_, Sequence)) and not isinstance(part, (str, bytes)):
        traced = any(map(_is_traced, leaves(part)))
        part = asarray(part, device=device) if traced else np.asarray(part)
        part = part if part.size else np.zeros(part.shape, np.int64)
    if is_array(part) and type_of(part).kind in "biu":
        return part
    if not is_array(part) and hasattr(part, "__index__"):
        return operator.index(part)
    raise IndexError(
        "an index is an integer, a slice, None, ... or an array of integers or booleans, "
        f"got {getattr(part, 'dtype', type(part).__name__)}"
    )


def parts_of(x: Array, given: object) -> list:
    listed = given if isinstance(given, tuple) else (given,)
    parts = [_normalised(part, arrays.device_of(x)) for part in listed]
    if sum(map(_axes_used, parts)) > x.ndim or sum(part is ... for part in parts) > 1:
        raise IndexError(f"too many indices for an array of shape {x.shape}")
    return parts


def _axes_used(part: object) -> int:
    return part.ndim if is_mask(part) else part is not None and part is not ...  # type: ignore[attr-defined]


def axes_taken(parts: list, ndim: int) -> list[int]:
    """For each part of an index, how many of the array's axes it stands for."""
    used = list(map(_axes_used, parts))
    return [ndim - sum(used) if part is ... else count for part, count in zip(parts, used)]


def _reach(start: object, stop: object) -> int:
    """`stop - start`, which must be the same at each run and in each example."""
    ends = innermost(start), innermost(stop)
    if _is_traced(start) and _is_traced(stop):
        if not any(map(is_array, ends)):
            return fixed_integer(derive(operator.sub, stop, start))
        if (stage := current_stage()) is None:
            reaches = np.unique(arrays.asnumpy(innermost(catalogue.subtract(stop, start))))
            if len(reaches) == 1:
                return operator.index(reaches[0])
        elif (reach := stage.difference(ends[1], ends[0])) is not None:
            return reach
    raise UntraceableError(
        "a slice with a traced end needs a length that is known while tracing, as in x[i : i + 3]; "
        "otherwise select with dk.where, as in dk.where(dk.arange(n) < i, x, 0), or name a "
        "number argument in static_argnums or static_argnames"
    )


def first_pick(x: Array, parts: list) -> Pick | None:
    """Beside index arrays, a traced integer counts as one of them."""
    axis, alone = 0, not any(is_array(part) and (part.ndim or is_mask(part)) for part in parts)
    for number, (part, count) in enumerate(zip(parts, axes_taken(parts, x.ndim))):
        if alone and is_array(part):
            ids = arrays.asarray(part, device=arrays.device_of(x))
            records = checked_records(ids, x.shape[axis], True, "take", "indices")
            is_weak = getattr(part, "is_weak", False)
            return Pick(axis, records, (*parts[:number], 0, *parts[number + 1 :]), True, is_weak)
        if isinstance(part, slice) and (_is_traced(part.start) or _is_traced(part.stop)):
            reach, step = _reach(part.start, part.stop), 1 if part.step is None else part.step
            if (start := asarray(part.start, device=arrays.device_of(x))).ndim:
                raise IndexError(f"a slice starts at one integer, got the shape {start.shape}")
            records = slice_records(start, reach, step, x.shape[axis])
            return Pick(axis, records, (*parts[:number], slice(None), *parts[number + 1 :]))
        axis += count
    return None


def is_mask(part: Any) -> bool:
    return is_array(part) and part.dtype == bool


def expect_fit(mask: Array, shape: Shape, axis: int) -> None:
    if mask.shape != shape[axis : axis + mask.ndim]:
        raise IndexError(f"a mask of shape {mask.shape} does not fit an array of shape {shape}")


def is_advanced(part: object) -> bool:
    return isinstance(part, int) or is_array(part)


def separated(shape: Shape, parts: list) -> tuple[list, dict[int, Array]]:
    """A basic index that keeps the axes of the advanced parts, and those parts by axis."""
    basic: list = []
    advanced: dict[int, Array] = {}
    axis, has_arrays = 0, any(map(is_array, parts))
    for part, count in zip(parts, axes_taken(parts, len(shape))):
        if part is ...:
            basic += [slice(None)] * count
        elif is_mask(part):
            expect_fit(part, shape, axis)
            for ids in np.nonzero(np.atleast_1d(arrays.asnumpy(part))):
                advanced[len(basic)] = ids
                basic.append(slice(None) if count else None)  # a lone flag adds an axis
        elif has_arrays and is_advanced(part):  # beside arrays, an integer counts as one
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


def _flat_positions(x: Array, advanced: dict[int, Array]) -> Array:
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


def selection(base: Array, parts: list, advanced: dict[int, Array]) -> Selection:
    # The broadcast axes stay in place only if nothing stands between the advanced parts, not even
    # an ellipsis that stands for no axis.
    written = [n for n, part in enumerate(parts) if is_advanced(part)]
    place = min(advanced) if written[-1] - written[0] < len(written) else 0
    positions = _flat_positions(base, advanced)
    if len(advanced) == 1:
        return Selection(base, positions, place, base)
    others = [n for n in range(base.ndim) if n not in advanced]
    sizes = [base.shape[n] for n in others]
    sizes.insert(place, math.prod(base.shape[n] for n in advanced))
    moved = views.transpose(base, [*others[:place], *advanced, *others[place:]])
    return Selection(views.reshape(moved, sizes), positions, place, moved)


def index(x: Array, given: object) -> Array:
    if pick := first_pick(x, parts := parts_of(x, given)):
        found = index(planes(x, pick.records, pick.axis), pick.rest)
        if pick.numpy_views and found.ndim and (stage := current_stage()):
            stage.note_excerpt(found, True)
        return found
    if (
        len(parts) == 1
        and is_mask(mask := parts[0])
        and _is_traced(mask)
        and mask.ndim
        and current_stage()
    ):
        expect_fit(mask, x.shape, 0)
        return Selected.of(x, mask)  # type: ignore[return-value]
    basic, advanced = separated(x.shape, parts)
    base = shapes.basic_index(x, tuple(basic))
    return take(*selection(base, parts, advanced)[:3]) if advanced else base
