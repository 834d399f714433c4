"""Relax a structure, or run molecular dynamics at constant energy, with SevenNet.

python examples/simulate.py build/sevennet/sevennet-0.pth [STRUCTURE] [--relax] [--steps 200]
"""

import argparse
import sys
from pathlib import Path

import ase.io
import numpy as np
from ase import units
from ase.build import bulk
from ase.md import VelocityVerlet
from ase.optimize import LBFGS
from matplotlib.figure import Figure
from rich.progress import track

from dpkernels.atomistic import SevenNetCalculator


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="`make weights` fetches SevenNet's")
    parser.add_argument(
        "structure", nargs="?", help="any file that ASE reads; by default, rattled rock salt"
    )
    parser.add_argument("--relax", action="store_true", help="minimise the energy instead")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--fmax", type=float, default=0.02, help="where relaxing stops, in eV/A")
    parser.add_argument("--temperature", type=float, default=600, help="at the start, in K")
    parser.add_argument("--timestep", type=float, default=1, help="in fs")
    parser.add_argument("--output", type=Path, default=Path("simulation"), help="a folder")
    return parser.parse_args()


def read_structure(path):
    if path is None:
        atoms = bulk("NaCl", "rocksalt", a=5.64, cubic=True).repeat(2)
        atoms.rattle(0.05, seed=0)
        return atoms
    try:
        return ase.io.read(path)
    except Exception as error:  # each of ASE's readers fails in its own way
        sys.exit(f"ASE cannot read {path}: {type(error).__name__}: {error}")


def start_run(atoms, options):
    if options.relax:
        atoms.set_momenta(np.zeros((len(atoms), 3)))
        return LBFGS(atoms, logfile=None).irun(options.fmax, options.steps)
    spread = np.sqrt(atoms.get_masses() * units.kB * options.temperature)[:, None]
    momenta = spread * np.random.default_rng(0).standard_normal((len(atoms), 3))
    atoms.set_momenta(momenta - momenta.mean(0))
    return VelocityVerlet(atoms, options.timestep * units.fs).irun(options.steps)


def main(options):
    atoms = read_structure(options.structure)
    atoms.calc = SevenNetCalculator(options.checkpoint)
    atoms.get_forces()  # any refusal comes before an earlier trajectory is replaced
    options.output.mkdir(parents=True, exist_ok=True)
    energies = []
    with ase.io.Trajectory(options.output / "trajectory.traj", "w", atoms) as trajectory:
        for _ in track(
            start_run(atoms, options),
            "Relaxing" if options.relax else "Dynamics",
            options.steps + 1,
        ):
            energies.append((atoms.get_potential_energy(), atoms.get_total_energy()))
            trajectory.write()
    potential, total = 1e3 * (np.array(energies) - energies[0]).T / len(atoms)
    figure = Figure(layout="constrained")
    axes = figure.add_subplot(
        xlabel="step", ylabel="change, meV per atom", title=atoms.get_chemical_formula()
    )
    axes.plot(potential, label="potential energy")
    if options.relax:
        largest = np.linalg.norm(atoms.get_forces(), axis=1).max()
        outcome = "converged" if largest <= options.fmax else "not converged"
        print(
            f"{outcome}: the energy fell by {-potential[-1]:.2f} meV per atom; "
            f"the largest force is {largest:.3f} eV/A"
        )
    else:
        axes.plot(total, label="total energy")
        print(
            f"the total energy stayed within {np.ptp(total):.4f} meV per atom, "
            f"while the potential energy moved by {np.ptp(potential):.2f}"
        )
    axes.legend()
    figure.savefig(options.output / "energy.png")
    print(f"wrote trajectory.traj and energy.png in {options.output}")


if __name__ == "__main__":
    try:
        main(parse_options())
    except (ValueError, OSError) as error:
        sys.exit(str(error))
