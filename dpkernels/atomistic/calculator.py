"""The ASE calculator."""

from typing import Any, ClassVar

import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator, all_changes
from ase.stress import full_3x3_to_voigt_6_stress

import dpkernels as dk
from dpkernels.atomistic.sevennet.model import Params, Prediction, SevenNet
from dpkernels.atomistic.structure import Structure
from dpkernels.transforms.jit.compiled import Compiled


def _predict(model: SevenNet, params: Params, structure: Structure) -> Prediction:
    return model.predict(params, structure)


class SevenNetCalculator(Calculator):
    """Takes a checkpoint's path or a SevenNet. There is a stress only if the cell has a volume.

    With `jit`, each size of structure is traced once and then replayed.
    """

    implemented_properties: ClassVar[list[str]] = [
        "energy",
        "free_energy",
        "energies",
        "forces",
        "stress",
    ]

    def __init__(self, model: Any, device: Any = None, *, jit: bool = True, **options: Any) -> None:
        super().__init__(**options)  # which takes its own options, and passes the rest to `set`
        if not isinstance(model, SevenNet):
            model = SevenNet.load(model, device)
        elif device is not None and dk.device(device) != model.device:
            model = SevenNet(model._settings, model.params, device)
        self.model, self._jit = model, jit
        self._compiled = Compiled(_predict, static_argnums=[0], warns=False)

    def set(self, **parameters: object) -> dict[str, object]:
        if parameters:
            raise TypeError(
                f"SevenNetCalculator has no option {', '.join(parameters)}; it takes a model, "
                "device, jit, and ASE's own atoms, label and directory"
            )
        return {}

    def calculate(
        self, atoms: Atoms = None, properties: object = None, system_changes: object = all_changes
    ) -> None:
        self.results: dict[str, Any] = {}
        super().calculate(atoms, properties, system_changes)
        model = self.model
        if self._jit and type(model) is SevenNet:  # a subclass may do what cannot be traced
            predicted = self._compiled(model, model.params, model.prepare(self.atoms, padded=True))
        else:
            predicted = model.predict(model.params, self.atoms)
        energies, forces, virial = (dk.asnumpy(each, np.float64) for each in predicted)
        energy = float(energies.sum())
        self.results = {
            "energy": energy,
            "free_energy": energy,
            "energies": energies,
            "forces": forces,
        }
        if self.atoms.cell.volume > 0:
            self.results["stress"] = full_3x3_to_voigt_6_stress(virial / self.atoms.cell.volume)
