"""The ASE calculators."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator, all_changes
from ase.stress import full_3x3_to_voigt_6_stress
from numpy.typing import DTypeLike

from dpkernels.atomistic.mace.model import MACE
from dpkernels.atomistic.neighbours.skin import NeighbourList
from dpkernels.atomistic.potential import Potential
from dpkernels.atomistic.pretrained import Pretrained
from dpkernels.atomistic.refining import Verdicts
from dpkernels.atomistic.sevennet.model import SevenNet
from dpkernels.atomistic.stepping import Stepper
from dpkernels.atomistic.structure import capacity_for
from dpkernels.extending import DeviceLike, Digests

Results = dict[str, float | np.ndarray]

_BATCH_ATOMS = 50_000
_PREDICTING = ("predict", "atomic_energies", "prepare")


def _results(
    structures: Sequence[Atoms], energies: np.ndarray, forces: np.ndarray, virials: np.ndarray
) -> Iterator[Results]:
    volumes = np.abs(np.linalg.det([atoms.cell.array for atoms in structures]))
    end = 0
    for atoms, volume, virial in zip(structures, volumes, full_3x3_to_voigt_6_stress(virials)):
        own = slice(end, end := end + len(atoms))
        energy = float(energies[own].sum())
        found: Results = {"energy": energy, "free_energy": energy, "energies": energies[own]}
        yield {**found, "forces": forces[own], **({"stress": virial / volume} if volume else {})}


def _batches(structures: Sequence[Atoms]) -> Iterator[Sequence[Atoms]]:
    first, size = 0, 0
    for number, atoms in enumerate(structures):
        if size and size + len(atoms) > _BATCH_ATOMS:
            yield structures[first:number]
            first, size = number, 0
        size += len(atoms)
    if structures:
        yield structures[first:]


def _filled_up(structures: Sequence[Atoms], cutoff: float) -> list[Atoms]:
    """With a last structure of lone atoms, so that batches come in few sizes and meet calls that
    are already prepared."""
    size = sum(map(len, structures))
    positions = np.outer(np.arange(capacity_for(size + 1) - size), [2 * cutoff, 0, 0])
    return [*structures, Atoms(np.resize(structures[0].numbers[:1], len(positions)), positions)]


class _Weights:
    """A model's parameters as they were for a result."""

    def __init__(self, model: Potential) -> None:
        self._model, self._params = model, dict(model.params)
        self._digests = Digests(self._params.values())

    def are_those_of(self, model: Potential) -> bool:
        same = model is self._model and model.params.keys() == self._params.keys()
        return (
            same
            and all(x is self._params[name] for name, x in model.params.items())
            and self._digests.unchanged()
        )


def _expect_no_overrides(model: Potential) -> None:
    for name in _PREDICTING:
        if getattr(type(model), name) is not getattr(Potential, name):
            raise TypeError(
                f"{type(model).__name__} overrides {name}, which a calculator does not call; "
                "put the change into site_energies"
            )


class PotentialCalculator(Calculator):
    """Energies, forces and, if the cell has a volume, the stress of any `Potential`.

    With `jit`, each size of structure is traced once and then replayed. `splines` stand in for the
    radial networks only where they agree with them, and by default only in float32 and where the
    structure is large enough to repay them. `skin` is in angstroms.
    """

    implemented_properties: ClassVar[list[str]] = [
        "energy",
        "free_energy",
        "energies",
        "forces",
        "stress",
    ]
    _splines: bool | None = None
    _skin = 1.0
    _memory: tuple[Stepper, NeighbourList] | None = None
    _weights: _Weights | None = None

    def __init__(
        self,
        model: Potential,
        device: DeviceLike = None,
        dtype: DTypeLike = None,
        *,
        jit: bool = True,
        splines: bool | None = None,
        skin: float = 1.0,
        **options: object,
    ) -> None:
        super().__init__(**options)  # which takes its own options, and passes the rest to `set`
        if not isinstance(model, Potential):
            raise TypeError(f"{type(self).__name__}: expected a Potential, got {model!r}")
        if isinstance(model, Pretrained):
            _ = model._output
        self.model, self._jit, self._splines, self._skin = (
            model.to(device, dtype),
            jit,
            splines,
            skin,
        )
        self._recalled()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_memory": None, "_weights": None}

    def set(self, **parameters: object) -> dict[str, object]:
        if parameters:
            raise TypeError(
                f"{type(self).__name__} has no option {', '.join(parameters)}; see its signature, "
                "and ASE's own atoms, label and directory"
            )
        return {}

    def _neighbours(self, skin: float) -> NeighbourList:
        return NeighbourList(self.model.cutoff, skin, self.model.device, self.model.dtype)

    def _recalled(self) -> tuple[Stepper, NeighbourList]:
        if self._memory is None or self._memory[0].model is not self.model:
            _expect_no_overrides(self.model)
            stepper = Stepper(self.model, self._jit, self._splines)
            self._memory = stepper, self._neighbours(self._skin)
        return self._memory

    def _compute(self, structures: Sequence[Atoms], neighbours: NeighbourList) -> list[Results]:
        model, stepper = self.model, self._recalled()[0]
        with model._naming_the_fault(structures):
            elements, pairs = stepper.elements(structures), neighbours.pairs(structures)
        energies, forces, virials = stepper(elements, pairs)
        if model.reference_energies is not None:
            energies += np.asarray(model.reference_energies)[elements.species]
        firsts = np.cumsum([0, *map(len, structures[:-1])])
        return list(_results(structures, energies, forces, np.add.reduceat(virials, firsts)))

    def calculate(
        self, atoms: Atoms = None, properties: object = None, system_changes: object = all_changes
    ) -> None:
        self.results: Results = {}
        super().calculate(atoms, properties, system_changes)
        (self.results,) = self._compute([self.atoms], self._recalled()[1])
        self._weights = _Weights(self.model)

    def check_state(self, atoms: Atoms, tol: float = 1e-15) -> list[str]:
        """ASE's changes, or else "parameters" if the model has changed since the last result."""
        changes = super().check_state(atoms, tol)
        if changes or self._weights is None or self._weights.are_those_of(self.model):
            return changes
        self._recalled()[0].verdicts = Verdicts()
        return ["parameters"]

    def get_property(
        self, name: str, atoms: Atoms | None = None, allow_calculation: bool = True
    ) -> float | np.ndarray | None:
        """Without atoms, ASE would not ask what has changed."""
        return super().get_property(name, self.atoms if atoms is None else atoms, allow_calculation)

    def evaluate(self, structures: Iterable[Atoms]) -> list[Results]:
        """A dict like `results` for each structure. They are computed together."""
        listed = [structures] if isinstance(structures, Atoms) else list(structures)
        if wrong := [each for each in listed if not isinstance(each, Atoms)]:
            raise TypeError(f"evaluate: expected ASE atoms, got {type(wrong[0]).__name__}")
        found: list[Results] = []
        with self.model._naming_the_fault(listed):
            for batch in _batches(listed):
                filled = _filled_up(batch, self.model.cutoff)
                found += self._compute(filled, self._neighbours(0))[:-1]
        return found

    def get_hessian(self, atoms: Atoms | None = None) -> np.ndarray:
        """(3N, 3N), in eV per square angstrom, from the exact networks."""
        if atoms is None and self.atoms is None:
            raise ValueError("get_hessian needs atoms, as the calculator has seen none")
        return self.model.hessian(self.model.params, self.atoms if atoms is None else atoms)


class SevenNetCalculator(PotentialCalculator):
    """Takes a SevenNet, a checkpoint's path, or a name such as "7net-0"."""

    def __init__(
        self,
        model: SevenNet | str | os.PathLike,
        device: DeviceLike = None,
        dtype: DTypeLike = None,
        modal: str | None = None,
        **options: object,
    ) -> None:
        if not isinstance(model, SevenNet):
            model = SevenNet.load(model, device, "float32" if dtype is None else dtype)
        super().__init__(model._choosing(modal), device, dtype, **options)  # type: ignore[arg-type]


class MACECalculator(PotentialCalculator):
    """Takes a MACE, or the path of its authors' `.model` file or of a saved one."""

    def __init__(
        self,
        model: MACE | str | os.PathLike,
        device: DeviceLike = None,
        dtype: DTypeLike = None,
        head: str | None = None,
        **options: object,
    ) -> None:
        if not isinstance(model, MACE):
            model = MACE.load(model, device, "float32" if dtype is None else dtype)
        super().__init__(model._choosing(head), device, dtype, **options)  # type: ignore[arg-type]
