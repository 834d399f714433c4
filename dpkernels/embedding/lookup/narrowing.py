"""Giving indices and offsets a type that may be too small for them."""

import numpy as np

from dpkernels.core.registry import custom_op
from dpkernels.core.rules import keeps_leading_axes
from dpkernels.functions.elementwise.catalogue import astype, contiguous
from dpkernels.functions.indexing.limits import expect_between
from dpkernels.runtime.geometry import Array


@custom_op("dk::_without_wrapping", prepared=True)
def without_wrapping(values: Array, dtype: np.dtype, error: type, message: str) -> Array:
    limits, values = np.iinfo(dtype), contiguous(values)
    low = limits.min if values.dtype.kind == "i" else 0
    expect_between(values, low, min(limits.max, 2**63 - 1), error, message)
    return astype(values, dtype, copy=True)


without_wrapping.register_reference(lambda values, dtype, error, message: values.astype(dtype))
without_wrapping.register_samples(
    lambda: [(np.array([3, -1, 7]), np.dtype("i4"), ValueError, "{at}")]
)
keeps_leading_axes(without_wrapping)
