"""A step of dynamics in LAMMPS, beside one in ASE: `mpirun -n 2 python -m benchmarks.in_lammps`.

First one rank has all cores, and then all ranks share them.
"""

import time
from collections.abc import Callable

from ase import Atoms, units
from ase.md import VelocityVerlet
from lammps import lammps
from mpi4py import MPI

from benchmarks import workloads
from dpkernels import atomistic

MODELS = {"MACE": "build/mace/mpa.model", "SevenNet-0": "build/sevennet/sevennet-0.pth"}
STEPS, WORLD = 6, MPI.COMM_WORLD


def _step_time(run: Callable[[int], object]) -> float:
    run(1)
    start = time.perf_counter()
    run(STEPS)
    return (time.perf_counter() - start) / STEPS


def in_ase(atoms: Atoms, path: str) -> float:
    atoms.calc = atomistic.PotentialCalculator(atomistic.load_potential(path))
    return _step_time(VelocityVerlet(workloads.warm(atoms), units.fs).run)


def in_lammps(atoms: Atoms, path: str, comm: MPI.Intracomm) -> list[float]:
    """The seconds, and the bytes and messages that a rank sends in a step."""
    lmp, count = lammps(cmdargs=["-screen", "none", "-log", "none"], comm=comm), len(atoms)
    box = " ".join(f"0 {side}" for side in atoms.cell.lengths())
    lmp.commands_list(["units metal", f"region box block {box}", "create_box 1 box", "mass 1 28"])
    lmp.create_atoms(count, None, [1] * count, atoms.get_positions(wrap=True).ravel().tolist())
    style = atomistic.lammps.attach(lmp, path, ["Si"])
    lmp.commands_list(["neighbor 1 bin", "velocity all create 600 1", "fix move all nve", "run 0"])
    before = style.bytes_sent, style.messages_sent
    seconds = _step_time(lambda steps: lmp.command(f"run {steps} pre no post no"))
    sent = style.bytes_sent - before[0], style.messages_sent - before[1]
    return [seconds, *(each / (STEPS + 1) for each in sent)]


def _show(
    name: str, how: str, atoms: Atoms, seconds: float, sent: float = 0, count: float = 0
) -> None:
    if WORLD.rank == 0:
        cells = f"{len(atoms):,} | {1e3 * seconds:,.0f} | {sent / 1e6:.3g} | {count:.3g}"
        print(f"| {name} | {how} | {cells} |", flush=True)


def main() -> None:
    small = workloads.silicon([6, 6, 6])
    if WORLD.rank == 0:
        print("| Model | Run | Atoms | ms a step | MB that a rank sends | Its messages |")
        for name, path in MODELS.items():
            _show(name, "ASE", small, in_ase(small.copy(), path))
            _show(name, "one rank", small, *in_lammps(small, path, MPI.COMM_SELF))
    waiting = WORLD.Ibarrier()
    while not waiting.Test():  # a plain barrier would keep a core busy
        time.sleep(0.1)
    for name, path in MODELS.items():
        for atoms in (small, workloads.silicon([13, 13, 13])):
            _show(name, f"{WORLD.size} ranks", atoms, *in_lammps(atoms, path, WORLD))


if __name__ == "__main__":
    main()
