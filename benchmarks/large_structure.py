"""The time and all the memory of MACE's step: `python -m benchmarks.large_structure CELLS...`, for
cubes of silicon that are so many cells wide."""

import re
import sys
import time
from pathlib import Path

import dpkernels as dk
from benchmarks import workloads
from dpkernels.atomistic import MACECalculator


def held_at_most() -> int:
    """On CUDA, all that CuPy's pool has taken. On a CPU, the process's peak."""
    if dk.default_device().target == "ptx":
        return sys.modules["cupy"].get_default_memory_pool().total_bytes()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main() -> None:
    calculator = MACECalculator("build/mace/mpa.model")
    calculator.get_forces(workloads.silicon([2, 2, 2]))
    before = held_at_most()
    print("| Atoms | Seconds a step | µs an atom | kB an atom |")
    for cells in sorted(map(int, sys.argv[1:])):
        atoms = workloads.silicon([cells] * 3)
        calculator.get_forces(atoms)
        atoms.rattle(0.001)
        start = time.perf_counter()
        calculator.get_forces(atoms)
        seconds, count = time.perf_counter() - start, len(atoms)
        each = (held_at_most() - before) / count / 1e3
        print(
            f"| {count:,} | {seconds:.3g} | {1e6 * seconds / count:.3g} | {each:.3g} |", flush=True
        )


if __name__ == "__main__":
    main()
