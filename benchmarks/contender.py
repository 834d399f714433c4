"""A process that prepares one call at a time and times it: `python -m benchmarks.contender
SIDE`."""

import ctypes
import importlib
import json
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

_SAMPLED_VALUES = 4096
_SECONDS_PER_ROUND = 0.25
_SECONDS_PER_BURST = 0.02
_LONGEST_CYCLE = 20  # seconds; the slow peers search for neighbours at every step anyway


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


class Contender:
    def __init__(self, side: str) -> None:
        self.side: Any = importlib.import_module(f"benchmarks.{side}")
        self.call: Any = None

    def release(self) -> None:
        self.call = None

    def prepare(self, function: str, parameters: dict[str, Any]) -> dict[str, Any]:
        self.call = getattr(self.side, function)(**parameters)
        start = time.perf_counter()
        result = self.call()
        self.side.synchronize()
        first_call = time.perf_counter() - start
        if result is None:
            return {"first_call": first_call, "sample": None}
        flat = result.reshape(-1)
        sample = self.side.to_host(flat[:: max(len(flat) // _SAMPLED_VALUES, 1) | 1])
        return {"first_call": first_call, "sample": np.asarray(sample, float).tolist()}

    def _burst(self, calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            self.call()
        self.side.synchronize()
        return (time.perf_counter() - start) / calls

    def time(self) -> float:
        """The best time per call over bursts of back-to-back calls; or, where calls differ, the
        mean over their cycle."""
        end = time.perf_counter() + _SECONDS_PER_ROUND
        best = self._burst(1)
        if cycle := getattr(self.call, "cycle", None):
            is_slow = self.side.__name__.endswith("peers") and best * cycle > _LONGEST_CYCLE
            return self._burst(cycle // 10 if is_slow else cycle)
        while time.perf_counter() < end:
            best = min(best, self._burst(max(int(_SECONDS_PER_BURST / best), 1)))
        return best

    def memory(self) -> dict[str, int]:
        """The process's peak, and how far one call, with nothing pooled, rises above its start.
        On CUDA, the second is the device's memory. Only Linux lets a peak be reset."""
        if sys.platform != "linux":
            return {}
        peak = _resident("VmHWM")
        if cupy := sys.modules.get("cupy"):
            pool = cupy.get_default_memory_pool()
            pool.free_all_blocks()
            before = pool.total_bytes()
            self.call()
            return {"peak": peak, "extra": pool.total_bytes() - before}
        if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            self.call()
            return {"peak": peak, "extra": torch.cuda.max_memory_allocated() - before}
        if sycl := sys.modules.get("dpkernels.runtime.sycl.backend"):
            sycl.memory_pool.clear()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = _resident("VmRSS")
        self.call()
        return {"peak": peak, "extra": _resident("VmHWM") - before}


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    contender = Contender(sys.argv[1])
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            reply = {"value": getattr(contender, method)(*arguments)}
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
