"""The public transforms: their axes, lengths, types and scales."""

import math
from collections.abc import Sequence

from dpkernels.core.placement import placed
from dpkernels.fft import ops
from dpkernels.functions.arranging import along, moveaxis, pad
from dpkernels.functions.elementwise.catalogue import astype, conj, copy, multiply
from dpkernels.functions.reductions import inexact_type
from dpkernels.functions.views import checked_axes, integers
from dpkernels.language import promotion
from dpkernels.plumbing.choices import choice
from dpkernels.runtime.geometry import Array, Shape

Sizes = Sequence[int] | None
Norm = str | None
_NORMS = ("backward", "ortho", "forward")


def _listed(n: int | None) -> Sizes:
    return None if n is None else (n,)


def _axes_and_sizes(
    name: str, x: Array, s: Sizes, axes: Sizes, is_half: bool = False
) -> tuple[Shape, Shape]:
    """A size of -1 stands for the array's own."""
    axes = range(-(x.ndim if s is None else len(s)), 0) if axes is None else axes
    axes = checked_axes(name, axes, x.ndim)
    sizes = [x.shape[n] for n in axes]
    if s is not None and len(s) != len(axes):
        raise ValueError(f"{name}: s and axes differ in length: {s} and {axes}")
    if s is not None:
        takes_own = name[-1] in "2n"
        sizes = [own if size == -1 and takes_own else size for size, own in zip(integers(s), sizes)]
    elif is_half and sizes:
        sizes[-1] = 2 * (sizes[-1] - 1)
    if min(sizes, default=1) < 1 or ("rfft" in name and not axes):
        raise ValueError(f"{name}: a transform needs at least one point, got the sizes {sizes}")
    return axes, tuple(sizes)


def _resized(x: Array, axes: Shape, sizes: Shape) -> Array:
    """With those axes last."""
    x = moveaxis(x, axes, range(-len(axes), 0))
    for axis, size in enumerate(sizes, -len(sizes)):
        x = along(x, axis, slice(size)) if size < x.shape[axis] else x
    lacking = [(0, size - own) for size, own in zip(sizes[::-1], x.shape[::-1])][::-1]
    is_short = any(count for _, count in lacking)
    return pad(x, [(0, 0)] * (x.ndim - len(sizes)) + lacking) if is_short else x


def _finished(name: str, x: Array, axes: Shape, sizes: Shape, norm: Norm, inverse: bool) -> Array:
    power = _NORMS.index(choice(name, "norm", "backward" if norm is None else norm, _NORMS)) / 2
    scale = math.prod(sizes) ** -(1 - power if inverse else power)
    return moveaxis(x if scale == 1 else multiply(x, scale), range(-len(axes), 0), axes)


def _over_earlier_axes(x: Array, rank: int, inverse: bool) -> Array:
    """Those of the last `rank` that one call of the vendor's cannot take."""
    for axis in range(-rank, -ops.MOST_AXES):
        x = moveaxis(ops.of_complex(moveaxis(x, axis, -1), 1, inverse), -1, axis)
    return x


def _as_complex(x: Array) -> Array:
    return astype(x, ops.complex_type(inexact_type(x)))


def _complex(name: str, x: Array, s: Sizes, axes: Sizes, norm: Norm, inverse: bool) -> Array:
    axes, sizes = _axes_and_sizes(name, x, s, axes)
    x = _over_earlier_axes(_resized(_as_complex(x), axes, sizes), len(axes), inverse)
    x = ops.of_complex(x, min(len(axes), ops.MOST_AXES), inverse) if axes else copy(x)
    return _finished(name, x, axes, sizes, norm, inverse)


def _from_real(name: str, x: Array, s: Sizes, axes: Sizes, norm: Norm) -> Array:
    if x.dtype.kind == "c":
        raise TypeError(f"{name}: expected a real array, got {x.dtype}; use fft, or its real part")
    axes, sizes = _axes_and_sizes(name, x, s, axes)
    x = _resized(astype(x, promotion.working(inexact_type(x))), axes, sizes)
    x = _over_earlier_axes(ops.of_real(x, min(len(axes), ops.MOST_AXES)), len(axes), False)
    return _finished(name, x, axes, sizes, norm, name == "ihfft")


def _to_real(name: str, x: Array, s: Sizes, axes: Sizes, norm: Norm) -> Array:
    axes, sizes = _axes_and_sizes(name, x, s, axes, is_half=True)
    x = _resized(_as_complex(x), axes, (*sizes[:-1], sizes[-1] // 2 + 1))
    x = ops.to_real(
        _over_earlier_axes(x, len(axes), True), min(len(axes), ops.MOST_AXES), sizes[-1]
    )
    return _finished(name, x, axes, sizes, norm, name != "hfft")


@placed("x")
def fft(x: Array, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The discrete Fourier transform along an axis, which is first cut or padded to `n`."""
    return _complex("fft", x, _listed(n), (axis,), norm, False)


@placed("x")
def ifft(x: Array, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The inverse of `fft`."""
    return _complex("ifft", x, _listed(n), (axis,), norm, True)


@placed("x")
def fft2(x: Array, /, s: Sizes = None, axes: Sizes = (-2, -1), norm: Norm = "backward") -> Array:
    """`fftn`, by default over the last two axes."""
    return _complex("fft2", x, s, axes, norm, False)


@placed("x")
def ifft2(x: Array, /, s: Sizes = None, axes: Sizes = (-2, -1), norm: Norm = "backward") -> Array:
    """The inverse of `fft2`."""
    return _complex("ifft2", x, s, axes, norm, True)


@placed("x")
def fftn(x: Array, /, s: Sizes = None, axes: Sizes = None, norm: Norm = "backward") -> Array:
    """`fft` over several axes: by default over all, or over the last `len(s)`."""
    return _complex("fftn", x, s, axes, norm, False)


@placed("x")
def ifftn(x: Array, /, s: Sizes = None, axes: Sizes = None, norm: Norm = "backward") -> Array:
    """The inverse of `fftn`."""
    return _complex("ifftn", x, s, axes, norm, True)


@placed("x")
def rfft(x: Array, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """`fft` of a real array, without the negative frequencies."""
    return _from_real("rfft", x, _listed(n), (axis,), norm)


@placed("x")
def irfft(x: Array, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The inverse of `rfft`. An odd length must be given as `n`."""
    return _to_real("irfft", x, _listed(n), (axis,), norm)


@placed("x")
def rfft2(x: Array, /, s: Sizes = None, axes: Sizes = (-2, -1), norm: Norm = "backward") -> Array:
    """`rfftn`, by default over the last two axes."""
    return _from_real("rfft2", x, s, axes, norm)


@placed("x")
def irfft2(x: Array, /, s: Sizes = None, axes: Sizes = (-2, -1), norm: Norm = "backward") -> Array:
    """The inverse of `rfft2`."""
    return _to_real("irfft2", x, s, axes, norm)


@placed("x")
def rfftn(x: Array, /, s: Sizes = None, axes: Sizes = None, norm: Norm = "backward") -> Array:
    """`fftn` of a real array, without the negative frequencies of the last of the axes."""
    return _from_real("rfftn", x, s, axes, norm)


@placed("x")
def irfftn(x: Array, /, s: Sizes = None, axes: Sizes = None, norm: Norm = "backward") -> Array:
    """The inverse of `rfftn`. An odd length must be given in `s`."""
    return _to_real("irfftn", x, s, axes, norm)


@placed("x")
def hfft(x: Array, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The real spectrum of a Hermitian signal, given by its first half."""
    return _to_real("hfft", conj(_as_complex(x)), _listed(n), (axis,), norm)


@placed("x")
def ihfft(x: Array, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The inverse of `hfft`."""
    return conj(_from_real("ihfft", x, _listed(n), (axis,), norm))
