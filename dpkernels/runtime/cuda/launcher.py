"""Launching PTX through the driver, with the arguments packed beforehand."""

import ctypes
import itertools
import math
import re
import struct
import threading
from collections.abc import Sequence
from typing import Any

import cupy
from cupy.cuda import driver, get_current_stream, runtime

from dpkernels.runtime.backend import Run
from dpkernels.runtime.cuda.nodes import building
from dpkernels.runtime.geometry import Shape

_LIST_BYTES, ARGUMENT_BYTES = 40, 4096
_END, _BUFFER, _BUFFER_SIZE = range(3)  # CU_LAUNCH_PARAM_*


class _Block(threading.local):
    """cuLaunchKernel's list of extras, the size of the arguments, and the arguments."""

    def __init__(self) -> None:
        runtime.memGetInfo()  # gives a new thread its context, which the driver does not
        self.words = (ctypes.c_uint64 * ((_LIST_BYTES + 8 + ARGUMENT_BYTES) // 8))()
        self.start = start = ctypes.addressof(self.words)
        self.words[:5] = [_BUFFER, start + _LIST_BYTES + 8, _BUFFER_SIZE, start + _LIST_BYTES, _END]


class Launcher:
    _block: _Block | None = None

    def __init__(self, code: bytes, symbol: str, value_formats: str, pointers: int) -> None:
        Launcher._block = Launcher._block or _Block()
        self._module = cupy.cuda.Module()
        self._module.load(code + b"\0")
        self._function = self._module.get_function(symbol)
        self._handle = self._function.ptr
        pool = re.search(rb"\.extern \.shared .* pool_of_(\d+)", code)
        self._pooled = int(pool[1]) if pool else 0
        if pool:
            most = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.funcSetAttribute(self._handle, most, self._pooled)
        attribute = driver.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
        self.largest_group = driver.funcGetAttribute(attribute, self._handle)
        self._formats, self._pointers = value_formats, pointers
        self._fixed = struct.Struct(value_formats)
        self._pack = struct.Struct(f"Q{pointers}Q{self._fixed.size}s").pack_into

    def bind(
        self,
        device: Any,
        values: Sequence[float],
        holes: Shape,
        groups: Shape,
        size: Shape,
        is_small: bool,
    ) -> Run:
        fixed, pointers, pack, block = (
            self._fixed.pack(*values),
            self._pointers,
            self._pack,
            self._block,
        )
        formats = self._formats
        length, launch = 8 * pointers + len(fixed), driver.launchKernel
        runs = [
            [hole for _, hole in run]
            for _, run in itertools.groupby(
                enumerate(holes), lambda x: (x[1] - x[0], formats[x[1]])
            )
        ]
        start = _LIST_BYTES + 8 + 8 * pointers
        places = [
            (
                struct.Struct(formats[run[0]] * len(run)).pack_into,
                start + struct.calcsize(f"{formats[: run[0]]}0{formats[run[0]]}"),
                slice(at := pointers + holes.index(run[0]), at + len(run)),
            )
            for run in runs
        ]
        # Only the grid's x axis is long, and a block's z axis is short: the kernel unfolds both.
        grid, x, y = math.prod(groups), size[-1], math.prod(size[:-1])
        assert block is not None

        def run(*given: float) -> None:
            words = block.words
            pack(words, _LIST_BYTES, length, *given[:pointers], fixed)
            for put, offset, numbers in places:
                put(words, offset, *given[numbers])
            if building.chain is None:
                stream = get_current_stream().ptr
                launch(self._handle, grid, 1, 1, x, y, 1, self._pooled, stream, 0, block.start)
            else:
                building.chain.launch(self._handle, grid, x, y, self._pooled, block.start)

        return device.on_own_card(run)
