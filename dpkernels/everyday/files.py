"""Tables of numbers in text files, which NumPy reads and writes on the host."""

import os

import numpy as np

from dpkernels.runtime import arrays
from dpkernels.runtime.devices import DeviceLike
from dpkernels.runtime.geometry import Array


def loadtxt(*given: object, device: DeviceLike = None, **options: object) -> Array:
    """`np.loadtxt`, onto a device."""
    return arrays.asarray(np.loadtxt(*given, **options), device=device)  # type: ignore[call-overload]


def genfromtxt(*given: object, device: DeviceLike = None, **options: object) -> Array:
    """`np.genfromtxt`, onto a device."""
    return arrays.asarray(np.genfromtxt(*given, **options), device=device)  # type: ignore[call-overload]


def savetxt(path: str | os.PathLike, x: Array, *given: object, **options: object) -> None:
    """`np.savetxt`, from a device."""
    np.savetxt(path, arrays.asnumpy(x), *given, **options)  # type: ignore[arg-type]
