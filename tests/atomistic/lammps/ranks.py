"""What each rank runs: `python -m tests.atomistic.lammps.ranks SCENARIO...`."""

import os
import sys

import numpy as np
import psutil
from ase import Atoms
from ase.calculators.lammps import Prism
from lammps import LMP_STYLE_ATOM, LMP_TYPE_ARRAY, LMP_TYPE_VECTOR, lammps
from mpi4py import MPI

from tests.atomistic.models import ThreeHops, atomistic, crystal, results_of, unpacked

WORLD, ELEMENTS, BARS = MPI.COMM_WORLD, ["Si", "O", "H"], 1.6021765e6
VOIGT = [0, 1, 2, 5, 4, 3]


def instance(atoms, *commands, unit_style="metal"):
    lmp = lammps(cmdargs=["-screen", "none", "-log", "none"])
    (x, _, _), (xy, y, _), (xz, yz, z) = atoms.cell
    lmp.commands_list([
        f"units {unit_style}", "atom_modify map array",
        "boundary " + " ".join("p" if each else "f" for each in atoms.pbc),
        f"region box prism 0 {x} 0 {y} 0 {z} {xy} {xz} {yz}", "create_box 3 box", "mass * 20",
        *commands,
    ])  # fmt: skip
    types = [ELEMENTS.index(each) + 1 for each in atoms.symbols]
    ids = list(range(1, len(atoms) + 1))
    lmp.create_atoms(len(atoms), ids, types, atoms.positions.ravel().tolist())
    lmp.commands_list([
        "compute own all pe/atom", "compute total all reduce sum c_own",
        "compute virial all pressure NULL virial",
        "compute stress all stress/atom NULL pair", "compute first all reduce sum c_stress[1]",
        "thermo_style custom step pe etotal c_total c_first c_virial[*]",
    ])  # fmt: skip
    return lmp


def upright(atoms):
    prism = Prism(atoms.cell, reduce_cell=True)
    positions = prism.vector_to_lammps(atoms.positions, wrap=True)
    return Atoms(atoms.numbers, positions, cell=prism.cell, pbc=True)


def expect_ases_results(lmp, style, start, tolerance):
    lmp.command("run 0")
    atoms, (low, high, xy, yz, xz, *_) = start.copy(), lmp.extract_box()
    x, y, z = np.subtract(high, low)
    atoms.cell = [[x, 0, 0], [xy, y, 0], [xz, yz, z]]
    atoms.positions, forces = (np.reshape(lmp.gather_atoms(x, 1, 3), (-1, 3)) for x in "xf")
    wanted, count = results_of(style.calculator, atoms), lmp.extract_global("nlocal")
    own = lmp.numpy.extract_compute("own", LMP_STYLE_ATOM, LMP_TYPE_VECTOR)
    virials = lmp.numpy.extract_compute("stress", LMP_STYLE_ATOM, LMP_TYPE_ARRAY)
    energies, stresses = np.zeros(len(atoms)), np.zeros((len(atoms), 6))
    if count:
        rows = lmp.numpy.extract_atom("id")[:count] - 1
        energies[rows], stresses[rows] = (
            own[:count],
            virials[:count, VOIGT] / BARS / atoms.cell.volume,
        )
    pressure = lmp.numpy.extract_compute("virial", 0, LMP_TYPE_VECTOR)[VOIGT]
    scale = max(np.abs(wanted["forces"]).max(), 1)
    summed = {"energies": WORLD.allreduce(energies), "stresses": WORLD.allreduce(stresses)}
    for name, found in {"forces": forces, **summed}.items():
        np.testing.assert_allclose(found, wanted[name], rtol=0, atol=tolerance * scale)
    np.testing.assert_allclose(-pressure / BARS, wanted["stress"], rtol=0, atol=tolerance * scale)
    assert abs(lmp.get_thermo("pe") - wanted["energy"]) < tolerance * scale * len(atoms)


def cells():
    """Triclinic; smaller than the cutoff; a slab, and a cluster that leaves ranks empty."""
    slab, cluster = upright(crystal((2, 2, 2))), upright(crystal())
    slab.cell[2], slab.pbc[2] = [0, 0, 30], False
    slab.wrap()
    slab.positions[:, 2] += 1
    cluster.cell, cluster.pbc = [40, 40, 40], False
    cluster.translate(3)
    return [upright(crystal((2, 3, 3))), upright(crystal()), slab, cluster]


def agreement():
    models = [
        (unpacked("mace-mpa.model"), {"head": "scan"}, 2e-5),
        (ThreeHops(), {}, 1e-11),
        (
            unpacked("sevennet-parity.pth"),
            {"modal": "scan", "chunk": 20 if WORLD.rank % 2 == 0 else None},
            2e-5,
        ),
    ]
    for model, options, tolerance in models:
        for atoms in cells() if tolerance < 1e-9 else cells()[::3]:
            style = atomistic.lammps.attach(lmp := instance(atoms), model, ELEMENTS, **options)
            expect_ases_results(lmp, style, atoms, tolerance)
            lmp.close()


def motion():
    atoms = upright(crystal((2, 3, 3)))
    style = atomistic.lammps.attach(lmp := instance(atoms), ThreeHops(), [14, 8, 1])
    lmp.commands_list(["neighbor 0.5 bin", "run 0"])
    start, owned = (
        lmp.get_thermo("pe"),
        set(lmp.numpy.extract_atom("id")[: lmp.extract_global("nlocal")]),
    )
    lmp.command("minimize 0 1e-3 15 30")
    assert lmp.get_thermo("pe") < start - 0.1
    lmp.commands_list(["velocity all create 3000 1", "velocity all set 30 20 10 sum yes"])
    lmp.commands_list(["fix move all nve", "timestep 0.001", "run 0"])
    total, potential = lmp.get_thermo("etotal"), lmp.get_thermo("pe")
    lmp.command("run 60")
    assert abs(lmp.get_thermo("etotal") - total) < 2e-3 * abs(lmp.get_thermo("pe") - potential)
    now = set(lmp.numpy.extract_atom("id")[: lmp.extract_global("nlocal")])
    assert (now != owned) == (style.bytes_sent > 0) == (WORLD.size > 1)
    expect_ases_results(lmp, style, atoms, 1e-10)
    volume = lmp.get_thermo("vol")
    lmp.commands_list(["unfix move", "fix move all npt temp 900 900 0.1 tri 0 0 0.2", "run 20"])
    assert abs(lmp.get_thermo("vol") / volume - 1) > 1e-3
    expect_ases_results(lmp, style, atoms, 1e-10)


def cores():
    before = os.sched_getaffinity(0)
    lmp = instance(cells()[0])
    atomistic.lammps.attach(lmp, unpacked("mace-mpa.model"), ELEMENTS, head="scan")
    lmp.command("run 0")
    threads = psutil.Process().threads()
    shares = WORLD.allgather(set().union(*(os.sched_getaffinity(each.id) for each in threads)))
    assert sum(map(len, shares)) == max(len(before), WORLD.size) and set.union(*shares) == before


def one_rank_fails():
    atoms = upright(crystal((4, 2, 2)))
    atoms.positions[1] = atoms.positions[0] = [1, 0.5, 0.5]
    atomistic.lammps.attach(lmp := instance(atoms), ThreeHops(), ELEMENTS)
    lmp.command("run 0")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
    print(f"rank {WORLD.rank} has finished")
