"""Submission through dpctl's C interface, which takes a view's pointer and releases the GIL."""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from ctypes import c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import dpctl

from dpkernels.runtime.interface import Shape

_ARGUMENT_KINDS = {"q": 6, "Q": 7, "f": 8, "d": 9, "P": 10}  # DPCTLKernelArgType

_library = ctypes.CDLL(str(min(Path(dpctl.__file__).parent.glob("*DPCTLSyclInterface.[sd]*"))))


def _function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, _library))


_submit = _function(
    "DPCTLQueue_SubmitNDRange",
    c_void_p,
    *(c_void_p, c_void_p, c_void_p, c_void_p, c_size_t),
    *(c_void_p, c_void_p, c_size_t, c_void_p, c_size_t),
)
_memcpy = _function("DPCTLQueue_Memcpy", c_void_p, c_void_p, c_void_p, c_void_p, c_size_t)
_memset = _function("DPCTLQueue_Memset", c_void_p, c_void_p, c_void_p, ctypes.c_uint8, c_size_t)
_wait = _function("DPCTLEvent_Wait", None, c_void_p)
_delete = _function("DPCTLEvent_Delete", None, c_void_p)
_wait_for_queue = _function("DPCTLQueue_Wait", None, c_void_p)


def _run(action: str, queue: int, start: Callable[..., int | None], *arguments: object) -> None:
    """Start a command and wait for it, even if Ctrl-C comes between the two."""
    try:
        if event := start(*arguments):
            _wait(event)
    except BaseException:
        _wait_for_queue(queue)
        raise
    if not event:
        raise RuntimeError(
            f"the SYCL runtime refused {action}; set DPCTL_VERBOSITY=error to see its reason"
        )
    _delete(event)


def copy_bytes(queue: int, destination: int, source: int, count: int) -> None:
    if count:
        _run("a copy", queue, _memcpy, queue, destination, source, count)


def clear_bytes(queue: int, destination: int, count: int) -> None:
    if count:
        _run("a fill", queue, _memset, queue, destination, 0, count)


class Launcher:
    """One built kernel with a reusable argument block.

    The block holds the range, the group size, the values and then dpctl's argument list, in which
    pointers stand as themselves and values by their address. One `pack_into` fills all that varies.
    """

    def __init__(self, kernel: Any, value_formats: str, pointers: int) -> None:
        self._kernel = kernel
        self._handle = kernel.addressof_ref()
        self._count = pointers + len(value_formats)
        slots = "".join("f4x" if code == "f" else code for code in value_formats)
        self._pack = struct.Struct(f"=6Q{slots}{pointers}Q").pack_into
        self._values = len(value_formats)
        codes = "P" * pointers + value_formats
        self._kinds = (c_int * self._count)(*(_ARGUMENT_KINDS[code] for code in codes))
        self._per_thread = threading.local()

    def _new_block(self) -> tuple[ctypes.Array[ctypes.c_uint64], int]:
        block = (ctypes.c_uint64 * (6 + self._values + self._count))()
        start = ctypes.addressof(block)
        block[6 + self._count :] = [start + 8 * (6 + n) for n in range(self._values)]
        self._per_thread.block = block, start
        return block, start

    def __call__(
        self, queue: int, values: Sequence[Any], pointers: Sequence[int], groups: Shape, size: Shape
    ) -> None:
        rank = len(size)
        unused = (1,) * (3 - rank)
        extent = [count * members for count, members in zip(groups, size)]
        block, start = getattr(self._per_thread, "block", None) or self._new_block()
        self._pack(block, 0, *extent, *unused, *size, *unused, *values, *pointers)
        _run(
            "a launch", queue, _submit, self._handle, queue, start + 8 * (6 + self._values),
            self._kinds, self._count, start, start + 24, rank, None, 0,
        )  # fmt: skip
