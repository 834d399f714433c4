"""Structures with energies, forces and stresses to train on."""

from typing import NamedTuple

import ase.io
import numpy as np
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.stress import voigt_6_to_full_3x3_stress

SHAPES = {"energy": [()], "forces": None, "stress": [(6,), (9,), (3, 3)]}


class Example(NamedTuple):
    atoms: Atoms
    energy: float
    forces: np.ndarray
    stress: np.ndarray | None  # 3 x 3


def _label(atoms, quantity, key):
    stored = {**getattr(atoms.calc, "results", {}), **atoms.info, **atoms.arrays}
    if key not in stored:
        if quantity == "stress":
            return None
        others = ", ".join(sorted(stored.keys() - {"numbers", "positions"})) or "nothing else"
        raise ValueError(f"lacks {key!r}, and has {others}; name it with --{quantity}-key")
    value = np.asarray(stored[key], float)
    if value.shape not in (SHAPES[quantity] or [(len(atoms), 3)]) or not np.isfinite(value).all():
        raise ValueError(f"has {key!r} of shape {value.shape} that is not a finite {quantity}")
    if quantity == "stress":
        return voigt_6_to_full_3x3_stress(value) if value.size == 6 else value.reshape(3, 3)
    return value


def read_examples(path, keys, elements):
    """`keys` names each quantity in the file. A stress counts where there is one, and a volume."""
    examples = []
    for number, atoms in enumerate(ase.io.read(path, ":", "extxyz")):
        try:
            if unknown := {atom.symbol for atom in atoms if atom.number not in elements}:
                raise ValueError(f"has {', '.join(sorted(unknown))}, which the model does not know")
            energy, forces, stress = (_label(atoms, *each) for each in keys.items())
        except ValueError as error:
            raise ValueError(f"{path}: structure {number} {error}") from None
        examples.append(
            Example(atoms, float(energy), forces, stress if atoms.cell.volume else None)
        )
    if len(examples) < 2:
        raise ValueError(f"{path} has {len(examples)} structures; one to hold out takes at least 2")
    if keys["stress"] != "stress" and all(each.stress is None for each in examples):
        raise ValueError(f"{path}: no periodic structure has {keys['stress']!r}")
    return examples


def copper(count=40):
    """Strained and rattled, and model-labelled: by ASE's EMT potential, not by DFT."""
    rng, examples = np.random.default_rng(0), []
    for _ in range(count):
        atoms = bulk("Cu", cubic=True).repeat((2, 1, 1))
        atoms.set_cell(atoms.cell.array * rng.uniform(0.97, 1.03, 3), scale_atoms=True)
        atoms.rattle(0.1, rng=rng)
        atoms.calc = EMT()
        stress = atoms.get_stress(voigt=False)
        examples.append(Example(atoms, atoms.get_potential_energy(), atoms.get_forces(), stress))
    return examples
