"""Putting a call's arrays on one device, and giving its results the caller's kind of array."""

from typing import Any

import numpy as np

from dpkernels.core.tracer import Tracer, innermost
from dpkernels.runtime import arrays, devices, modes
from dpkernels.runtime.backend import Device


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
