"""Keeping what the CPU's driver builds, as loading that takes a twentieth of the time."""

import contextlib
import ctypes
import functools
import hashlib
import os
from ctypes import byref, c_char_p, c_size_t, c_void_p
from pathlib import Path

import dpctl

from dpkernels.errors import CompileError
from dpkernels.runtime.backend import BuildCache
from dpkernels.runtime.sycl import commands
from dpkernels.runtime.sycl.opencl import Driver, Handle, fact, library, native

_BINARY_SIZES, _BINARIES, _BUILD_LOG = 0x1165, 0x1166, 0x1183
_CONSTRUCTOR = "_ZN4sycl3_V16kernelC1EP10_cl_kernelRKNS0_7contextE"
_KERNEL_BYTES = 64  # room for a sycl::kernel, which is one shared pointer


def _extracted(program: Handle) -> bytes:
    binary = ctypes.create_string_buffer(fact("clGetProgramInfo", program, _BINARY_SIZES))
    filled = fact("clGetProgramInfo", program, _BINARIES, ctypes.addressof(binary))
    return binary.raw if filled else b""


def _program(driver: Driver, context: c_void_p, code: bytes, is_spirv: bool) -> Handle:
    cl, size = library(), c_size_t(len(code))
    if is_spirv:
        program = cl.clCreateProgramWithIL(context, code, size, None)
    else:
        given = map(byref, (driver.device, size, c_char_p(code)))
        program = cl.clCreateProgramWithBinary(context, 1, *given, None, None)
    if cl.clBuildProgram(program, 0, None, None, None, None):
        log = ctypes.create_string_buffer(1 << 16)
        cl.clGetProgramBuildInfo(program, driver.device, _BUILD_LOG, c_size_t(len(log)), log, None)
        cl.clReleaseProgram(program)
        raise CompileError(log.value.decode(errors="replace").strip() or "it gives no reason")
    return program


@functools.cache
def _machine(driver: str) -> str:
    """All that decides the driver's code: machines may share a cache."""
    lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    processor = [line for line in lines if line.startswith(("cpu family", "model", "flags"))]
    options = sorted(pair for pair in os.environ.items() if pair[0].startswith("CL_CONFIG_"))
    return repr((driver, processor, options))


def built(driver: Driver, code: bytes, cache: BuildCache) -> Handle:
    key = f"{_machine(driver.version)} {hashlib.sha256(code).hexdigest()}"
    if binary := cache.get(key):
        with contextlib.suppress(CompileError):
            return _program(driver, driver.context, binary, False)
    program = _program(driver, driver.context, code, True)
    if not (binary := _extracted(program)):
        return program
    cache.put(key, binary)
    library().clReleaseProgram(program)  # built from SPIR-V, it holds 2 MB of the driver's compiler
    return _program(driver, driver.context, binary, False)


def for_sycl(
    driver: Driver, program: Handle, symbol: bytes, queue: dpctl.SyclQueue
) -> commands.Built:
    """The same machine code as a sycl::kernel. dpctl itself takes only SPIR-V."""
    cl, context = library(), queue.sycl_context.addressof_ref()
    own = _program(driver, native("context", context), _extracted(program), False)
    found = cl.clCreateKernel(own, symbol, None)
    kernel = commands.c_function("_Znwm", c_void_p, c_size_t)(_KERNEL_BYTES)  # C++'s `new`
    commands.c_function(_CONSTRUCTOR, None, *[c_void_p] * 3)(kernel, found, context)
    cl.clReleaseProgram(own)
    cl.clReleaseKernel(found)
    return commands.Built(kernel, functools.partial(commands.delete_kernel, kernel))
