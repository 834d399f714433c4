"""Keeping what the CPU's driver builds, as loading that takes a twentieth of the time.

dpctl takes only SPIR-V, so this goes through OpenCL, and through SYCL's C++ names on Linux.
"""

import ctypes
import functools
import hashlib
import os
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path

import dpctl

from dpkernels.runtime.backend import Shelf
from dpkernels.runtime.sycl import commands

_KERNEL_PROGRAM, _BINARY_SIZES, _BINARIES = 0x1194, 0x1165, 0x1166
_SYCL_KERNEL_BYTES = 64  # room for a sycl::kernel, which is one shared pointer
_kernels: list[ctypes.Array] = []


@functools.cache
def _opencl(name: str, result: type, *arguments: type) -> Callable[..., int]:
    return ctypes.CFUNCTYPE(result, *arguments)((name, ctypes.CDLL("libOpenCL.so.1")))


def _handle(kind: str, address: int) -> c_void_p:
    """The OpenCL object inside a sycl::kernel, context or device."""
    name = f"_ZNK4sycl3_V1{len(kind)}{kind}9getNativeEv"
    return c_void_p(commands.c_function(name, c_void_p, c_void_p)(address))


def _fact(function: str, handle: int | c_void_p, what: int, given: int = 0) -> int:
    """One word, or 0 on failure."""
    ask = _opencl(function, c_int, c_void_p, c_uint, c_size_t, c_void_p, c_void_p)
    word = c_size_t(given)
    return 0 if ask(handle, what, ctypes.sizeof(word), byref(word), None) else word.value


def _extracted(kernel: int) -> bytes:
    program = _fact("clGetKernelInfo", _handle("kernel", kernel), _KERNEL_PROGRAM)
    binary = ctypes.create_string_buffer(_fact("clGetProgramInfo", program, _BINARY_SIZES))
    filled = _fact("clGetProgramInfo", program, _BINARIES, ctypes.addressof(binary))
    return binary.raw if filled else b""


def _loaded(queue: dpctl.SyclQueue, binary: bytes, symbol: bytes) -> int | None:
    context = queue.sycl_context.addressof_ref()
    create = _opencl("clCreateProgramWithBinary", c_void_p, c_void_p, c_uint, *[c_void_p] * 5)
    build = _opencl("clBuildProgram", c_int, c_void_p, c_uint, *[c_void_p] * 4)
    find = _opencl("clCreateKernel", c_void_p, c_void_p, c_char_p, c_void_p)
    device = _handle("device", queue.sycl_device.addressof_ref())
    lists = map(byref, (device, c_size_t(len(binary)), c_char_p(binary)))
    program = create(_handle("context", context), 1, *lists, None, None)
    if build(program, 0, None, None, None, None) or not (found := find(program, symbol, None)):
        return None
    construct = "_ZN4sycl3_V16kernelC1EP10_cl_kernelRKNS0_7contextE"
    _kernels.append(kernel := ctypes.create_string_buffer(_SYCL_KERNEL_BYTES))
    commands.c_function(construct, None, *[c_void_p] * 3)(kernel, found, context)
    return ctypes.addressof(kernel)


@functools.cache
def _machine(driver: str) -> str:
    """All that decides the driver's code: machines may share a cache."""
    lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    processor = [line for line in lines if line.startswith(("cpu family", "model", "flags"))]
    options = sorted(pair for pair in os.environ.items() if pair[0].startswith("CL_CONFIG_"))
    return repr((driver, processor, options))


def built(queue: dpctl.SyclQueue, code: bytes, symbol: str, shelf: Shelf) -> int:
    key = f"{_machine(queue.sycl_device.driver_version)} {hashlib.sha256(code).hexdigest()}"
    if (binary := shelf.get(key)) and (kernel := _loaded(queue, binary, symbol.encode())):
        return kernel
    kernel = commands.built(queue, code, symbol, "")
    shelf.put(key, _extracted(kernel))
    return kernel
