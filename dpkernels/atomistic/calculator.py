"""The ASE calculators."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator, all_changes
from ase.stress import full_3x3_to_voigt_6_stress
from numpy.typing import DTypeLike

import dpkernels as dk
from dpkernels.atomistic.mace.model import MACE
from dpkernels.atomistic.neighbourhood import Composition, Tabulation
from dpkernels.atomistic.neighbours.skin import NeighbourList, Pairs
from dpkernels.atomistic.potential import Params, Potential, atomic_virials, forces_of
from dpkernels.atomistic.pretrained import Pretrained
from dpkernels.atomistic.sevennet.model import SevenNet
from dpkernels.atomistic.splines import Knots
from dpkernels.atomistic.structure import capacity_for, species_of
from dpkernels.kernels.store import bundle
from dpkernels.kernels.store.ahead import with_parallel_compiles
from dpkernels.runtime.devices import DeviceLike
from dpkernels.runtime.geometry import Array
from dpkernels.transforms.jit.compiled import Compiled

Results = dict[str, float | np.ndarray]

_BATCH_ATOMS = 50_000
_FEWEST_FOR_SPLINES = 24  # atoms, whose edges cost the networks as much as the knots do
_PREDICTING = ("predict", "atomic_energies", "prepare")


def _step(
    model: Potential,
    splines: bool,
    params: Params,
    species: Array,
    composition: Composition,
    pairs: Pairs,
) -> tuple[Array, Array, Array]:
    knots = Knots.up_to(model.cutoff, model.kink) if splines else None
    structure, tabulation = pairs.structure(species), knots and Tabulation(knots, composition)
    pulls, energies = model._pulls(params, structure, tabulation, whole=False)
    return energies, forces_of(pulls, structure), atomic_virials(pulls, structure)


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


class _Elements(NamedTuple):
    numbers: np.ndarray
    species: np.ndarray
    on_device: tuple[Array, Composition]

    @staticmethod
    def of(model: Potential, numbers: np.ndarray) -> "_Elements":
        species = species_of(numbers, model.element_rows)
        present, kinds = np.unique(species, return_inverse=True)
        placed = [dk.asarray(each, np.int64, model.device) for each in (species, present)]
        composition = Composition(placed[1], dk.asarray(kinds, np.int32, model.device))
        return _Elements(numbers.copy(), species, (placed[0], composition))


class _Memory:
    """What one step keeps for the next. It changes no result."""

    def __init__(self, model: Potential, skin: float) -> None:
        self.model = model
        self._elements: _Elements | None = None
        self.neighbours = NeighbourList(model.cutoff, skin, model.device, model.dtype)

    def elements(self, structures: Sequence[Atoms]) -> _Elements:
        numbers = np.concatenate([atoms.numbers for atoms in structures])
        if self._elements is None or not np.array_equal(self._elements.numbers, numbers):
            self._elements = _Elements.of(self.model, numbers)
        return self._elements


class PotentialCalculator(Calculator):
    """Energies, forces and, if the cell has a volume, the stress of any `Potential`.

    With `jit`, each size of structure is traced once and then replayed. `splines` stand in for the
    radial networks, by default in float32 from 24 atoms on. `skin` is in angstroms.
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
    _memory: _Memory | None = None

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
        self._memory = _Memory(self.model, skin)
        self._compiled = Compiled(_step, static_argnums=[0, 1], warns=False)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_memory": None, "_compiled": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state, _compiled=Compiled(_step, static_argnums=[0, 1], warns=False))

    def set(self, **parameters: object) -> dict[str, object]:
        if parameters:
            raise TypeError(
                f"{type(self).__name__} has no option {', '.join(parameters)}; see its signature, "
                "and ASE's own atoms, label and directory"
            )
        return {}

    def _spline_settings(self, size: int) -> list[bool]:
        """The last counts. A bundle also gets the kernels that another size would take."""
        if self._splines is not None or self.model.dtype != np.float32:
            return [bool(self._splines)]
        repaid = size >= _FEWEST_FOR_SPLINES
        return [not repaid, repaid] if bundle.recording() else [repaid]

    def _compute(self, structures: Sequence[Atoms], memory: _Memory) -> list[Results]:
        model = self.model
        if any(getattr(type(model), name) is not getattr(Potential, name) for name in _PREDICTING):
            # What a subclass adds there may not be traceable, and must not be bypassed.
            predicted = [model.predict(model.params, atoms) for atoms in structures]
            fields = [[dk.asnumpy(x, np.float64) for x in each] for each in zip(*predicted)]
            energies, forces = map(np.concatenate, fields[:2])
            return list(_results(structures, energies, forces, np.array(fields[2])))
        with model._naming_the_fault(structures):
            elements, pairs = memory.elements(structures), memory.neighbours.pairs(structures)
        for splines in self._spline_settings(len(elements.numbers)):
            arguments = (model, splines, model.params, *elements.on_device, pairs)
            found = (
                with_parallel_compiles(self._compiled, *arguments)
                if self._jit
                else _step(*arguments)
            )
        energies, forces, virials = (dk.asnumpy(each).astype(np.float64) for each in found)
        if model.reference_energies is not None:
            energies += np.asarray(model.reference_energies)[elements.species]
        firsts = np.cumsum([0, *map(len, structures[:-1])])
        return list(_results(structures, energies, forces, np.add.reduceat(virials, firsts)))

    def calculate(
        self, atoms: Atoms = None, properties: object = None, system_changes: object = all_changes
    ) -> None:
        self.results: Results = {}
        super().calculate(atoms, properties, system_changes)
        if self._memory is None or self._memory.model is not self.model:
            self._memory = _Memory(self.model, self._skin)
        (self.results,) = self._compute([self.atoms], self._memory)

    def evaluate(self, structures: Iterable[Atoms]) -> list[Results]:
        """A dict like `results` for each structure. They are computed together."""
        listed = [structures] if isinstance(structures, Atoms) else list(structures)
        if wrong := [each for each in listed if not isinstance(each, Atoms)]:
            raise TypeError(f"evaluate: expected ASE atoms, got {type(wrong[0]).__name__}")
        found: list[Results] = []
        with self.model._naming_the_fault(listed):
            for batch in _batches(listed):
                filled = _filled_up(batch, self.model.cutoff)
                found += self._compute(filled, _Memory(self.model, 0))[:-1]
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
        dtype: DTypeLike = "float32",
        modal: str | None = None,
        **options: object,
    ) -> None:
        if not isinstance(model, SevenNet):
            model = SevenNet.load(model, device, dtype)
        super().__init__(model._choosing(modal), device, dtype, **options)  # type: ignore[arg-type]


class MACECalculator(PotentialCalculator):
    """Takes a MACE, or the path of its authors' `.model` file or of a saved one."""

    def __init__(
        self,
        model: MACE | str | os.PathLike,
        device: DeviceLike = None,
        dtype: DTypeLike = "float32",
        head: str | None = None,
        **options: object,
    ) -> None:
        if not isinstance(model, MACE):
            model = MACE.load(model, device, dtype)
        super().__init__(model._choosing(head), device, dtype, **options)  # type: ignore[arg-type]
