"""`x[index] = value` for traced arrays, and `dk.at`, which does the same to a copy."""

from __future__ import annotations

import numpy as np

from dpkernels.core.placement import Placement, shares_memory
from dpkernels.core.tracer import innermost, is_array
from dpkernels.functions import shapes, views
from dpkernels.functions.arranging import moveaxis
from dpkernels.functions.creation import asarray
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import Operand
from dpkernels.functions.indexing import duplicates, subscripts
from dpkernels.functions.indexing.grouping import checked_records
from dpkernels.functions.indexing.planes import planes, put_planes
from dpkernels.functions.indexing.selections import Selected
from dpkernels.functions.indexing.subscripts import Pick, Selection, is_mask
from dpkernels.language import promotion
from dpkernels.language.expression import NUMBERS
from dpkernels.plumbing.trees import leaves
from dpkernels.runtime import arrays, writes
from dpkernels.runtime.geometry import Array, Shape
from dpkernels.runtime.programs.numbers import derive, example
from dpkernels.runtime.programs.recording import current_stage
from dpkernels.runtime.traced import Traced


def _fitted(value: Array, shape: Shape) -> Array:
    """As NumPy, without leading axes of one that the target lacks."""
    extra = max(value.ndim - len(shape), 0)
    pairs = zip(value.shape[::-1], (*shape[::-1], *[1] * extra))
    if any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(f"cannot assign a value of shape {value.shape} to a part of shape {shape}")
    return views.reshape(value, value.shape[extra:]) if extra else value


def _spread(value: Array, shape: Shape) -> Array:
    return value if value.shape == shape else views.broadcast_to(_fitted(value, shape), shape)


def _write_planes(x: Array, pick: Pick, value: Array, how: str) -> None:
    shape = (*x.shape[: pick.axis], pick.records.size, *x.shape[pick.axis + 1 :])
    if not how and sum(not _is_whole(each) for each in pick.rest) == pick.drops_axis:
        kept = shape[: pick.axis] + shape[pick.axis + pick.drops_axis :]
        part = views.reshape(_spread(value, kept), shape)
    else:
        _write(part := planes(x, pick.records, pick.axis), pick.rest, value, how)
    put_planes(x, pick.records, pick.axis, part)


def _is_whole(part: object) -> bool:
    return part is ... or (isinstance(part, slice) and part.start is part.stop is part.step is None)


def _write_masked(x: Array, parts: list, value: Array, how: str) -> bool:
    """With one mask, and one value for all that it selects, its own values are not needed."""
    advanced = [n for n, part in enumerate(parts) if subscripts.is_advanced(part)]
    if len(advanced) != 1 or not is_mask(mask := parts[advanced[0]]) or not mask.ndim:
        return False
    first, taken = parts[: advanced[0]], subscripts.axes_taken(parts, x.ndim)
    subscripts.expect_fit(mask, x.shape, sum(taken[: len(first)]))
    base = subscripts.index(x, (*first, *[slice(None)] * mask.ndim, *parts[len(first) + 1 :]))
    place = sum(1 if part is None else count for part, count in zip(first, taken))
    before, after = base.shape[:place], base.shape[place + mask.ndim :]
    if value.ndim > len(after) and value.shape[-len(after) - 1] != 1:
        return False
    value = _spread(value, (*before, 1, *after))
    value = views.reshape(value, (*before, *[1] * mask.ndim, *after))
    mask = views.reshape(asarray(mask, device=arrays.device_of(x)), mask.shape + (1,) * len(after))
    catalogue.where(mask, catalogue.BY_NAME[how](base, value) if how else value, base, base)
    return True


def _write_rows(chosen: Selection, value: Array, how: str) -> None:
    rows, positions, place, unmerged = chosen
    before, size, after = rows.shape[:place], rows.shape[place], rows.shape[place + 1 :]
    value = _spread(value, (*before, *positions.shape, *after))
    part = views.reshape(value, (*before, positions.size, *after))
    ids = arrays.asarray(positions, device=arrays.device_of(rows))
    links = duplicates.links(
        records := checked_records(ids, size, True, "indexing", "indices"), size
    )
    records = duplicates.only_last(records, links.last, size)
    if how:
        part = moveaxis(duplicates.combined(how, moveaxis(part, place, 0), links), 0, place)
        part = catalogue.astype(
            catalogue.BY_NAME[how](planes(rows, records, place), part), rows.dtype
        )
    is_view = shares_memory(rows, unmerged)
    put_planes(rows, records, place, part)
    if not is_view:
        catalogue.copy(views.reshape(rows, unmerged.shape), unmerged)


def _is_in_place(value: Array, target: Array) -> bool:
    if not getattr(value, "was_updated", False):
        return False
    return arrays.describe(innermost(value)).same_elements(arrays.describe(innermost(target)))


def _write(x: Array, given: object, value: Array, how: str) -> None:
    """`how` names the elementwise op that combines the old value with the new, if any."""
    if pick := subscripts.first_pick(x, parts := subscripts.parts_of(x, given)):
        _write_planes(x, pick, value, how)
    elif not _write_masked(x, parts, value, how):
        basic, advanced = subscripts.separated(x.shape, parts)
        base = shapes.basic_index(x, tuple(basic))
        if advanced:
            _write_rows(subscripts.selection(base, parts, advanced), value, how)
        elif how:
            catalogue.BY_NAME[how](base, _fitted(value, base.shape), base)
        elif not _is_in_place(value, base):
            catalogue.copy(_fitted(value, base.shape), base)


def _converted(value: Operand, x: Array) -> Array:
    device = arrays.device_of(x)
    if isinstance(example(value), NUMBERS):
        return catalogue.full((), derive(x.dtype.type, value), x.dtype, device)
    return catalogue.astype(asarray(value, device=device), x.dtype)


def assign(x: Array, given: object, value: Operand) -> None:
    if isinstance(value, Selected):
        mask = asarray(given, device=arrays.device_of(x)) if is_mask(given) else value.refuse()  # type: ignore[arg-type]
        subscripts.expect_fit(mask, x.shape, 0)
        whole = catalogue.astype(value.values_for(mask, x.ndim), x.dtype)
        catalogue.where(views.reshape(mask, mask.shape + (1,) * (x.ndim - mask.ndim)), whole, x, x)
        return
    _write(x, given, _converted(value, x), "")
    if isinstance(value, Traced) and (stage := current_stage()):
        stage.note_excerpt(value, False)


class Update:
    """Each method returns a new array, in which the part that the index selects has changed.

    `set` keeps the last of the values that go to one place. The others combine all of them.
    """

    def __init__(self, x: Array, index: object) -> None:
        self._x, self._index = x, index

    def _made(self, name: str, how: str, value: Operand) -> Array:
        found = {f"index {n}": each for n, each in enumerate(leaves(self._index)) if is_array(each)}
        call = Placement(f"at.{name}", x=self._x, **found, value=value if is_array(value) else None)
        x = call.arrays[0]
        value = asarray(value, device=call.device) if isinstance(value, (list, tuple)) else value
        wanted = promotion.promote([x.dtype, promotion.type_of(value)])
        if how and not np.can_cast(wanted, x.dtype, "same_kind"):
            raise TypeError(f"at.{name}: x holds {x.dtype}, and the result would be {wanted}")
        _write(out := catalogue.copy(x), self._index, _converted(value, x), how)
        return call.result(writes.current(out))

    def set(self, value: Operand) -> Array:
        return self._made("set", "", value)

    def add(self, value: Operand) -> Array:
        return self._made("add", "add", value)

    def multiply(self, value: Operand) -> Array:
        return self._made("multiply", "multiply", value)

    def min(self, value: Operand) -> Array:
        return self._made("min", "minimum", value)

    def max(self, value: Operand) -> Array:
        return self._made("max", "maximum", value)


class Indexer:
    def __init__(self, x: Array) -> None:
        self._x = x

    def __getitem__(self, index: object) -> Update:
        return Update(self._x, index)


def at(x: Array) -> Indexer:
    """`dk.at(x)[index].set(y)` is a copy of `x` after `x[index] = y`, for any of NumPy's indices.

    `add`, `multiply`, `min` and `max` combine y with what is there, as `np.add.at` does.
    """
    if not is_array(x):
        raise TypeError(f"at: expected an array, got {type(x).__name__}")
    return Indexer(x)
