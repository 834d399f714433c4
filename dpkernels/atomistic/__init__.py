"""Interatomic potentials as ASE calculators: MACE, SevenNet, and the pieces to write another.
Needs the extra `atomistic`."""

try:
    from dpkernels.atomistic.calculator import (
        MACECalculator,
        PotentialCalculator,
        SevenNetCalculator,
    )
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"dpkernels.atomistic needs {error.name}: install the extra 'atomistic', "
        "which is ase and vesin",
        name=error.name,
    ) from None
from dpkernels.atomistic.loading import load_potential
from dpkernels.atomistic.mace.model import MACE
from dpkernels.atomistic.neighbourhood import Neighbourhood
from dpkernels.atomistic.potential import Potential, Prediction
from dpkernels.atomistic.radial import bessel, polynomial_cutoff, xplor_cutoff
from dpkernels.atomistic.sevennet.model import SevenNet
from dpkernels.atomistic.structure import Batch, Structure

__all__ = [
    "MACE",
    "Batch",
    "MACECalculator",
    "Neighbourhood",
    "Potential",
    "PotentialCalculator",
    "Prediction",
    "SevenNet",
    "SevenNetCalculator",
    "Structure",
    "bessel",
    "load_potential",
    "polynomial_cutoff",
    "xplor_cutoff",
]
