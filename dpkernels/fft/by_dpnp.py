"""Transforms on Intel's GPUs and on Windows, from the one kind that every dpnp computes there:
complex, along the last axis."""

import functools

from dpkernels.functions.arranging import along, moveaxis
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import astype, conj
from dpkernels.functions.shapes import concatenate
from dpkernels.functions.views import reshape
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array, Shape


def _along_last(x: Array) -> Array:
    rows = reshape(catalogue.contiguous(x), (-1, x.shape[-1]))
    return reshape(arrays.by_library("fft.fft", rows.shape, rows.dtype, rows), x.shape)


def _along_each(x: Array, axes: range) -> Array:
    return functools.reduce(lambda y, n: moveaxis(_along_last(moveaxis(y, n, -1)), -1, n), axes, x)


def transformed(x: Array, count: int, sizes: Shape, inverse: bool, is_real: bool) -> Array:
    """The inverse is the conjugate of the conjugate's transform."""
    x, length = reshape(x, (count, *sizes[:-1], -1)), sizes[-1]
    leading = range(1, len(sizes))
    if not inverse:
        x = _along_last(astype(x, "D" if x.dtype.char in "dD" else "F"))
        return catalogue.contiguous(
            _along_each(along(x, -1, slice(length // 2 + 1)) if is_real else x, leading)
        )
    x = _along_each(conj(x), leading)
    if is_real:
        x = concatenate([x, conj(along(x, -1, slice((length - 1) // 2, 0, -1)))], -1)
    return (catalogue.real if is_real else conj)(_along_last(x))
