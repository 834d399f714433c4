"""ASE's results, from the atoms' tallies."""

from collections.abc import Iterator, Sequence

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from dpkernels.atomistic.potential import Potential
from dpkernels.atomistic.stepping.sites import ENERGY, FORCE, VIRIAL

Results = dict[str, float | np.ndarray | str]
NOT_FINITE = "an energy or a force is not finite"


def results_of(
    model: Potential, structures: Sequence[Atoms], species: np.ndarray, tallies: np.ndarray
) -> Iterator[Results]:
    energies, forces, virials = (
        tallies[: len(species), columns].astype(np.float64)
        for columns in (ENERGY, slice(FORCE, VIRIAL), slice(VIRIAL, None))
    )
    if model.reference_energies is not None:
        energies += np.asarray(model.reference_energies)[species]
    volumes, end = np.abs(np.linalg.det([atoms.cell.array for atoms in structures])), 0
    for atoms, volume in zip(structures, volumes):
        own = slice(end, end := end + len(atoms))
        energy = float(energies[own].sum())
        found: Results = {"energy": energy, "free_energy": energy}
        found.update(energies=energies[own], forces=forces[own])
        if volume:
            stresses = np.divide(virials[own], volume, out=virials[own])
            found.update(stress=np.ones(len(atoms)) @ stresses, stresses=stresses)
        yield found


def is_finite(results: Results) -> bool:
    return all(np.isfinite(value).all() for value in results.values())


def with_results(atoms: Atoms, results: Results) -> Atoms:
    atoms.calc = SinglePointCalculator(atoms)
    atoms.calc.results.update(results)
    return atoms
