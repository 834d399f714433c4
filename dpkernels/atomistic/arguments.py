"""Checks of the arguments of `dynamics`, `relax` and `fit`."""

import math
import numbers

import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms

from dpkernels.atomistic.calculator import PotentialCalculator


def expect_calculator(caller: str, calculator: object) -> None:
    if not isinstance(calculator, PotentialCalculator):
        raise TypeError(
            f"{caller}: expected a PotentialCalculator, a MACECalculator or a SevenNetCalculator, "
            f"got {type(calculator).__name__}; ASE's own optimizers and integrators take any"
        )


def expect_count(caller: str, name: str, value: object, least: int) -> None:
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"{caller}: {name} must be an integer, got {value!r}")
    if not least <= int(value) < 2**62:
        raise ValueError(f"{caller}: {name} must be at least {least}, got {value}")


def expect_amount(caller: str, name: str, value: object) -> None:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{caller}: {name} must be a number, got {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{caller}: {name} must be finite and at least 0, got {value}")


def free_atoms(caller: str, number: int, atoms: Atoms) -> np.ndarray:
    free = np.ones(len(atoms), bool)
    for constraint in atoms.constraints:
        if type(constraint) is not FixAtoms:
            raise ValueError(
                f"{caller}: structure {number} has the constraint {type(constraint).__name__}, and "
                "only FixAtoms is implemented; ASE's own optimizers and integrators take any"
            )
        free[constraint.index] = False
    return free
