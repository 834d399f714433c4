"""The ASE calculator."""

from typing import Any, ClassVar

import numpy as np
from ase.calculators.calculator import Calculator, all_changes
from ase.stress import full_3x3_to_voigt_6_stress

import dpkernels as dk
from dpkernels.atomistic.sevennet.model import SevenNet


class SevenNetCalculator(Calculator):
    """Takes a checkpoint's path or a SevenNet. There is a stress only if the cell has a volume."""

    implemented_properties: ClassVar[list[str]] = [
        "energy",
        "free_energy",
        "energies",
        "forces",
        "stress",
    ]

    def __init__(self, model: Any, device: Any = None, **options: Any) -> None:
        super().__init__(**options)  # which takes its own options, and passes the rest to `set`
        if not isinstance(model, SevenNet):
            model = SevenNet.load(model, device)
        elif device is not None and dk.device(device) != model.device:
            model = SevenNet(model._settings, model.params, device)
        self.model = model

    def set(self, **parameters: object) -> dict[str, object]:
        if parameters:
            raise TypeError(
                f"SevenNetCalculator has no option {', '.join(parameters)}; it takes a model, "
                "device, and ASE's own atoms, label and directory"
            )
        return {}

    def calculate(
        self, atoms: Any = None, properties: Any = None, system_changes: Any = all_changes
    ) -> None:
        self.results: dict[str, Any] = {}
        super().calculate(atoms, properties, system_changes)
        predicted = self.model.predict(self.model.params, self.atoms)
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
