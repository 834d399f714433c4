"""The frequencies of a spectrum's elements, and their order."""

import operator

import numpy as np
from numpy.typing import DTypeLike

from dpkernels.core.placement import placed
from dpkernels.functions import creation
from dpkernels.functions.arranging import roll
from dpkernels.functions.elementwise.catalogue import Operand, astype, where
from dpkernels.functions.elementwise.op import fixed
from dpkernels.functions.reductions import reduced_axes
from dpkernels.runtime import arrays
from dpkernels.runtime.devices import DeviceLike
from dpkernels.runtime.geometry import Array, Axes

_frequency = fixed(
    lambda k, n, first_negative, d: where(k < first_negative, k, k - n) / n / d, "fftfreq"
)


def _frequencies(name: str, n: int, d: Operand, dtype: DTypeLike, device: DeviceLike) -> Array:
    dtype = arrays.checked_dtype(np.float32 if dtype is None else dtype)
    if operator.index(n) < 1 or dtype.kind != "f":
        raise ValueError(
            f"{name}: expected a positive length and a float type, got {n} and {dtype}"
        )
    count, first_negative = (n // 2 + 1, n) if name == "rfftfreq" else (n, (n + 1) // 2)
    place = creation.place_for(device, d)
    return astype(
        _frequency(creation.iota(int(count), place), int(n), int(first_negative), d), dtype
    )


def fftfreq(
    n: int, /, d: Operand = 1.0, *, dtype: DTypeLike = None, device: DeviceLike = None
) -> Array:
    """The frequencies of `fft` for n samples that are `d` apart, by default in float32."""
    return _frequencies("fftfreq", n, d, dtype, device)


def rfftfreq(
    n: int, /, d: Operand = 1.0, *, dtype: DTypeLike = None, device: DeviceLike = None
) -> Array:
    """As `fftfreq`, for `rfft`."""
    return _frequencies("rfftfreq", n, d, dtype, device)


def _shifted(name: str, x: Array, axes: Axes | None, sign: int) -> Array:
    axes = reduced_axes(name, x, axes)
    return roll(x, [sign * (x.shape[n] // 2) for n in axes], axes)


@placed("x")
def fftshift(x: Array, /, axes: Axes | None = None) -> Array:
    """Move the frequency 0 to the middle of the axes, or by default of all axes."""
    return _shifted("fftshift", x, axes, 1)


@placed("x")
def ifftshift(x: Array, /, axes: Axes | None = None) -> Array:
    """The inverse of `fftshift`."""
    return _shifted("ifftshift", x, axes, -1)
