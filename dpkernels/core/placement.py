"""Putting a call's arrays on one device, and giving its results the caller's kind of array."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import numpy as np

from dpkernels.core.tracer import Tracer, device_arrays, innermost
from dpkernels.language.primitives import PYTHON_NUMBERS
from dpkernels.plumbing.trees import tree_map
from dpkernels.runtime import arrays, devices, modes
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import example
from dpkernels.runtime.traced import Traced

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., object])


def is_on_host(value: object) -> bool:
    """Whether the plain function would have something other than a device array here."""
    return value.on_host if isinstance(value, Traced) else not arrays.is_device_array(value)


def on_device(value: T) -> T:
    """A traced array as ops take it, whatever it stands for."""
    return (
        value.twin(False, value.is_number) if isinstance(value, Traced) and value.on_host else value
    )


def shares_memory(value: Array, others: object) -> bool:
    return any(map(arrays.describe(innermost(value)).overlaps, device_arrays(others)))


def leading(values: Iterable[object]) -> Array | None:
    """The device array that host arrays follow, and whose kind a call's results get. That is a
    usm_ndarray only if all of them are."""
    found = [cast(Array, x) for x in values if arrays.place_of(innermost(x))]
    return min(found, key=lambda x: (is_on_host(x), arrays.is_usm_ndarray(x)), default=None)


def as_kind_of(model: object, value: Any) -> Any:
    """A device array as a usm_ndarray or a NumPy array, if `model` is one or is no array."""
    if isinstance(value, Traced):
        return value.twin(True) if is_on_host(model) and not value.on_host else value
    if not arrays.is_device_array(value) or isinstance(model, Traced):
        return value
    if arrays.is_usm_ndarray(model):
        return arrays.bare(arrays.native(value))
    if arrays.is_device_array(model) or modes.current().recording:
        return value
    return arrays.asnumpy(value)


def as_array_if_listed(value: T) -> T | Array:
    """A list or a range of numbers, as NumPy's functions take one."""
    return arrays.on_host(value) if type(value) in (list, tuple, range) else value  # type: ignore[arg-type]


def put(value: Any, device: Device | None) -> Any:
    """As the array library's own kind, on the device's queue. Traced arrays and None stay."""
    if (value := on_device(value)) is None or isinstance(value, Tracer):
        return value
    if isinstance(value, (list, tuple)) and not value:
        value = np.zeros(0, np.int64)
    return arrays.asarray(value, device=device)


class Placement:
    """`arrays` holds the named arguments on one device.

    `home` is the device of an object that the call belongs to.
    """

    __slots__ = ("_given", "arrays", "device", "from_host", "moved")

    def __init__(
        self, caller: str, home: tuple[str, Device] | None = None, /, **named: Any
    ) -> None:
        placed, self._given, settled = [], named.values(), True
        for name, value in named.items():
            plain = innermost(value)
            settled = settled and not (isinstance(value, Traced) and value.on_host)
            if (place := arrays.place_of(plain)) is None:
                settled = settled and value is None
                continue
            placed.append((name, place))
            settled = settled and not arrays.is_usm_ndarray(plain)
        placed += [home] if home else []
        self.device = devices.common_device(caller, placed) or devices.default_device()
        self.arrays = list(named.values())
        self.moved = not settled or any(place is not self.device for _, place in placed)
        self.from_host = self.moved and all(map(is_on_host, named.values()))
        for number, name in enumerate(named if self.moved else ()):
            try:
                self.arrays[number] = put(self.arrays[number], self.device)
            except TypeError as error:
                raise type(error)(f"{caller}: {name}: {error}") from None

    def result(self, value: object) -> Any:
        """`value` as the caller's kind of array."""
        if not isinstance(value, Traced):
            return as_kind_of(leading(map(innermost, self._given)), value)
        if not self.from_host:
            return value
        # What comes back to the host is a copy, even of a view.
        return as_kind_of(None, value.copy() if shares_memory(value, self.arrays) else value)


def _needs_no_move(x: object) -> bool:
    return not is_on_host(x) and not isinstance(x, Tracer) and not arrays.is_usm_ndarray(x)


def placed(*names: str) -> Callable[[F], F]:
    """For a function made of ops: it sees these arguments as arrays of one device, and its caller
    gets results of the kind that came in. Python's numbers stay so where more than `Array` fits."""

    def decorate(function: F) -> F:
        parameters = inspect.signature(function).parameters
        positions = {name: list(parameters).index(name) for name in names}
        only_arrays = {name for name in names if parameters[name].annotation is Array}
        sole = positions[names[0]] if len(names) == 1 else None

        @functools.wraps(function)
        def call(*given: object, **keywords: object) -> object:
            if sole is not None and sole < len(given) and _needs_no_move(given[sole]):
                return function(*given, **keywords)
            found = {name: given[n] for name, n in positions.items() if n < len(given)}
            found |= {name: keywords[name] for name in names if name in keywords}
            found = {
                name: x
                for name, x in found.items()
                if type(example(x)) not in PYTHON_NUMBERS or name in only_arrays
            }
            placement, values = Placement(function.__name__, **found), list(given)
            if not placement.moved:
                return function(*given, **keywords)
            for name, array in zip(found, placement.arrays):
                if name in keywords:
                    keywords[name] = array
                else:
                    values[positions[name]] = array
            return tree_map(placement.result, function(*values, **keywords))

        return cast(F, call)

    return decorate
