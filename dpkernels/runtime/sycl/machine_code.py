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

from dpkernels.runtime.backend import BuildCache
from dpkernels.runtime.sycl import commands

_BINARY_SIZES, _BINARIES = 0x1165, 0x1166
_SYCL_KERNEL_BYTES = 64  # room for a sycl::kernel, which is one shared pointer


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


def _release(kind: str, handle: int | c_void_p) -> None:
    _opencl(f"clRelease{kind}", c_int, c_void_p)(handle)


def _extracted(program: int) -> bytes:
    binary = ctypes.create_string_buffer(_fact("clGetProgramInfo", program, _BINARY_SIZES))
    filled = _fact("clGetProgramInfo", program, _BINARIES, ctypes.addressof(binary))
    return binary.raw if filled else b""


def _program(queue: dpctl.SyclQueue, code: bytes, is_spirv: bool) -> int:
    context = _handle("context", queue.sycl_context.addressof_ref())
    device = _handle("device", queue.sycl_device.addressof_ref())
    if is_spirv:
        create = _opencl("clCreateProgramWithIL", c_void_p, c_void_p, c_char_p, c_size_t, c_void_p)
        return create(context, code, len(code), None)
    create = _opencl("clCreateProgramWithBinary", c_void_p, c_void_p, c_uint, *[c_void_p] * 5)
    return create(
        context, 1, *map(byref, (device, c_size_t(len(code)), c_char_p(code))), None, None
    )


def _kernel_in(program: int, queue: dpctl.SyclQueue, symbol: str) -> commands.Built | None:
    build = _opencl("clBuildProgram", c_int, c_void_p, c_uint, *[c_void_p] * 4)
    find = _opencl("clCreateKernel", c_void_p, c_void_p, c_char_p, c_void_p)
    if build(program, 0, None, None, None, None) or not (
        found := find(program, symbol.encode(), None)
    ):
        _release("Program", program)
        return None
    # dpctl will delete the sycl::kernel, so it comes from C++'s operator new.
    kernel = commands.c_function("_Znwm", c_void_p, c_size_t)(_SYCL_KERNEL_BYTES)
    construct = "_ZN4sycl3_V16kernelC1EP10_cl_kernelRKNS0_7contextE"
    context = queue.sycl_context.addressof_ref()
    commands.c_function(construct, None, *[c_void_p] * 3)(kernel, found, context)

    def free() -> None:
        commands.delete_kernel(kernel)
        _release("Kernel", found)
        _release("Program", program)  # any sooner, and the driver forgets the handle

    return commands.Built(kernel, free)


@functools.cache
def _machine(driver: str) -> str:
    """All that decides the driver's code: machines may share a cache."""
    lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    processor = [line for line in lines if line.startswith(("cpu family", "model", "flags"))]
    options = sorted(pair for pair in os.environ.items() if pair[0].startswith("CL_CONFIG_"))
    return repr((driver, processor, options))


def built(queue: dpctl.SyclQueue, code: bytes, symbol: str, cache: BuildCache) -> commands.Built:
    key = f"{_machine(queue.sycl_device.driver_version)} {hashlib.sha256(code).hexdigest()}"
    binary = cache.get(key)
    if binary and (kernel := _kernel_in(_program(queue, binary, False), queue, symbol)):
        return kernel
    if (kernel := _kernel_in(program := _program(queue, code, True), queue, symbol)) is None:
        return commands.built(queue, code, symbol, "")  # which can tell why it fails
    cache.put(key, _extracted(program))
    return kernel
