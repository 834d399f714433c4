"""Fourier transforms by cuFFT itself, on a program's own scratch memory."""

import ctypes
import functools
import importlib
import sys
import threading
import weakref
from collections.abc import Callable
from ctypes import c_int, c_int64, c_size_t, c_void_p

from dpkernels.runtime.backend import Fourier, Transformer
from dpkernels.runtime.cuda.nodes import as_run

_TYPES = {"C2C": 0x29, "R2C": 0x2A, "C2R": 0x2C, "Z2Z": 0x69, "D2Z": 0x6A, "Z2D": 0x6C}
_KINDS = {"F": ("C2C", "C2C"), "f": ("R2C", "C2R"), "D": ("Z2Z", "Z2Z"), "d": ("D2Z", "Z2D")}
_ALLOCATION_FAILED = 2


@functools.cache
def _routine(name: str, *parameters: type) -> Callable[..., int]:
    major = importlib.import_module("cupy.cuda.cufft").getVersion() // 1000  # which loads it
    library = f"cufft64_{major}.dll" if sys.platform == "win32" else f"libcufft.so.{major}"
    return ctypes.CFUNCTYPE(c_int, *parameters)((name, ctypes.CDLL(library)))


def _expect_success(status: int) -> None:
    if status:
        error = MemoryError if status == _ALLOCATION_FAILED else RuntimeError
        raise error(f"cuFFT refused a Fourier transform, with status {status}")


class _Plan:
    def __init__(self, transform: Fourier, card: int) -> None:
        (dtype, count, sizes, inverse), handle, room = transform, c_int(), c_size_t()
        _expect_success(_routine("cufftCreate", c_void_p)(ctypes.byref(handle)))
        self.handle, self.kind, self.lock = handle, _KINDS[dtype.char][inverse], threading.Lock()
        weakref.finalize(self, _routine("cufftDestroy", c_int), handle).atexit = False
        layout = c_void_p, c_int64, c_int64
        make = _routine(
            "cufftMakePlanMany64",
            c_int,
            c_int,
            c_void_p,
            *layout,
            *layout,
            c_int,
            c_int64,
            c_void_p,
        )
        shape, in_c_order = (len(sizes), (c_int64 * len(sizes))(*sizes)), (None, 1, 0) * 2
        _expect_success(
            _routine("cufftSetAutoAllocation", c_int, c_int)(handle, 0)
            or make(handle, *shape, *in_c_order, _TYPES[self.kind], count, ctypes.byref(room))
        )
        self.room = room.value


_planned = functools.lru_cache(maxsize=32)(_Plan)


def transformer(transform: Fourier, card: int) -> Transformer:
    plan = _planned(transform, card)
    sign = [1 if transform.inverse else -1] * (transform.dtype.kind == "c")
    execute = _routine(f"cufftExec{plan.kind}", c_int, c_void_p, c_void_p, *[c_int] * len(sign))
    set_stream, set_scratch = (
        _routine(f"cufftSet{x}", c_int, c_void_p) for x in ("Stream", "WorkArea")
    )

    def submit(stream: int, source: int, target: int, scratch: int) -> None:
        with plan.lock:
            _expect_success(
                set_stream(plan.handle, stream)
                or (plan.room and set_scratch(plan.handle, scratch))
                or execute(plan.handle, source, target, *sign)
            )

    return Transformer(as_run(submit), plan.room, needs_alignment=True)
