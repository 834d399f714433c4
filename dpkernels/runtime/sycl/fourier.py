"""Fourier transforms on the CPU."""

import ctypes
import functools
import math
import weakref
from collections.abc import Callable
from ctypes import c_int, c_int64, c_void_p

from dpkernels.runtime.backend import Fourier, Transformer
from dpkernels.runtime.geometry import Shape, c_strides
from dpkernels.runtime.sycl.mkl import routine

# From mkl_dfti.h.
_TRANSFORMS, _HALF_STORAGE, _PLACEMENT, _INPUT_STRIDES, _INPUT_DISTANCE = 7, 10, 11, 12, 14
_COMPLEX, _REAL, _AS_COMPLEX, _APART = 32, 33, 39, 44


def _expect_success(status: int) -> None:
    if status:
        text = ctypes.string_at(routine("DftiErrorMessage", c_int64)(status)).decode()
        raise (MemoryError if status == 1 else RuntimeError)(f"a Fourier transform failed: {text}")


def _integers(values: Shape) -> ctypes.Array:
    return (c_int64 * len(values))(*values)


class _Descriptor:
    def __init__(self, transform: Fourier) -> None:
        (dtype, count, sizes, inverse), self.handle = transform, c_void_p()
        is_real, address = dtype.kind == "f", ctypes.byref(self.handle)
        create = f"DftiCreateDescriptor_{'s' if dtype.char in 'fF' else 'd'}_"
        create, given = (
            (create + "md", (len(sizes), _integers(sizes))) if sizes[1:] else (create + "1d", sizes)
        )
        function = routine(create, c_void_p, c_int, *(c_int64, c_void_p)[: len(given)])
        _expect_success(function(address, _REAL if is_real else _COMPLEX, *given))
        weakref.finalize(self, routine("DftiFreeDescriptor", c_void_p), address).atexit = False
        settings: dict[int, object] = {_PLACEMENT: _APART, _TRANSFORMS: count}
        settings |= {_HALF_STORAGE: _AS_COMPLEX} if is_real else {}
        shapes = sizes, (*sizes[:-1], sizes[-1] // 2 + 1) if is_real else sizes
        for side, shape in enumerate(shapes[::-1] if inverse else shapes):
            settings[_INPUT_STRIDES + side] = _integers((0, *c_strides(shape)))
            settings[_INPUT_DISTANCE + side] = math.prod(shape)
        for setting in settings.items():
            _expect_success(
                routine("DftiSetValue", c_void_p, c_int, c_void_p)(self.handle, *setting)
            )
        _expect_success(routine("DftiCommitDescriptor", c_void_p)(self.handle))


_described = functools.lru_cache(maxsize=32)(_Descriptor)


def transformer(transform: Fourier, wait: Callable[[], None]) -> Transformer:
    descriptor, name = _described(transform), "Backward" if transform.inverse else "Forward"
    compute = routine(f"DftiCompute{name}", c_void_p, c_void_p, c_void_p)

    def run(source: int, target: int, scratch: int) -> None:
        wait()
        _expect_success(compute(descriptor.handle, source, target))

    return Transformer(run)
