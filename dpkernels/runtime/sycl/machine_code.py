"""Keeping what the CPU's driver builds, as loading that takes a twentieth of the time."""

import contextlib
import ctypes
import functools
import hashlib
import os
from ctypes import byref, c_char_p, c_size_t
from pathlib import Path

from dpkernels.errors import CompileError
from dpkernels.runtime.backend import BuildCache
from dpkernels.runtime.sycl.opencl import Driver, Handle, fact, library

_BINARY_SIZES, _BINARIES, _BUILD_LOG = 0x1165, 0x1166, 0x1183


def _extracted(program: Handle) -> bytes:
    binary = ctypes.create_string_buffer(fact("clGetProgramInfo", program, _BINARY_SIZES))
    filled = fact("clGetProgramInfo", program, _BINARIES, ctypes.addressof(binary))
    return binary.raw if filled else b""


def _program(driver: Driver, code: bytes, is_spirv: bool) -> Handle:
    cl, size = library(), c_size_t(len(code))
    if is_spirv:
        program = cl.clCreateProgramWithIL(driver.context, code, size, None)
    else:
        given = map(byref, (driver.device, size, c_char_p(code)))
        program = cl.clCreateProgramWithBinary(driver.context, 1, *given, None, None)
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
            return _program(driver, binary, False)
    cache.put(key, _extracted(program := _program(driver, code, True)))
    return program
