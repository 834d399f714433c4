"""Relax structures, or run molecular dynamics on them, with MACE or SevenNet.

python examples/simulate.py build/sevennet/sevennet-0.pth [STRUCTURES] [--relax] [--steps 200]
"""

import argparse
import itertools
import math
import sys
from pathlib import Path

import ase.io
import numpy as np
from ase import units
from ase.build import bulk
from ase.calculators.singlepoint import SinglePointCalculator
from matplotlib.figure import Figure
from rich.progress import track

from dpkernels.atomistic import PotentialCalculator, dynamics, load_potential, relax
from helpers.materials.structures import read_structures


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
        "structures", nargs="?", help="any file that ASE reads; by default, rattled rock salt"
    )
    parser.add_argument("--head", help="MACE's head or SevenNet's modality")
    parser.add_argument("--relax", action="store_true", help="minimise the energy instead")
    parser.add_argument("--cell", action="store_true", help="relax the cells too")
    parser.add_argument("--steps", type=at_least(0, int), default=200)
    parser.add_argument("--fmax", type=at_least(0), default=0.02, help="ends relaxing, in eV/A")
    parser.add_argument("--temperature", type=at_least(0), default=600, help="at the start, in K")
    parser.add_argument("--timestep", type=float, default=1, help="in fs")
    parser.add_argument("--friction", type=at_least(0), help="per fs; it holds the temperature")
    parser.add_argument("--every", type=at_least(1, int), default=1, help="steps between frames")
    parser.add_argument("--output", type=user_path, default=Path("simulation"), help="a folder")
    options = parser.parse_args()
    if (options.friction is not None) if options.relax else options.cell:
        parser.error("--cell goes with --relax, and --friction without it")
    return options


def rock_salt():
    atoms = bulk("NaCl", "rocksalt", a=5.64, cubic=True).repeat(2)
    atoms.rattle(0.05, seed=0)
    return atoms


def run_relaxation(calculator, structures, options, axes):
    found = relax(calculator, structures, options.fmax, options.steps, options.cell)
    falls = {}
    for number, (atoms, start) in enumerate(zip(found, calculator.evaluate(structures, "report"))):
        name = f"{number} {atoms.get_chemical_formula()}"
        if "error" in atoms.info:
            print(f"{name} failed: {atoms.info['error']}")
            continue
        falls[number] = 1e3 * (start["energy"] - atoms.get_potential_energy()) / len(atoms)
        print(
            f"{name} {'converged' if atoms.info['converged'] else 'not converged'}: the energy "
            f"fell by {falls[number]:.2f} meV per atom; the largest force is "
            f"{np.linalg.norm(atoms.get_forces(), axis=1).max():.3f} eV/A"
        )
    if not falls:
        raise ValueError("no structure could be relaxed")
    options.output.mkdir(parents=True, exist_ok=True)
    with ase.io.Trajectory(options.output / "trajectory.traj", "w") as trajectory:
        for atoms in found:
            trajectory.write(atoms)
    axes.set(xlabel="structure", ylabel="fall in energy, meV per atom")
    axes.plot(list(falls), list(falls.values()), "o")


def run_dynamics(calculator, structures, options, axes):
    rng = np.random.default_rng(0)
    for number, (atoms, results) in enumerate(zip(structures, calculator.evaluate(structures))):
        spread = np.sqrt(atoms.get_masses() * units.kB * options.temperature)[:, None]
        momenta = spread * rng.standard_normal((len(atoms), 3))
        atoms.set_momenta(momenta - momenta.mean(0))
        atoms.info.update(structure=number, step=0)
        atoms.calc = SinglePointCalculator(atoms, **results)
    bath = () if options.friction is None else (options.temperature, options.friction / units.fs)
    timestep, energies, steps = options.timestep * units.fs, [], []
    frames = dynamics(calculator, structures, options.steps, timestep, options.every, *bath)
    options.output.mkdir(parents=True, exist_ok=True)  # any refusal has come by now
    with ase.io.Trajectory(options.output / "trajectory.traj", "w") as trajectory:
        count = 1 + math.ceil(options.steps / options.every)
        for frame in track(itertools.chain([structures], frames), "Dynamics", count):
            steps.append(frame[0].info["step"])
            energies.append([(x.get_potential_energy(), x.get_total_energy()) for x in frame])
            for atoms in frame:
                trajectory.write(atoms)
    potential, total = 1e3 * (np.array(energies) - energies[0]).T / [[len(x)] for x in structures]
    for number, atoms in enumerate(structures):
        print(
            f"{number} {atoms.get_chemical_formula()}: the total energy stayed within "
            f"{np.ptp(total[number]):.4f} meV per atom, while the potential energy moved by "
            f"{np.ptp(potential[number]):.2f}"
        )
    axes.set(xlabel="step", ylabel="change, meV per atom")
    lines = axes.plot(steps, potential.T, "C0")[0], axes.plot(steps, total.T, "C1")[0]
    axes.legend(lines, ["potential energy", "total energy"])


def main(options):
    structures = read_structures(options.structures) if options.structures else [rock_salt()]
    calculator = PotentialCalculator(load_potential(options.checkpoint, output=options.head))
    figure, run = Figure(layout="constrained"), run_relaxation if options.relax else run_dynamics
    run(calculator, structures, options, figure.add_subplot())
    figure.savefig(options.output / "energy.png")
    print(f"wrote trajectory.traj and energy.png in {options.output}")


if __name__ == "__main__":
    try:
        main(parse_options())
    except (ValueError, OSError, RuntimeError) as error:
        sys.exit(str(error))
