"""SevenNet, a pretrained interatomic potential, as an ASE calculator. Needs the extra
`atomistic`."""

try:
    from dpkernels.atomistic.calculator import SevenNetCalculator
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"dpkernels.atomistic needs {error.name}: install the extra 'atomistic', "
        "which is ase and vesin",
        name=error.name,
    ) from None
from dpkernels.atomistic.sevennet.model import Prediction, SevenNet
from dpkernels.atomistic.structure import Structure

__all__ = ["Prediction", "SevenNet", "SevenNetCalculator", "Structure"]
