"""From a task's indices to those of a buffer that it reads, and back from one that it writes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from dpkernels.runtime.geometry import Shape, c_strides
from dpkernels.runtime.strided import Strided
from dpkernels.transforms.fusion.indices import Index, combined, divided
from dpkernels.transforms.jit.schedule import fills_buffer

Indices = tuple[Index, ...]


def offset_of(view: Strided) -> int:
    return (view.pointer - view.owner.whole.pointer) // view.dtype.itemsize


def address_in(view: Strided, indices: Indices) -> Index:
    """In elements, from the first of its buffer."""
    return combined(offset_of(view), zip(indices, view.strides))


def is_inside(indices: Indices, shape: Shape) -> bool:
    return all(x.bounds[0] >= 0 and x.bounds[1] < size for x, size in zip(indices, shape))


class _Run(NamedTuple):
    """How a view's axis moves along one of its buffer's."""

    axis: int
    size: int
    step: int


def _runs(offset: int, sizes: Shape, strides: Shape, shape: Shape) -> list[tuple[int, list[_Run]]]:
    """For each axis of a C-ordered `shape`, where the view starts and what moves along it."""
    steps = c_strides(shape)
    found: list[tuple[int, list[_Run]]] = [(offset // s % n, []) for n, s in zip(shape, steps)]
    for axis, (size, stride) in enumerate(zip(sizes, strides)):
        if size > 1 and stride:
            along = next(n for n, step in enumerate(steps) if shape[n] > 1 and not stride % step)
            found[along][1].append(_Run(axis, size, stride // steps[along]))
    return found


def _reach(start: int, runs: Sequence[_Run]) -> tuple[int, int]:
    spans = [(run.size - 1) * run.step for run in runs]
    return start + sum(min(span, 0) for span in spans), start + sum(max(span, 0) for span in spans)


def _regrouped(
    offset: int, sizes: Shape, strides: Shape, indices: Indices, shape: Shape
) -> Indices:
    """What runs past the end of an axis is carried to the one before it."""
    found, (carry, least, most) = [], (Index(), 0, 0)
    for axis, (start, runs) in reversed(list(enumerate(_runs(offset, sizes, strides, shape)))):
        index = combined(start, [(carry, 1), *((indices[run.axis], run.step) for run in runs)])
        (low, high), size = _reach(start, runs), shape[axis]
        low, high = low + least, high + most
        carry, least, most = Index(), low // size, high // size
        if (least or most) and math.prod(shape[:axis]) > 1:
            carry, index = divided(index, size)
        found.append(index)
    return tuple(found[::-1])


def read_at(view: Strided, indices: Indices) -> Indices:
    return _regrouped(offset_of(view), view.shape, view.strides, indices, view.owner.whole.shape)


class Source(NamedTuple):
    """Which of a view's elements is at a place in its buffer, if no condition is negative."""

    indices: Indices
    conditions: tuple[Index, ...] = ()


def written_at(view: Strided, place: Indices) -> Source | None:
    """None if that is no simple function."""
    shape = view.owner.whole.shape
    if fills_buffer(view):
        same = view.shape == shape
        return Source(place if same else _regrouped(0, shape, c_strides(shape), place, view.shape))
    indices, conditions = [Index()] * len(view.shape), []
    runs_by_axis = _runs(offset_of(view), view.shape, view.strides, shape)
    for index, size, (start, runs) in zip(place, shape, runs_by_axis):
        low, high = _reach(start, runs)
        if len(runs) > 1 or low < 0 or high >= size:
            return None
        conditions += [combined(-low, [(index, 1)])] * (low > 0)
        conditions += [combined(high, [(index, -1)])] * (high < size - 1)
        for axis, _, step in runs:
            sign = 1 if step > 0 else -1
            indices[axis], rest = divided(combined(-start * sign, [(index, sign)]), abs(step))
            conditions.append(combined(0, [(rest, -1)]))
    return Source(tuple(indices), tuple(each for each in conditions if each.bounds[0] < 0))
