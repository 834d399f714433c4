"""Relax a structure, or run molecular dynamics at constant energy, with MACE or SevenNet.

python examples/simulate.py build/sevennet/sevennet-0.pth [STRUCTURE] [--relax] [--steps 200]
"""

import argparse
import math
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
from structures import read_structure

from dpkernels.atomistic import PotentialCalculator, load_potential


def at_least(lowest, kind=float):
    def number(text):
        if not lowest <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be finite and at least {lowest}, got {text}")
        return kind(text)

    return number


def user_path(text):
    return Path(text).expanduser()


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="a model's file, or a name such as 7net-0")
    parser.add_argument(
        "structure", nargs="?", help="any file that ASE reads; by default, rattled rock salt"
    )
    parser.add_argument("--head", help="MACE's head or SevenNet's modality")
    parser.add_argument("--relax", action="store_true", help="minimise the energy instead")
    parser.add_argument("--steps", type=at_least(0, int), default=200)
    parser.add_argument("--fmax", type=at_least(0), default=0.02, help="ends relaxing, in eV/A")
    parser.add_argument("--temperature", type=at_least(0), default=600, help="at the start, in K")
    parser.add_argument("--timestep", type=float, default=1, help="in fs")
    parser.add_argument("--output", type=user_path, default=Path("simulation"), help="a folder")
    return parser.parse_args()


def rock_salt():
    atoms = bulk("NaCl", "rocksalt", a=5.64, cubic=True).repeat(2)
    atoms.rattle(0.05, seed=0)
    return atoms


def start_run(atoms, options):
    if options.relax:
        atoms.set_momenta(np.zeros((len(atoms), 3)))
        return LBFGS(atoms, logfile=None).irun(options.fmax, options.steps)
    spread = np.sqrt(atoms.get_masses() * units.kB * options.temperature)[:, None]
    momenta = spread * np.random.default_rng(0).standard_normal((len(atoms), 3))
    atoms.set_momenta(momenta - momenta.mean(0))
    return VelocityVerlet(atoms, options.timestep * units.fs).irun(options.steps)


def main(options):
    atoms = rock_salt() if options.structure is None else read_structure(options.structure)
    atoms.calc = PotentialCalculator(load_potential(options.checkpoint, output=options.head))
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
