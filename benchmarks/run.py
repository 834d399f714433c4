"""Time our ops beside their peers in one run: `make bench`, or `python -m benchmarks.run --help`.

Every contender has a process of its own, and they take turns. Their results are compared too.
"""

import argparse
import json
import math
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

import _dpkernels_loader
import dpkernels as dk
from benchmarks import cases, ours, report
from benchmarks.cases import Case, Entry

_ROUNDS = 3
_SMALL = {
    "size": 64,
    "rows": 100,
    "bags": 8,
    "batch": 8,
    "nodes": 8,
    "repeats": [1, 1, 1],
    "structures": 2,
    "length": 64,
    "steps": 70,
}


class Process:
    def __init__(self, python: str, side: str) -> None:
        command = [
            python,
            "-W",
            "ignore",
            "-m",
            "benchmarks.contender",
            "peers" if side == "peers" else "ours",
        ]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def ask(self, *request: Any) -> Any:
        assert self._process.stdin is not None and self._process.stdout is not None
        print(json.dumps(request), file=self._process.stdin, flush=True)
        reply = json.loads(self._process.stdout.readline() or '{"error": "its process ended"}')
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply["value"]

    def close(self) -> None:
        self._process.communicate()


class Arena:
    def __init__(self, pythons: dict[str, str]) -> None:
        self._pythons = pythons
        self._idle: dict[str, list[Process]] = {side: [] for side in pythons}

    def close(self) -> None:
        for processes in self._idle.values():
            while processes:
                processes.pop().close()

    def _enter(self, entry: Entry) -> Process:
        idle = self._idle[entry.side]
        return idle.pop() if idle else Process(self._pythons[entry.side], entry.side)

    def measure(self, case: Case) -> dict[str, Any]:
        entries = [Entry("dpkernels", "ours", case.function, case.parameters)]
        entries += [entry for entry in case.others if self._pythons[entry.side]]
        if case.memory:  # a peak must come from this case alone, with the kernels already cached
            warming = self._enter(entries[0])
            warming.ask("prepare", case.function, case.parameters)
            warming.close()
            self.close()
        running, records = [], []
        for entry in entries:
            process, record = (
                self._enter(entry),
                {"label": entry.label, "side": entry.side, "target": entry.target},
            )
            records.append(record)
            try:
                record.update(
                    process.ask("prepare", entry.function, entry.parameters), seconds=math.inf
                )
                running.append((entry, process, record))
            except RuntimeError as error:
                record["error"] = str(error)
                process.close()
        for _ in range(_ROUNDS):
            for _, process, record in running:
                time.sleep(0.05)  # the last contender's threads stop spinning
                record["seconds"] = min(record["seconds"], process.ask("time"))
        wanted = records[0].get("sample")
        for entry, process, record in running:
            sample = record.pop("sample")
            if entry.same_result and sample and wanted:
                record["difference"] = float(
                    np.abs(np.subtract(sample, wanted)).max() / np.abs(wanted).max()
                )
                record["differs"] = not record["difference"] <= case.tolerance
            if case.memory:
                record.update(process.ask("memory"))
            process.ask("release")
            self._idle[entry.side].append(process)
        return {"name": case.name, "parameters": case.parameters, "contenders": records}


def once(listed: list[Case]) -> None:
    """Our side of each case, on small inputs."""
    for case in listed:
        others = [entry for entry in case.others if entry.side == "ours"]
        for each in (case, *others):
            small = {name: _SMALL.get(name, value) for name, value in each.parameters.items()}
            if "scale" in small:
                small["scale"] = min(small["scale"], 64)
            getattr(ours, each.function)(**small)()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", default="", help="a Python with the peers installed")
    parser.add_argument("--current", default="", help="a Python with dpkernels on the current dpnp")
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    parser.add_argument("--json", type=Path, default=Path("build/benchmark.json"))
    parser.add_argument(
        "--once", action="store_true", help="only run our side once on small inputs, for a bundle"
    )
    options, device = parser.parse_args(), dk.default_device()
    listed = (
        cases.on_gpu()
        if device.tuning == "gpu"
        else cases.on_cpu(_dpkernels_loader.vector_unit() == "skx")
    )
    listed = [case for case in listed if re.search(options.only, case.name)]
    if options.once:
        once(listed)
        return 0
    arena = Arena({"ours": sys.executable, "peers": options.peers, "current": options.current})
    results: dict[str, Any] = {
        "device": f"{device.name} ({device.filter_string})",
        "command": sys.argv[1:],
        "cases": [],
    }
    options.json.parent.mkdir(parents=True, exist_ok=True)
    print(f"{results['device']}\n{report.HEADER}", flush=True)
    for case in listed:
        results["cases"].append(arena.measure(case))
        print(report.rows(results["cases"][-1]), flush=True)
        options.json.write_text(json.dumps(results, indent=1))
    arena.close()
    print(report.summary(results["cases"]))
    return int(
        any(report.failed(record) for case in results["cases"] for record in case["contenders"])
    )


if __name__ == "__main__":
    sys.exit(main())
