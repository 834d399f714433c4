"""`dpkernels bundle`."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from dpkernels.kernels.store import bundle
from dpkernels.plumbing.files import user_path


def run(options: argparse.Namespace) -> int:
    program = ["-m", *options.module, *options.script] if options.module else options.script
    if not program:
        raise ValueError("bundle: name a script, or a module with -m")
    folder = user_path(options.output).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    if (folder / bundle.INDEX).exists() and b'"kernels"' not in (
        folder / bundle.INDEX
    ).read_bytes():
        raise ValueError(
            f"bundle: {folder / bundle.INDEX} is not a bundle's index; "
            "remove it or choose another folder"
        )
    environment = {name: value for name, value in os.environ.items() if name != "DPKERNELS_BUNDLE"}
    if options.target == "ptx":
        environment.update(DPKERNELS_DEVICE="cpu,gpu", DPKERNELS_TUNING="gpu")
    with tempfile.TemporaryDirectory(prefix=".recording-", dir=folder) as staging:
        environment[bundle.RECORDING_VARIABLE] = f"{options.target}:{staging}"
        status = subprocess.run([sys.executable, *program], env=environment, check=False).returncode
        count = bundle.assemble(Path(staging), folder)
    print(f"dpkernels: {folder} holds {count} kernels", file=sys.stderr)
    return status if status >= 0 else 128 - status
