"""The SPIR-V that the tests have left in the kernel cache, and its validation."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from dpkernels import compiler, settings


class Compiled(NamedTuple):
    name: str
    code: bytes
    float64: bool
    sums: int = 0


def cached(*targets: str) -> list[Compiled]:
    found = {}
    for path in sorted(settings.cache_folder().glob("*.kernel")):
        line, _, code = path.read_bytes().partition(b"\n")
        header = json.loads(line)
        if header.get("compiler") == compiler.fingerprint() and header["target"] in targets:
            found[code] = Compiled(header["kernel"], code, header["facts"]["uses_float64"])
    if not found:
        raise SystemExit("the cache has no kernels of this compiler: run `make test` first")
    return list(found.values())


def validate(validator: Sequence[str]) -> bool:
    def complaint(kernel: Compiled) -> str:
        command = [*validator, "--target-env", "spv1.2", "-"]
        done = subprocess.run(command, input=kernel.code, capture_output=True, check=False)
        return f"{kernel.name}: {done.stderr.decode()}" if done.returncode else ""

    kernels = cached("spirv", "spirv-host")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        complaints = list(filter(None, pool.map(complaint, kernels)))
    print(*complaints, f"{len(kernels) - len(complaints)} of {len(kernels)} are valid SPIR-V 1.2")
    return not complaints


if __name__ == "__main__":
    sys.exit(not validate(sys.argv[1:]))
