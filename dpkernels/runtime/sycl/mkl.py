"""The host's routines of the oneMKL that dpnp has loaded, without dpnp's 300 us a call."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable

_LIBRARIES = ("libmkl_intel_ilp64.so.2", "libmkl_intel_ilp64.so.3")  # pinned, and current
ROW_MAJOR, COLUMN_MAJOR = 101, 102
PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}


@functools.cache
def library() -> ctypes.CDLL | None:
    for name in _LIBRARIES if hasattr(os, "RTLD_NOLOAD") else ():
        with contextlib.suppress(OSError):
            return ctypes.CDLL(name, os.RTLD_NOLOAD)
    return None


@functools.cache
def routine(name: str, *parameters: type) -> Callable[..., int]:
    return ctypes.CFUNCTYPE(ctypes.c_int64, *parameters)((name, library()))  # type: ignore[arg-type]
