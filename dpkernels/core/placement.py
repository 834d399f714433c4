"""For a function that is made of several ops: move its arrays once, and move its result back."""

from typing import Any

import numpy as np

from dpkernels.core.tape import Tracer, untraced
from dpkernels.runtime import arrays, devices
from dpkernels.runtime.interface import Device


class Placement:
    """`arrays` holds the named arguments on one device. Traced arrays and None pass through.

    `home` is the device of an object that the call belongs to.
    """

    def __init__(self, caller: str, home: tuple[str, Device] | None = None, **named: Any) -> None:
        plain = {name: untraced(value) for name, value in named.items() if value is not None}
        placed = [
            (name, place) for name, value in plain.items() if (place := arrays.place_of(value))
        ]
        self._usm = [arrays.is_usm_ndarray(plain[name]) for name, _ in placed]
        placed += [home] if home else []
        self.device = devices.common_device(caller, placed) or devices.default_device()
        settled = [
            n for (n, place), usm in zip(placed, self._usm) if place is self.device and not usm
        ]
        self.arrays = [
            value if name in settled else self._moved(caller, name, value)
            for name, value in named.items()
        ]

    def _moved(self, caller: str, name: str, value: Any) -> Any:
        if value is None or type(value) is Tracer:
            return value
        if isinstance(value, (list, tuple)) and not value:
            value = np.zeros(0, np.int64)
        try:
            return arrays.asarray(value, device=self.device)
        except TypeError as error:
            raise TypeError(f"{caller}: {name}: {error}") from None

    def result(self, value: Any) -> Any:
        """`value` as the caller's kind of array."""
        if not arrays.is_device_array(value) or not all(self._usm):
            return value
        return value.get_array() if self._usm else arrays.asnumpy(value)
