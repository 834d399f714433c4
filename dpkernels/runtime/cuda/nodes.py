"""Building CUDA graphs node by node.

Capturing a stream would be simpler, but meanwhile any other thread that waited for the device would
fail, and spoil the capture. Only cuBLAS and cuFFT offer no other way.
"""

from __future__ import annotations

import functools
import struct
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_void_p

import cupy
from cupy.cuda import runtime

from dpkernels.runtime.backend import Command, Run, play
from dpkernels.runtime.cuda import driver

Part = Callable[[int], object]  # submits work to a stream
_ON_THE_DEVICE = 2  # CUmemorytype


class _Building(threading.local):
    chain: Chain | None = None  # takes this thread's work, in place of a stream


building = _Building()


class _Executable:
    def __init__(self, graph: int) -> None:
        self._handle = runtime.graphInstantiate(graph)
        weakref.finalize(self, runtime.graphExecDestroy, self._handle).atexit = False

    def __call__(self, stream: int) -> None:
        runtime.graphLaunch(self._handle, stream)


@functools.cache
def _capturing_stream(card: int) -> cupy.cuda.Stream:
    return cupy.cuda.Stream(non_blocking=True)


class Chain:
    """Each node follows the one before it."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self._graph = self._last = 0

    def _add(self, kind: str, *details: object) -> None:
        self._graph = self._graph or driver.created("cuGraphCreate", 0)
        after = (byref(c_void_p(self._last)), 1) if self._last else (0, 0)
        self._last = driver.created(f"cuGraphAdd{kind}Node", self._graph, *after, *details)

    def close(self) -> None:
        if graph := self._graph:
            self._graph = self._last = 0
            self.parts.append(_Executable(graph))
            runtime.graphDestroy(graph)

    def launch(self, function: int, grid: int, x: int, y: int, pooled: int, extras: int) -> None:
        self._add("Kernel", struct.pack("P7IPP", function, grid, 1, 1, x, y, 1, pooled, 0, extras))

    def fill(self, byte: int, count: int, pointer: int) -> None:
        details = struct.pack("PNIINN", pointer, count, byte, 1, count, 1)
        self._add("Memset", details, cupy.cuda.driver.ctxGetCurrent())

    def copy(self, count: int, destination: int, source: int) -> None:
        ends = [(0, 0, 0, 0, _ON_THE_DEVICE, 0, at, 0, 0, 0, 0) for at in (source, destination)]
        details = struct.pack("25N", *ends[0], *ends[1], count, 1, 1)
        self._add("Memcpy", details, cupy.cuda.driver.ctxGetCurrent())

    def call(self, submit: Part) -> None:
        """A library's work. Beside other threads, it is submitted between two graphs."""
        if len(sys._current_frames()) > 1:
            self.close()
            self.parts.append(submit)
            return
        stream = _capturing_stream(runtime.getDevice()).ptr
        runtime.streamBeginCapture(stream)
        try:
            submit(stream)
        finally:
            captured = runtime.streamEndCapture(stream)
        self._add("ChildGraph", captured)
        runtime.graphDestroy(captured)


def built(calls: Sequence[Command], values: Sequence[object]) -> list[Part]:
    chain = building.chain = Chain()
    try:
        play(calls, values)
    finally:
        building.chain = None
        chain.close()
    return chain.parts


def as_run(submit: Callable[..., None]) -> Run:
    """For a library's `submit(stream, *pointers)`."""

    def run(*pointers: int) -> None:
        if building.chain is None:
            submit(cupy.cuda.get_current_stream().ptr, *pointers)
        else:
            building.chain.call(lambda stream: submit(stream, *pointers))

    return run
