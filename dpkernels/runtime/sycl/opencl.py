"""The CPU's OpenCL driver, called without SYCL, whose scheduler costs more than a small kernel.

Small launches get a context of their own. To that, dpctl's arrays are the host's memory like any
other, so a kernel that remembers an address keeps no array alive.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import dpctl

from dpkernels.runtime.sycl import commands

_EXTENSIONS, _PLATFORM, _SYSTEM_MEMORY = 0x1030, 0x1031, 0x4194  # what can be asked of a device
_IN_THE_CALLING_THREAD = 1 << 31
_RETURN_HANDLES = """
    clCreateContext clCreateCommandQueue clCreateProgramWithIL clCreateProgramWithBinary
    clCreateKernel clGetExtensionFunctionAddressForPlatform
"""


class UnavailableError(Exception):
    """Says why a device's launches go through SYCL."""


class Handle(c_void_p):
    """As a result, ctypes leaves a subclass as it is, so it can be passed on as a pointer."""


@functools.cache
def library(holds_the_gil: bool = False) -> ctypes.CDLL:
    """Its functions declare no parameters, which would double the cost of a call."""
    loaded = (ctypes.PyDLL if holds_the_gil else ctypes.CDLL)("libOpenCL.so.1")
    for name in _RETURN_HANDLES.split():
        getattr(loaded, name).restype = Handle
    return loaded


def fact(function: str, handle: c_void_p, what: int, given: int = 0) -> int:
    """One word, or 0 on failure."""
    word = c_size_t(given)
    failed = getattr(library(), function)(handle, what, c_size_t(8), byref(word), None)
    return 0 if failed else word.value


def native(kind: str, address: int) -> Handle:
    """The driver's object inside a sycl::device or a sycl::context."""
    name = f"_ZNK4sycl3_V1{len(kind)}{kind}9getNativeEv"
    return commands.c_function(name, Handle, c_void_p)(address)


class Driver:
    def __init__(self, hardware: dpctl.SyclDevice) -> None:
        if not hardware.is_cpu or hardware.backend.name != "opencl":
            raise UnavailableError("it is no OpenCL CPU")
        if sys.platform != "linux":
            raise UnavailableError("the direct route exists only on Linux")
        cl, self.version = library(), hardware.driver_version
        self.device = native("device", hardware.addressof_ref())
        names = ctypes.create_string_buffer(1 << 14)
        cl.clGetDeviceInfo(self.device, _EXTENSIONS, c_size_t(len(names)), names, None)
        platform = c_void_p(fact("clGetDeviceInfo", self.device, _PLATFORM))
        setter = cl.clGetExtensionFunctionAddressForPlatform(
            platform, b"clSetKernelArgMemPointerINTEL"
        )
        if b"cl_intel_exec_by_local_thread" not in names.value:
            raise UnavailableError("its driver lacks cl_intel_exec_by_local_thread")
        if not setter or not fact("clGetDeviceInfo", self.device, _SYSTEM_MEMORY):
            raise UnavailableError("its driver cannot use the host's memory")
        self.set_pointer = ctypes.PYFUNCTYPE(c_int)(setter.value)
        self.context = cl.clCreateContext(None, 1, byref(self.device), None, None, None)
        # A small launch holds the GIL, so all threads can share the queue that runs it at once.
        self.inline_queue = cl.clCreateCommandQueue(
            self.context, self.device, c_uint64(_IN_THE_CALLING_THREAD), None
        )
        if not self.context or not self.inline_queue:
            raise UnavailableError("its driver refused a context or a queue")
        os.register_at_fork(after_in_child=self._close)

    def _close(self) -> None:
        """The driver then refuses a launch, which need not ask each time whether it has forked."""
        self.inline_queue.value = None


@functools.cache
def driver_of(hardware: dpctl.SyclDevice) -> Driver | UnavailableError:
    try:
        return Driver(hardware)
    except UnavailableError as reason:
        return reason
