"""Unscaled transforms over an array's last 1 to 3 axes, and their gradients.

The transform's matrix is symmetric, so each op's gradient is a transform too. Every column of a
real signal's spectrum stands for two, but for the first and, if the length is even, the last.
"""

import math

import numpy as np

from dpkernels.core.registry import custom_op
from dpkernels.core.rules import declare_linear, keeps_leading_axes
from dpkernels.fft import by_dpnp
from dpkernels.functions.creation import iota
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import astype, conj, contiguous, where
from dpkernels.functions.elementwise.op import fixed
from dpkernels.functions.views import reshape
from dpkernels.kernels.arguments import Integers
from dpkernels.kernels.kernel import builtin_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Memory
from dpkernels.runtime import arrays
from dpkernels.runtime.backend import Fourier
from dpkernels.runtime.geometry import Array, Shape
from dpkernels.runtime.programs.recording import perform
from dpkernels.runtime.programs.steps import Step

MOST_AXES = 3


def complex_type(dtype: np.dtype) -> np.dtype:
    return np.result_type(dtype, np.complex64)


def _transformed(x: Array, sizes: Shape, inverse: bool, shape: Shape, dtype: np.dtype) -> Array:
    """`x` is the transform's own to spoil if the result is real."""
    device, signal = arrays.device_of(x), dtype if inverse else x.dtype
    count, sizes = math.prod(shape[: -len(sizes)]), tuple(size for size in sizes if size > 1)
    if not count:
        return arrays.allocate(shape, dtype, device)
    if (found := device.transformer(Fourier(signal, count, sizes, inverse))) is None:
        return reshape(by_dpnp.transformed(x, count, sizes, inverse, signal.kind == "f"), shape)
    x = catalogue.copy(x) if found.needs_alignment and x.dtype.kind == "f" else contiguous(x)
    out, scratch = arrays.allocate(shape, dtype, device), arrays.empty(found.scratch, "u1", device)
    given, written = list(map(arrays.describe, (x, out, scratch))), [0, 1, 2][dtype.kind == "c" :]
    perform(Step("ifft" if inverse else "fft", device, found.run, given, written))
    return out


@custom_op("dk::_fft", prepared=True)
def of_complex(x: Array, rank: int, inverse: bool) -> Array:
    if math.prod(sizes := x.shape[-rank:]) == 1:
        return catalogue.copy(x)
    return _transformed(x, sizes, inverse, x.shape, x.dtype)


@custom_op("dk::_rfft", prepared=True)
def of_real(x: Array, rank: int) -> Array:
    if x.shape[-1] == 1:
        return of_complex(astype(x, complex_type(x.dtype)), rank, False)
    shape = (*x.shape[:-1], x.shape[-1] // 2 + 1)
    return _transformed(x, x.shape[-rank:], False, shape, complex_type(x.dtype))


@builtin_kernel
def make_hermitian(item: Item, x: Memory, sizes: tuple, step: int) -> None:
    """The columns that are their own mirror images. NumPy ignores the rest of them, and for
    vendors it is undefined."""
    line, column, (planes, rows, width) = item.get_id(0), item.get_id(1) * step, sizes
    stack, plane, row = line // (planes * rows), line // rows % planes, line % rows
    mirror = (stack * planes + (planes - plane) % planes) * rows + (rows - row) % rows
    if line <= mirror:
        here, there = line * width + column, mirror * width + column
        mean = (x[here] + x[there].conjugate()) * 0.5
        x[here] = mean
        x[there] = mean.conjugate()


@custom_op("dk::_irfft", prepared=True)
def to_real(x: Array, rank: int, length: int) -> Array:
    if x.shape[-1] != length // 2 + 1:
        raise ValueError(f"irfft: a spectrum of shape {x.shape} does not fit the length {length}")
    if length == 1:
        return catalogue.real(of_complex(x, rank, True))
    x, shape = catalogue.copy(x), (*x.shape[:-1], length)
    flat, sizes = arrays.describe(x).flat(0, x.size), Integers((1, 1, *x.shape[-rank:])[-3:])
    launch(make_hermitian, (math.prod(shape[:-1]), 2 - length % 2), flat, sizes, length // 2)
    return _transformed(x, shape[-rank:], True, shape, np.finfo(x.dtype).dtype)


_weighted = fixed(
    lambda x, k, length, inner: where((k == 0) | (2 * k == length), conj(x), conj(x) * inner),
    "rfft_gradient",
)


def _mirrored(spectrum: Array, length: int, inner: float) -> Array:
    return _weighted(spectrum, iota(spectrum.shape[-1], arrays.device_of(spectrum)), length, inner)


@of_real.register_vjp
def _of_real_gradient(grad: Array, out: Array, x: Array, rank: int) -> tuple:
    return to_real(_mirrored(grad, x.shape[-1], 0.5), rank, x.shape[-1]), None


to_real.register_vjp(
    lambda grad, out, x, rank, length: (_mirrored(of_real(grad, rank), length, 2.0), None, None)
)
of_complex.register_vjp(
    lambda grad, out, x, rank, inverse: (of_complex(grad, rank, inverse), None, None)
)


@of_complex.register_reference
def _of_complex_reference(x: np.ndarray, rank: int, inverse: bool) -> np.ndarray:
    axes = range(-rank, 0)
    return np.fft.ifftn(x, axes=axes, norm="forward") if inverse else np.fft.fftn(x, axes=axes)


of_real.register_reference(lambda x, rank: np.fft.rfftn(x, axes=range(-rank, 0)))
to_real.register_reference(
    lambda x, rank, length: np.fft.irfftn(
        x, (*x.shape[-rank:-1], length), range(-rank, 0), "forward"
    )
)


def _sample(rng: np.random.Generator) -> np.ndarray:
    return rng.standard_normal((2, 3, 4, 10), np.float32).view(np.complex64)


of_complex.register_samples(lambda rng: [(_sample(rng), 1, False), (_sample(rng), 3, True)])
of_real.register_samples(lambda rng: [(_sample(rng).real, 1), (_sample(rng).real[..., :4], 2)])
to_real.register_samples(lambda rng: [(_sample(rng), 1, 9), (_sample(rng), 3, 8)])
declare_linear(of_complex, of_real, to_real)
for _op in (of_complex, of_real, to_real):
    keeps_leading_axes(_op)
