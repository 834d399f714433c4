"""Intel's GPU compiler and drivers, with no GPU. The simulated one computes nothing."""

import collections
import functools
import hashlib
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from benchmarks import cases, run
from dpkernels.compiler.request import Facts
from dpkernels.kernels.kernel import Kernel
from dpkernels.runtime.sycl import intel_gpu
from platforms import debian
from platforms.kernels import Compiled, cached


class Chip(NamedTuple):
    name: str
    code_name: str
    narrowest_sub_group: int
    float64: bool
    simulated_shape: str = ""  # slices x subslices x execution units


CHIPS = [
    Chip("Iris Xe", "tgllp", 8, False, "1x6x16"),
    Chip("Arc A", "dg2", 8, False, "8x4x16"),
    Chip("Arc B", "bmg", 16, True),
    Chip("Data Center Max", "pvc", 16, True),
]


def _spilled(chip: Chip, kernel: Compiled) -> int | None:
    """The bytes that a thread spills, or None if the build fails. Successes are remembered."""
    code, options = intel_gpu.prepared(
        kernel.code, kernel.sums, "level_zero", chip.narrowest_sub_group
    )
    digest = hashlib.sha256(code + options.encode()).hexdigest()
    record = debian.ROOT / "spills" / f"{chip.code_name}-{digest}"
    if not record.exists():
        with tempfile.TemporaryDirectory(dir=debian.FOLDER) as folder:
            (source := Path(folder, "kernel.spv")).write_bytes(code)
            arguments = ["-spirv_input", "-file", source, "-device", chip.code_name]
            command = debian.inside("ocloc", *arguments, "-options", options, "-out_dir", folder)
            if (done := subprocess.run(command, capture_output=True, check=False)).returncode:
                print(f"{kernel.name} fails for {chip.name}: {done.stdout.decode()[-400:]}")
                return None
            size = re.search(rb"spill_size: +(\d+)", next(Path(folder).glob("*.bin")).read_bytes())
        record.parent.mkdir(exist_ok=True)
        record.write_bytes(size[1] if size else b"0")
    return int(record.read_bytes())


def _report(title: str, kernels: list[Compiled]) -> bool:
    built = True
    for chip in CHIPS:
        fit = [kernel for kernel in kernels if chip.float64 or not kernel.float64]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            sizes = list(pool.map(functools.partial(_spilled, chip), fit))
        spills = collections.defaultdict(list)
        for kernel, size in zip(fit, sizes):
            if size:
                spills[kernel.name].append(size)
        print(
            f"{title}, {chip.name}: {len(fit) - sizes.count(None)} of {len(fit)} kernels build, "
            f"and {sum(map(bool, sizes))} spill",
            *(f"  {name}: {sorted(found)} bytes" for name, found in sorted(spills.items())),
            sep="\n",
            flush=True,
        )
        built = built and None not in sizes
    return built


def _of_the_benchmark() -> list[Compiled]:
    found, load = {}, Kernel._build

    def noting(kernel: Kernel, device: object, code: bytes, facts: Facts, pointers: int) -> object:
        found[code] = Compiled(kernel.__name__, code, facts.uses_float64, kernel.options.sums)
        return load(kernel, device, code, facts, pointers)

    with (
        mock.patch.object(Kernel, "_build", noting),
        mock.patch.dict(os.environ, DPKERNELS_DEVICE="cpu", DPKERNELS_TUNING="gpu"),
    ):
        run.once(cases.on_gpu())
    return list(found.values())


def build_the_benchmark() -> bool:
    return _report("Benchmark", _of_the_benchmark())


def build_the_tests() -> bool:
    return _report("Tests", cached("spirv"))


def simulate() -> bool:
    passed = True
    for chip in (each for each in CHIPS if each.simulated_shape):
        print(f"A simulated {chip.name}", flush=True)
        variables = {
            "NEOReadDebugKeys": 1,
            "SetCommandStreamReceiver": 1,
            "UseAubStream": 0,
            "UseBindlessMode": 0,
            "UseExternalAllocatorForSshAndDsh": 0,
            "ProductFamilyOverride": chip.code_name,
            "HardwareInfoOverride": chip.simulated_shape,
            "TESTS_SIMULATED": 1,
        }
        tests = ["tests/platforms/without_float64.py", "tests/platforms/simulated_gpu.py"]
        command = debian.inside(sys.executable, "-m", "pytest", "-q", *tests, variables=variables)
        passed &= not subprocess.run(command, check=False).returncode
    return passed
