"""Submission through dpctl's C interface, which takes a view's pointer and releases the GIL."""

import contextlib
import ctypes
import operator
import struct
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import dpctl

from dpkernels.errors import CompileError
from dpkernels.plumbing.interrupts import uninterrupted
from dpkernels.runtime.backend import Command, Run, play
from dpkernels.runtime.geometry import Shape

_ARGUMENT_KINDS = {"q": 6, "Q": 7, "f": 8, "d": 9, "P": 10}  # DPCTLKernelArgType
_COMPLETE = 3  # DPCTLSyclEventStatusType
_FOR_THE_REASON = "set DPCTL_VERBOSITY=error to see its reason"

_library = ctypes.CDLL(str(min(Path(dpctl.__file__).parent.glob("*DPCTLSyclInterface.[sd]*"))))


def c_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, _library))


_submit = c_function(
    "DPCTLQueue_SubmitNDRange",
    c_void_p,
    *(c_void_p, c_void_p, c_void_p, c_void_p, c_size_t),
    *(c_void_p, c_void_p, c_size_t, c_void_p, c_size_t),
)
_memcpy = c_function("DPCTLQueue_Memcpy", c_void_p, c_void_p, c_void_p, c_void_p, c_size_t)
_memset = c_function("DPCTLQueue_Memset", c_void_p, c_void_p, c_void_p, ctypes.c_uint8, c_size_t)
capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_wait = c_function("DPCTLEvent_Wait", None, c_void_p)
_delete = c_function("DPCTLEvent_Delete", None, c_void_p)
_wait_for_queue = c_function("DPCTLQueue_Wait", None, c_void_p)
_status = c_function("DPCTLEvent_GetCommandExecutionStatus", c_int, c_void_p)
_build = c_function(
    "DPCTLKernelBundle_CreateFromSpirv", c_void_p, c_void_p, c_void_p, c_char_p, c_size_t, c_char_p
)
_kernel_in = c_function("DPCTLKernelBundle_GetKernel", c_void_p, c_void_p, c_char_p)
_delete_bundle = c_function("DPCTLKernelBundle_Delete", None, c_void_p)
delete_kernel = c_function("DPCTLKernel_Delete", None, c_void_p)
largest_group = c_function("DPCTLKernel_GetWorkGroupSize", c_size_t, c_void_p)


class _Thread(threading.local):
    replaying = False  # each launch then follows the last command, and the host does not wait
    last_event = 0  # of that replay, until it is waited for


_thread = _Thread()


class Built(NamedTuple):
    handle: int
    free: Callable[[], object]


def built(queue: dpctl.SyclQueue, code: bytes, symbol: str, options: str) -> Built:
    context, hardware = queue.sycl_context.addressof_ref(), queue.sycl_device.addressof_ref()
    bundle = _build(context, hardware, code, len(code), options.encode())
    if not bundle or not (kernel := _kernel_in(bundle, symbol.encode())):
        raise CompileError(_FOR_THE_REASON)
    return Built(kernel, lambda: (delete_kernel(kernel), _delete_bundle(bundle)))


def _finish(event: int) -> None:
    """dpctl's wait hides every failure, so ask afterwards how the command ended."""
    _wait(event)
    status = _status(event)
    _delete(event)
    if status != _COMPLETE:
        raise RuntimeError(
            "the device did not finish its work, as after a GPU's reset, so its arrays cannot be "
            f"trusted; {_FOR_THE_REASON}"
        )


def catch_up() -> None:
    """Wait for the commands of a replay, before the host itself touches their memory."""
    if event := _thread.last_event:
        _thread.last_event = 0
        _finish(event)


@contextlib.contextmanager
def in_order() -> Iterator[None]:
    """Each command follows the one before it, and the host waits only at the end."""
    with uninterrupted():
        before, _thread.replaying = _thread.replaying, True
        try:
            yield
        finally:
            _thread.replaying = before
            catch_up()


def play_in_order(calls: Sequence[Command], *values: object) -> None:
    if _thread.replaying:
        play(calls, values)
    else:
        with in_order():
            play(calls, values)


def _run(action: str, queue: int, start: Callable[..., int | None], *arguments: object) -> None:
    """Start a command and wait for it, even if Ctrl-C comes between the two."""
    try:
        if (event := start(*arguments)) and _thread.replaying:
            _delete(_thread.last_event)
            _thread.last_event = event
        elif event:
            _finish(event)
    except BaseException:
        _wait_for_queue(queue)
        raise
    if not event:
        raise RuntimeError(f"the SYCL runtime refused {action}; {_FOR_THE_REASON}")


def copy_bytes(queue: int, destination: int, source: int, count: int) -> None:
    if count:
        catch_up()
        _run("a copy", queue, _memcpy, queue, destination, source, count)


def fill_bytes(queue: int, destination: int, byte: int, count: int) -> None:
    if count:
        catch_up()
        _run("a fill", queue, _memset, queue, destination, byte, count)


class _Block(threading.local):
    """The range, the group size and the values; then dpctl's list of arguments, in which pointers
    stand as themselves and values by their address; then the event that the launch follows."""

    def __init__(self, values: int, pointers: int) -> None:
        self.words = (ctypes.c_uint64 * (7 + 2 * values + pointers))()
        self.start = start = ctypes.addressof(self.words)
        self.words[6 + values + pointers : -1] = [start + 8 * (6 + n) for n in range(values)]


class Launcher:
    def __init__(
        self, kernel: Built, value_formats: str, pointers: int, largest_group: int
    ) -> None:
        self._kernel, self._formats, self._pointers = kernel.handle, value_formats, pointers
        self.largest_group = largest_group
        slots = "".join("f4x" if code == "f" else code for code in value_formats)
        self._fixed = struct.Struct(f"=6Q{slots}")
        self._pack = struct.Struct(f"={self._fixed.size}s{pointers}Q").pack_into
        codes = "P" * pointers + value_formats
        self._kinds = (c_int * len(codes))(*(_ARGUMENT_KINDS[code] for code in codes))
        self._block = _Block(len(value_formats), pointers)
        weakref.finalize(self, kernel.free).atexit = False

    def bind(
        self,
        device: Any,
        values: Sequence[float],
        holes: Shape,
        groups: Shape,
        size: Shape,
        is_small: bool,
    ) -> Run:
        rank, kinds, pack, block = len(size), self._kinds, self._pack, self._block
        unused, pointers, count = (1,) * (3 - rank), self._pointers, len(kinds)
        fixed = self._fixed.pack(*map(operator.mul, groups, size), *unused, *size, *unused, *values)
        places = [(self._formats[hole], 8 * (6 + hole)) for hole in holes]
        queue, listed = device.handle, len(fixed)
        last = listed + 8 * count

        def run(*given: float) -> None:
            device.synchronize()
            words, start = block.words, block.start
            pack(words, 0, fixed, *given[:pointers])
            for (code, offset), number in zip(places, given[pointers:]):
                struct.pack_into(code, words, offset, number)
            earlier = words[-1] = _thread.last_event
            _run(
                "a launch", queue, _submit, self._kernel, queue, start + listed, kinds, count,
                start, start + 24, rank, start + last, bool(earlier),
            )  # fmt: skip

        return run
