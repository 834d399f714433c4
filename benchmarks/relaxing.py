"""Relax many crystals, cells too, with SevenNet-0: `python -m benchmarks.relaxing --help`."""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np
from ase import Atoms

from benchmarks import workloads

CHECKPOINT, FMAX, STEPS = "build/sevennet/sevennet-0.pth", 0.05, 500


def _timed(call: Callable[[], list[float]], count: int) -> dict:
    start = time.perf_counter()
    energies = call()
    return {"seconds": (time.perf_counter() - start) / count, "energies": energies}


def ours(crystals: list[Atoms]) -> dict[str, dict]:
    from dpkernels.atomistic import SevenNetCalculator, relax

    def relaxed() -> list[float]:
        found = relax(calculator, crystals, FMAX, STEPS, cell=True, progress=False)
        assert all(atoms.info["converged"] for atoms in found)
        return [atoms.get_potential_energy() for atoms in found]

    relax(SevenNetCalculator(CHECKPOINT), crystals, steps=1, cell=True, progress=False)  # compiles
    calculator = SevenNetCalculator(CHECKPOINT)
    return {name: _timed(relaxed, len(crystals)) for name in ("relax", "relax, traced before")}


def in_ase(crystals: list[Atoms]) -> dict[str, dict]:
    """Each crystal is relaxed twice and timed the second time, so no tracing counts against it."""
    from ase.filters import FrechetCellFilter
    from ase.optimize import LBFGS

    from dpkernels.atomistic import SevenNetCalculator

    calculator, runs = SevenNetCalculator(CHECKPOINT), []

    def relaxed(atoms: Atoms) -> list[float]:
        atoms.calc = calculator
        LBFGS(FrechetCellFilter(atoms), logfile=None).run(FMAX, STEPS)
        return [atoms.get_potential_energy()]

    for atoms in crystals:
        relaxed(atoms.copy())
        runs.append(_timed(lambda atoms=atoms: relaxed(atoms.copy()), len(crystals)))
    energies = [run["energies"][0] for run in runs]
    return {"ASE's LBFGS": {"seconds": sum(run["seconds"] for run in runs), "energies": energies}}


def in_torchsim(crystals: list[Atoms], optimizer: str) -> dict[str, dict]:
    import torch
    import torch_sim as ts
    from sevenn.torchsim import SevenNetModel

    model = SevenNetModel(CHECKPOINT, device="cuda" if torch.cuda.is_available() else "cpu")
    atoms_at_once = 4000 if torch.cuda.is_available() else 400

    def relaxed(structures: list[Atoms]) -> list[float]:
        return ts.optimize(
            structures,
            model,
            optimizer=ts.Optimizer[optimizer],
            convergence_fn=ts.generate_force_convergence_fn(FMAX, include_cell_forces=True),
            max_steps=STEPS,
            autobatcher=ts.InFlightAutoBatcher(
                model, memory_scales_with="n_atoms", max_memory_scaler=atoms_at_once
            ),
            cell_filter=ts.CellFilter.frechet,
        ).energy.tolist()

    relaxed(crystals[:2])
    return {f"TorchSim's {optimizer}": _timed(lambda: relaxed(crystals), len(crystals))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--crystals", type=int, default=100)
    parser.add_argument(
        "--in-ase", type=int, help="how many of them the loop takes; by default all"
    )
    parser.add_argument("--torchsim", help="a Python with TorchSim and sevenn")
    parser.add_argument("--optimizer", default="lbfgs", help="TorchSim's")
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    crystals = workloads.unrelaxed_crystals(options.crystals)
    if options.as_peer:
        print(json.dumps(in_torchsim(crystals, options.optimizer)))
        return
    found = ours(crystals) | in_ase(crystals[: options.in_ase])
    if options.torchsim:
        command = [
            options.torchsim,
            "-W",
            "ignore",
            "-m",
            __spec__.name,
            *sys.argv[1:],
            "--as-peer",
        ]
        found |= json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
    print("| | Crystals | ms a crystal | Ratio | Median energy above ours, meV an atom |")
    for name, each in found.items():
        pairs = zip(each["energies"], found["relax"]["energies"], crystals)
        above = np.median([1e3 * (theirs - own) / len(atoms) for theirs, own, atoms in pairs] or 0)
        ratio, count = each["seconds"] / found["relax"]["seconds"], len(each["energies"])
        print(f"| {name} | {count} | {1e3 * each['seconds']:.3g} | {ratio:.3g} | {above:.2f} |")


if __name__ == "__main__":
    main()
