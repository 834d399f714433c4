"""Building CUDA graphs node by node.

Capturing a stream would be simpler, but meanwhile any other thread that waited for the device would
fail, and spoil the capture. Only cuBLAS offers no other way.
"""

from __future__ import annotations

import functools
import struct
import sys
import threading
import weakref
from collections.abc import Callable, Sequence

import cupy
from cupy.cuda import runtime

from dpkernels.runtime.backend import Command, play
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
    """Each node follows `after`, and then takes its place."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.after: list[int] = []
        self._graph = 0

    def _add(self, kind: str, *details: object) -> None:
        self._graph = self._graph or driver.created("cuGraphCreate", 0)
        nodes = self.after
        after = (struct.pack(f"{len(nodes)}P", *nodes), len(nodes)) if nodes else (0, 0)
        self.after = [driver.created(f"cuGraphAdd{kind}Node", self._graph, *after, *details)]

    def close(self) -> None:
        if graph := self._graph:
            self._graph, self.after = 0, []
            self.parts.append(_Executable(graph))
            runtime.graphDestroy(graph)

    def launch(self, function: int, grid: int, x: int, y: int, extras: int) -> None:
        self._add("Kernel", struct.pack("P7IPP", function, grid, 1, 1, x, y, 1, 0, 0, extras))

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


def built(
    calls: Sequence[Command], order: Sequence[Sequence[int]], values: Sequence[object]
) -> list[Part]:
    """`order` has the calls that each must follow."""
    ends: list[tuple[int, list[int]]] = []  # each call's last nodes, with their graph's number
    chain = building.chain = Chain()
    try:
        for call, earlier in zip(calls, order):
            now = len(chain.parts)
            found = (node for n in earlier if ends[n][0] == now for node in ends[n][1])
            chain.after = list(dict.fromkeys(found))
            play([call], values)
            ends.append((len(chain.parts), chain.after))
    finally:
        building.chain = None
        chain.close()
    return chain.parts
