"""New arrays. With no `dtype`, floats are float32 and integers int64."""

import math
import operator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dpkernels.core.placement import placed
from dpkernels.core.registry import custom_op
from dpkernels.core.tracer import innermost, is_array
from dpkernels.functions import shapes, views
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import Operand, astype, where
from dpkernels.functions.elementwise.op import fixed
from dpkernels.functions.elementwise.tasks import Counting, Named, Task
from dpkernels.kernels.kernel import builtin_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language import promotion
from dpkernels.language.expression import Expression
from dpkernels.language.types import Item, Memory
from dpkernels.plumbing.trees import leaves
from dpkernels.runtime import arrays, devices
from dpkernels.runtime.backend import Device
from dpkernels.runtime.devices import DeviceLike
from dpkernels.runtime.geometry import Array, Axes
from dpkernels.runtime.programs.numbers import Number, example
from dpkernels.runtime.traced import Traced

DEFAULT_TYPES = {"b": np.bool_, "i": np.int64, "f": np.float32, "c": np.complex64}


@builtin_kernel
def count_up(item: Item, out: Memory) -> None:
    out[item.get_id(0)] = item.get_id(0)


_COUNTING = Counting(lambda task: launch(count_up, task.targets[0].shape, *task.targets))
_ARANGE = Named("arange", (), Expression.trace(lambda: 0, 0))


@custom_op("dk::_iota", prepared=True)
def iota(count: int, device: Device) -> Array:
    out = arrays.empty(count, np.int64, device)
    Task(_ARANGE, [], [arrays.describe(out)], _COUNTING).submit()
    return out


iota.register_reference(lambda count, device: np.arange(count, dtype=np.int64))
iota.register_samples(lambda: [(21, devices.default_device())])


def _type_for(dtype: DTypeLike, *values: Operand) -> np.dtype:
    kinds = [promotion.type_of(value) for value in values]
    kind = promotion.promote(kinds)
    if dtype is None and all(map(promotion.is_weak, kinds)):
        dtype = DEFAULT_TYPES[kind.kind]
    return kind if dtype is None else arrays.checked_dtype(dtype)


def place_for(device: DeviceLike, *values: object) -> Device:
    found = (arrays.place_of(innermost(value)) for value in values)
    return devices.device(next(filter(None, found), None) if device is None else device)


def asarray(
    x: Array | ArrayLike,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    *,
    copy: bool | None = None,
) -> Array:
    """`x` as a dpnp or CuPy array. A device array that already fits is copied only with `copy`.

    With no `dtype`, a device that lacks float64 takes such values as float32.
    """
    if type(x) in (list, tuple) and _holds_device_arrays(x):
        place = place_for(device, *leaves(x))
        made = shapes.stack([asarray(each, dtype, place) for each in x])  # type: ignore[union-attr]
    else:
        made = arrays.asarray(x, dtype, device)
    if isinstance(x, Traced) and x.on_host:  # the plain function would move it
        made, copy = made.twin(False), copy is not False  # type: ignore[attr-defined]
    if copy is None:
        return made
    before, after = innermost(x), innermost(made)
    shared = arrays.is_device_array(before) and (
        arrays.describe(before).same_elements(arrays.describe(after))
    )
    if not copy and not shared:
        raise ValueError(f"asarray: this {type(x).__name__} needs a copy, and copy is False")
    return catalogue.copy(made) if copy and shared else made


def _holds_device_arrays(nested: Any) -> bool:
    kinds = set(map(type, nested))
    if any(issubclass(kind, (Traced, Number)) or arrays.readers[kind] for kind in kinds):
        return True
    inner = (each for each in nested if type(each) in (list, tuple))
    return not kinds.isdisjoint((list, tuple)) and any(map(_holds_device_arrays, inner))


def from_dlpack(x: object, /, *, device: DeviceLike = None, copy: bool | None = None) -> Array:
    """Another library's array. Memory on a SYCL or CUDA device is shared, and the host's copied."""
    return asarray(x if is_array(x) else arrays.imported(x), None, device, copy=copy)  # type: ignore[arg-type]


def full(
    shape: Axes, fill_value: Operand, dtype: DTypeLike = None, *, device: DeviceLike = None
) -> Array:
    """An array with one value throughout."""
    shape, place = arrays.checked_shape(shape), place_for(device, fill_value)
    dtype = place.narrowed(_type_for(None, fill_value)) if dtype is None else dtype
    if is_array(fill_value):
        return catalogue.copy(views.broadcast_to(asarray(fill_value, dtype, place), shape))
    return catalogue.full(shape, fill_value, dtype, place)


def ones(shape: Axes, dtype: DTypeLike = None, *, device: DeviceLike = None) -> Array:
    """An array of ones, in float32 by default."""
    return full(shape, 1.0, dtype, device=device)


def full_like(
    x: Array, /, fill_value: Operand, dtype: DTypeLike = None, *, device: DeviceLike = None
) -> Array:
    """`full`, with the shape of x, and by default its type and device."""
    out = arrays.empty_like(x, dtype, device=device)
    if is_array(fill_value):
        return full(out.shape, fill_value, out.dtype, device=arrays.device_of(out))
    return catalogue.copy(catalogue.full((), fill_value, out.dtype, arrays.device_of(out)), out)


def zeros_like(x: Array, /, dtype: DTypeLike = None, *, device: DeviceLike = None) -> Array:
    """Zeros in the shape of x, and by default its type and device."""
    return full_like(x, 0, dtype, device=device)


def ones_like(x: Array, /, dtype: DTypeLike = None, *, device: DeviceLike = None) -> Array:
    """Ones in the shape of x, and by default its type and device."""
    return full_like(x, 1, dtype, device=device)


def _counted(count: int, dtype: np.dtype, place: Device) -> Array:
    """0, 1, ... in the widest type of a kind, so that a result is rounded once."""
    steps = iota(count, place)
    return steps if dtype.kind in "biu" else astype(steps, place.narrowed(np.float64))


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    dtype: DTypeLike = None,
    *,
    device: DeviceLike = None,
) -> Array:
    """Numbers from `start` to before `stop`; from 0 to before `start` if there is no `stop`."""
    start, stop = (0, start) if stop is None else (start, stop)
    kind, place = _type_for(None, start, stop, step), devices.device(device)
    if not step:
        raise ValueError("arange: step must not be 0")
    if kind.kind in "biu":
        start, step = int(start), int(step)
        count = len(range(start, int(stop), step))
    else:
        start, step = float(start), float(step)
        count = max(math.ceil((float(stop) - start) / step), 0)
    values = _counted(count, kind, place)
    values = values if (start, step) == (0, 1) else catalogue.muladd(values, step, start)
    return astype(values, place.narrowed(kind) if dtype is None else dtype)


_between = fixed(
    lambda n, start, stop, steps: where(n == steps, stop, n * ((stop - start) / steps) + start),
    "linspace",
)


def linspace(
    start: Operand,
    stop: Operand,
    /,
    num: int = 50,
    endpoint: bool = True,
    *,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
) -> Array:
    """`num` evenly spaced numbers from `start` to `stop`."""
    if operator.index(num) < 0:
        raise ValueError(f"linspace: num must not be negative, got {num}")
    place, axes = place_for(device, start, stop), max(np.ndim(example(x)) for x in (start, stop))
    kind = place.narrowed(_type_for(None, start, stop, 1.0))
    numbers = views.reshape(_counted(num, kind, place), (num, *[1] * axes))
    values = _between(numbers, start, stop, float(max(num - bool(endpoint), 1)))
    whole = dtype is not None and np.dtype(dtype).kind in "iu"
    return astype(catalogue.floor(values) if whole else values, kind if dtype is None else dtype)


def rows_and_columns(rows: int, columns: int, place: Device) -> tuple[Array, Array]:
    return views.reshape(iota(rows, place), (rows, 1)), iota(columns, place)


_on_diagonal = fixed(lambda row, column, k: column - row == k, "eye")
_lower = fixed(lambda x, row, column, k: where(column - row <= k, x, False), "tril")
_upper = fixed(lambda x, row, column, k: where(column - row >= k, x, False), "triu")


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    k: int = 0,
    dtype: DTypeLike = None,
    *,
    device: DeviceLike = None,
) -> Array:
    """A matrix with ones on diagonal `k`, and zeros elsewhere."""
    rows, columns = arrays.checked_shape((n_rows, n_rows if n_cols is None else n_cols))
    grid = rows_and_columns(rows, columns, devices.device(device))
    return astype(_on_diagonal(*grid, operator.index(k)), _type_for(dtype, 1.0))


def _grid_of(name: str, x: Array) -> tuple[Array, Array]:
    if x.ndim < 2:
        raise ValueError(f"{name}: expected matrices, got the shape {x.shape}")
    return rows_and_columns(x.shape[-2], x.shape[-1], arrays.device_of(x))


@placed("x")
def tril(x: Array, /, k: int = 0) -> Array:
    """Each matrix, with zeros above diagonal `k`."""
    return _lower(x, *_grid_of("tril", x), operator.index(k))


@placed("x")
def triu(x: Array, /, k: int = 0) -> Array:
    """Each matrix, with zeros below diagonal `k`."""
    return _upper(x, *_grid_of("triu", x), operator.index(k))
