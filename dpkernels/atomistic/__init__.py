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
        "which is ase, vesin and tqdm",
        name=error.name,
    ) from None
from dpkernels.atomistic import lammps
from dpkernels.atomistic.data.dataset import Dataset, Example
from dpkernels.atomistic.data.reading import read_dataset
from dpkernels.atomistic.loading import load_potential
from dpkernels.atomistic.mace.model import MACE
from dpkernels.atomistic.motion.relaxation import relax
from dpkernels.atomistic.motion.trajectories import dynamics
from dpkernels.atomistic.neighbourhood import Neighbourhood
from dpkernels.atomistic.potential import Potential, Prediction
from dpkernels.atomistic.radial import bessel, polynomial_cutoff, xplor_cutoff
from dpkernels.atomistic.sevennet.model import SevenNet
from dpkernels.atomistic.structure import Batch, Structure
from dpkernels.atomistic.training.fitting import errors_of, fit
from dpkernels.atomistic.training.run import DivergenceError

__all__ = [
    "MACE",
    "Batch",
    "Dataset",
    "DivergenceError",
    "Example",
    "MACECalculator",
    "Neighbourhood",
    "Potential",
    "PotentialCalculator",
    "Prediction",
    "SevenNet",
    "SevenNetCalculator",
    "Structure",
    "bessel",
    "dynamics",
    "errors_of",
    "fit",
    "lammps",
    "load_potential",
    "polynomial_cutoff",
    "read_dataset",
    "relax",
    "xplor_cutoff",
]
