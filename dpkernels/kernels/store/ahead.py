"""Compiling all the kernels of a traced function at once.

While it is traced, a kernel that is not in the cache is noted and a stand-in takes its place. No
program is made of such a trace: the kernels are compiled side by side, and it is traced again.
"""

import os
from collections.abc import Callable
from typing import TypeVar

from dpkernels.errors import KernelUnavailableError
from dpkernels.kernels.store import lookup
from dpkernels.runtime import modes

T = TypeVar("T")
_KERNELS_PER_PROCESS = 8  # a compiler takes about as long to start as these to compile
_MOST_PROCESSES = 8


def with_kernels_together(lower: Callable[..., T], *arguments: object) -> T:
    """For a function that only records launches."""

    def unless_missing() -> T:
        result = lower(*arguments)
        if modes.current().missing:
            raise KernelUnavailableError("some kernels are yet to be compiled")
        return result

    is_inside = modes.current().missing is not None
    return lower(*arguments) if is_inside else with_parallel_compiles(unless_missing)


def with_parallel_compiles(compiled: Callable[..., T], *arguments: object) -> T:
    """Call a `dk.jit` function that may be traced several times over."""
    if not lookup.can_compile():
        return compiled(*arguments)
    tried: set[str] = set()
    while True:
        missing: dict[str, Callable[..., object]] = {}
        try:
            with modes.changed(missing=missing):
                return compiled(*arguments)
        except Exception:
            if not missing:
                raise
        if not tried.isdisjoint(missing):  # the cache does not keep them
            return compiled(*arguments)
        tried.update(missing)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        processes = min(len(missing) // _KERNELS_PER_PROCESS, cores or 1, _MOST_PROCESSES)
        lookup.compile_together(list(missing.values()), max(processes, 1))
