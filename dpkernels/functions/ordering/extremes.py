"""Where the largest or the least value lies. The first NaN, or else the first such value, wins."""

import functools
import math

import numpy as np

from dpkernels import language as dl
from dpkernels.core.placement import placed
from dpkernels.core.registry import custom_op
from dpkernels.core.rules import keeps_leading_axes
from dpkernels.functions import teams
from dpkernels.functions.arranging import flat_unless
from dpkernels.functions.elementwise.evaluation import COPY, dense
from dpkernels.functions.elementwise.tasks import Reduction, Task
from dpkernels.functions.ordering.keys import compared, key_type, keyer, with_ties
from dpkernels.functions.reducers.kernels import ROW_CHUNK
from dpkernels.functions.reductions import reduced_axes, reduced_shape
from dpkernels.functions.views import reshape
from dpkernels.kernels.kernel import Kernel, serial_kernel
from dpkernels.language.types import Item, Memory
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.strided import Strided


@functools.cache
def _kernel(dtype: np.dtype, tuning: str) -> Kernel:
    key_of, kind, lanes, cooperates = (
        keyer(dtype),
        key_type(dtype),
        teams.LANES[tuning],
        tuning == "gpu",
    )
    least, numbers = kind(np.iinfo(kind).min), np.arange(lanes, dtype=np.int32)

    def find_largest(
        item: Item, units: int, team: int, x: Memory, earlier: Memory, length: int, parts: int,
        flips: int, keys: Memory, places: Memory,
    ) -> None:  # fmt: skip
        """Of each chunk. If x holds the keys of an earlier pass, `earlier` has their places."""
        unit, member = item.get_id(0) // team, item.get_id(0) % team
        row, first = unit // parts * length, unit % parts * ROW_CHUNK
        count = min(ROW_CHUNK, length - first) if unit < units else 0
        best, found, lane = (
            dl.full(lanes, least),
            dl.full(lanes, 0, dl.int32),
            dl.load(numbers, 0, lanes),
        )
        for at in range(member * lanes, count, team * lanes):
            values = dl.load(x, row + first + at, lanes, 1, count - at)
            key = key_of(values) ^ dl.where(values == values, dl.full(lanes, flips, kind), 0)
            better = (key > best) & (lane < dl.int32(count - at))
            best, found = dl.where(better, key, best), dl.where(better, lane + dl.int32(at), found)
        top = dl.lane_max(best)
        if cooperates and team > 1:
            top = dl.group_max(item, top)
        place = dl.lane_min(dl.where(best == top, found, ROW_CHUNK))
        if cooperates and team > 1:
            place = dl.group_min(item, place)
        if member == 0 and unit < units:
            keys[unit] = top
            places[unit] = earlier[row + first + place] if earlier.size else first + place

    return serial_kernel(find_largest, "argmax")


def find_places(
    values: Strided, earlier: Strided, length: int, keys: Strided, places: Strided, flips: int = 0
) -> None:
    """One pass over rows of `length`. If the values are keys, `earlier` has their places."""
    parts, tuning = -(-length // ROW_CHUNK), values.device.tuning
    given = (values, earlier, length, parts, flips, keys, places)
    team = teams.team_size(length, tuning)
    teams.launch_teams(_kernel(values.dtype, tuning), places.shape[0], team, tuning, *given)


def _launch_passes(task: Task) -> None:
    (x,), (target,) = task.arrays, task.targets
    assert isinstance(task.form, Reduction)
    rows, length, flips = math.prod(target.shape), x.shape[-1], -(task.form.operation == "argmin")
    values, earlier = dense(x).flat(0, rows * length), target.flat(0, 0)

    def vector(size: int, dtype: type) -> Strided:
        return arrays.describe(arrays.empty(size, dtype, x.device))

    while True:
        parts = -(-length // ROW_CHUNK)
        keys = vector(rows * parts, key_type(x.dtype))
        places = vector(rows * parts, np.int64) if parts > 1 else target.flat(0, rows)
        find_places(values, earlier, length, keys, places, flips)
        values, earlier, length, flips = keys, places, parts, 0
        if parts == 1:  # load the kernel that a longer axis would go on with
            return find_places(keys, places, 1, keys, places.flat(0, 0))


@custom_op("dk::_arg_extreme", prepared=True)
def _arg_extreme(x: Array, least: bool) -> Array:
    """Along the last axis."""
    found, name = arrays.describe(x), "argmin" if least else "argmax"
    out = arrays.empty(x.shape[:-1], np.int64, found.device)
    target = arrays.describe(out).arranged((*x.shape[:-1], 1))
    form = Reduction(_launch_passes, name, x.shape, (x.ndim - 1,))
    Task(COPY._replace(name=name), [found], [target], form).submit()
    return out


_arg_extreme.register_reference(lambda x, least: (np.argmin if least else np.argmax)(x, -1))
_arg_extreme.register_samples(lambda rng: [(with_ties(rng, 3, 77), flag) for flag in (False, True)])
keeps_leading_axes(_arg_extreme)


def _place_of(name: str, x: Array, axis: int | None, keepdims: bool) -> Array:
    rows = compared(name, *flat_unless(name, x, axis))
    if not rows.shape[-1]:
        raise ValueError(f"{name}: an empty axis has no element to choose; the shape is {x.shape}")
    found = _arg_extreme(rows, name == "argmin")
    return (
        reshape(found, reduced_shape(x.shape, reduced_axes(name, x, axis), True))
        if keepdims
        else found
    )


@placed("x")
def argmax(x: Array, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The first index of the maximum along an axis, or in the flattened array."""
    return _place_of("argmax", x, axis, keepdims)


@placed("x")
def argmin(x: Array, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The first index of the minimum along an axis, or in the flattened array."""
    return _place_of("argmin", x, axis, keepdims)
