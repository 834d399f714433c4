"""Kernels' fault records. They lie in the host's memory, so looking at them waits for nothing."""

import atexit
import ctypes
import functools
from collections.abc import Callable

import cupy
from cupy.cuda import runtime

from dpkernels.runtime.backend import Report


class Records:
    """Those of one card: one for each kernel's place in its source."""

    def __init__(self, card: int, wait: Callable[[], object]) -> None:
        self._card, self._wait = card, wait
        self._records: dict[Report, ctypes.Array] = {}

    def of(self, report: Report, length: int) -> ctypes.Array:
        if not self._records:
            self._look_after_cupys_reads()
            atexit.register(self.raise_any)
            atexit.register(self._wait)
        if report not in self._records:
            start = runtime.hostAlloc(8 * length, runtime.hostAllocMapped)
            ctypes.memset(start, 0, 8 * length)
            self._records = {**self._records, report: (ctypes.c_int64 * length).from_address(start)}
        return self._records[report]

    def raise_any(self) -> None:
        for report, record in self._records.items():
            if record[0]:
                self._wait()
                words = record[:]
                for each in self._records.values():  # later faults follow from the first
                    ctypes.memset(each, 0, ctypes.sizeof(each))
                report(words)

    def _look_after_cupys_reads(self) -> None:
        get = cupy.ndarray.get

        @functools.wraps(get)
        def checked_get(array: cupy.ndarray, *arguments: object, **keywords: object) -> object:
            host = get(array, *arguments, **keywords)
            if array.data.device_id == self._card:
                self.raise_any()
            return host

        cupy.ndarray.get = checked_get
