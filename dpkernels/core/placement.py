"""Putting a call's arrays on one device, and giving its results the caller's kind of array."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from dpkernels.core.tracer import Tracer, innermost
from dpkernels.language.primitives import PYTHON_NUMBERS
from dpkernels.plumbing.trees import tree_map
from dpkernels.runtime import arrays, devices, modes
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import example

F = TypeVar("F", bound=Callable[..., object])


def as_kind_of(model: object, value: Any) -> Any:
    """A device array as a usm_ndarray or a NumPy array, if `model` is one or is no array."""
    if not arrays.is_device_array(value) or isinstance(model, Tracer):
        return value
    if arrays.is_usm_ndarray(model):
        return arrays.bare(arrays.native(value))
    if arrays.is_device_array(model) or modes.current().recording:
        return value
    return arrays.asnumpy(value)


def put(value: Any, device: Device | None) -> Any:
    """As the array library's own kind, on the device's queue. Traced arrays and None stay."""
    if value is None or isinstance(value, Tracer):
        return value
    if isinstance(value, (list, tuple)) and not value:
        value = np.zeros(0, np.int64)
    return arrays.asarray(value, device=device)


class Placement:
    """`arrays` holds the named arguments on one device.

    `home` is the device of an object that the call belongs to.
    """

    __slots__ = ("_model", "arrays", "device", "moved")

    def __init__(
        self, caller: str, home: tuple[str, Device] | None = None, /, **named: Any
    ) -> None:
        placed, self._model, settled = [], None, True
        for name, value in named.items():
            plain = innermost(value)
            if (place := arrays.place_of(plain)) is None:
                settled = settled and value is None
                continue
            placed.append((name, place))
            if not arrays.is_usm_ndarray(plain):
                self._model = plain
            else:
                self._model, settled = plain if self._model is None else self._model, False
        placed += [home] if home else []
        self.device = devices.common_device(caller, placed) or devices.default_device()
        self.arrays = list(named.values())
        self.moved = not settled or any(place is not self.device for _, place in placed)
        for number, name in enumerate(named if self.moved else ()):
            try:
                self.arrays[number] = put(self.arrays[number], self.device)
            except TypeError as error:
                raise type(error)(f"{caller}: {name}: {error}") from None

    def result(self, value: object) -> Any:
        """`value` as the caller's kind of array."""
        return as_kind_of(self._model, value)


def _needs_no_move(x: object) -> bool:
    return arrays.is_device_array(x) and not arrays.is_usm_ndarray(x)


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
