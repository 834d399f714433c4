"""Argument checks that the O(3) layers share."""

import numpy as np

from dpkernels.o3.algebra.irreps import Irreps
from dpkernels.runtime.geometry import Array

_PRECISIONS = ({np.dtype("f4")}, {np.dtype("f8")})


def expect_one_precision(caller: str, **named: Array | None) -> None:
    dtypes = {name: array.dtype for name, array in named.items() if array is not None}
    if set(dtypes.values()) not in _PRECISIONS:
        listed = ", ".join(f"{name} is {dtype}" for name, dtype in dtypes.items())
        raise TypeError(f"{caller}: expected all float32 or all float64, but {listed}")


def expect_features(caller: str, name: str, array: Array | None, irreps: Irreps) -> None:
    if array is None or array.shape[-1:] != (irreps.dim,):
        got = None if array is None else f"shape {array.shape}"
        raise ValueError(
            f"{caller}: the last axis of {name} must hold {irreps}, {irreps.dim} values; got {got}"
        )


def leading_axes(caller: str, *operands: Array) -> tuple[int, ...]:
    """All but the last, broadcast together."""
    try:
        return np.broadcast_shapes(*(each.shape[:-1] for each in operands))
    except ValueError:
        shapes = [each.shape for each in operands]
        raise ValueError(
            f"{caller}: the leading axes of the shapes {shapes} do not broadcast"
        ) from None
