"""The functions of CUDA's driver that CuPy does not wrap."""

import ctypes
import functools
import sys
from collections.abc import Callable
from ctypes import byref, c_void_p

from cupy.cuda import driver


@functools.cache
def _function(name: str) -> Callable[..., int]:
    return getattr(ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"), name)


def call(name: str, *arguments: object) -> None:
    """Python's integers are passed as words."""
    words = (c_void_p(each) if type(each) is int else each for each in arguments)
    driver.check_status(_function(name)(*words))


def created(name: str, *arguments: object) -> int:
    """The handle that a function returns through its first argument."""
    call(name, byref(handle := c_void_p()), *arguments)
    return handle.value or 0
