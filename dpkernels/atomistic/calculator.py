"""The ASE calculators."""

from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator, all_changes
from numpy.typing import DTypeLike

import dpkernels as dk
from dpkernels.atomistic.committee import Mean, verdict_of
from dpkernels.atomistic.mace.model import MACE
from dpkernels.atomistic.neighbours.skin import NeighbourList
from dpkernels.atomistic.potential import Potential
from dpkernels.atomistic.pretrained import Pretrained
from dpkernels.atomistic.results import NOT_FINITE, Results, is_finite, results_of
from dpkernels.atomistic.sevennet.model import SevenNet
from dpkernels.atomistic.stepping.field import ForceField, Weights
from dpkernels.atomistic.stepping.sites import Sites
from dpkernels.atomistic.structure import capacity_for, listed_atoms, species_of
from dpkernels.extending import DeviceLike
from dpkernels.plumbing.choices import choice
from dpkernels.plumbing.files import PathLike

_BATCH_ATOMS = 16_384
_IN_MACE_TORCH = {
    "model_paths": "pass the path, or a list of them, as the first argument, `model`",
    "models": "pass the model, or a list of them, as the first argument, `model`",
    "default_dtype": "pass `dtype`",
    "compute_atomic_stresses": "every result has `stresses`",
    "enable_cueq": "leave it out, as the fast kernels always run",
}
_PREDICTING = ("predict", "atomic_energies", "prepare")


def _batches(structures: Sequence[Atoms]) -> Iterator[Sequence[Atoms]]:
    first, size = 0, 0
    for number, atoms in enumerate(structures):
        if size and size + len(atoms) > _BATCH_ATOMS:
            yield structures[first:number]
            first, size = number, 0
        size += len(atoms)
    if structures:
        yield structures[first:]


class _Memory:
    """What a calculator keeps of its model, and of the last structure."""

    def __init__(
        self, field: ForceField, members: list[ForceField], neighbours: NeighbourList
    ) -> None:
        self.field, self.members, self.neighbours = field, members or [field], neighbours
        self._last: tuple[np.ndarray, int | None, np.ndarray, Sites] | None = None

    def sites(self, structures: Sequence[Atoms], room: int | None) -> tuple[np.ndarray, Sites]:
        numbers, model = np.concatenate([x.numbers for x in structures]), self.field.model
        if not self._last or room != self._last[1] or not np.array_equal(self._last[0], numbers):
            species = species_of(numbers, model.element_rows)
            self._last = numbers, room, species, Sites.of(model, species, room)
        return self._last[2:]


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
    structure is large enough to repay them. `skin` is in angstroms. A structure that would take
    much memory is computed in chunks, of at most `chunk` atoms if that is given.

    A list of models is a committee. Its results are their means, with keys such as "energy_var".
    """

    implemented_properties: ClassVar[list[str]] = [
        "energy",
        "free_energy",
        "energies",
        "forces",
        "stress",
        "stresses",
    ]
    _splines: bool | None = None
    _skin = 1.0
    _chunk: int | None = None
    _memory: _Memory | None = None
    _weights: Weights | None = None

    def __init__(
        self,
        model: Potential | Sequence[Potential],
        device: DeviceLike = None,
        dtype: DTypeLike = None,
        *,
        jit: bool = True,
        splines: bool | None = None,
        skin: float = 1.0,
        chunk: int | None = None,
        **options: object,
    ) -> None:
        super().__init__(**options)  # which takes its own options, and passes the rest to `set`
        members: list = list(model) if isinstance(model, list | tuple) and model else [model]
        for each in members:
            if not isinstance(each, Potential):
                raise TypeError(f"{type(self).__name__}: expected a Potential, got {each!r}")
            if isinstance(each, Pretrained):
                _ = each._output
        first = members[0].to(device, dtype)
        others = [each.to(first.device, first.dtype) for each in members[1:]]
        self.model: Potential = Mean([first, *others]) if others else first
        if others:
            spreads = [f"{x}_{y}" for x in ("energy", "forces", "stress") for y in ("comm", "var")]
            self.implemented_properties = [*self.implemented_properties, *spreads]  # type: ignore[misc]
        self._jit, self._splines, self._skin, self._chunk = jit, splines, skin, chunk
        self._recalled()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_memory": None, "_weights": None}

    def set(self, **parameters: object) -> dict[str, object]:
        if theirs := sorted(_IN_MACE_TORCH.keys() & parameters.keys()):
            cures = ". It has ".join(f"no {name}; {_IN_MACE_TORCH[name]}" for name in theirs)
            raise TypeError(f"{type(self).__name__} has {cures}")
        if parameters:
            raise TypeError(
                f"{type(self).__name__} has no option {', '.join(parameters)}; see its signature, "
                "and ASE's own atoms, label and directory"
            )
        return {}

    def _neighbours(self, skin: float | None = None) -> NeighbourList:
        model, skin = self.model, self._skin if skin is None else skin
        return NeighbourList(model.cutoff, skin, model.device, model.dtype)

    def _recalled(self) -> _Memory:
        if self._memory is None or self._memory.field.model is not self.model:
            models = [self.model, *(self.model.members if isinstance(self.model, Mean) else ())]
            for each in models:
                _expect_no_overrides(each)
            field, *members = (ForceField(x, self._jit, self._splines, self._chunk) for x in models)
            self._memory = _Memory(field, members, self._neighbours())
        return self._memory

    def _compute(
        self, structures: Sequence[Atoms], neighbours: NeighbourList, room: int | None = None
    ) -> list[Results]:
        memory = self._recalled()
        pairs, shortest = neighbours.pairs_of(structures, room)
        species, sites = memory.sites(structures, room)
        opinions = [
            results_of(x.model, structures, species, dk.asnumpy(x.checked(sites, pairs, shortest)))
            for x in memory.members
        ]
        return list(map(verdict_of, zip(*opinions)))

    def calculate(
        self, atoms: Atoms = None, properties: object = None, system_changes: object = all_changes
    ) -> None:
        self.results: Results = {}
        super().calculate(atoms, properties, system_changes)
        self._weights = Weights(self.model)  # first, while the device is idle
        (self.results,) = self._compute([self.atoms], self._recalled().neighbours)

    def check_state(self, atoms: Atoms, tol: float = 1e-15) -> list[str]:
        """ASE's changes, or else "parameters" if the model has changed since the last result."""
        changes = super().check_state(atoms, tol)
        if changes or self._weights is None or self._weights.are_those_of(self.model):
            return changes
        return ["parameters"]

    def get_property(
        self, name: str, atoms: Atoms | None = None, allow_calculation: bool = True
    ) -> float | np.ndarray | None:
        """Without atoms, ASE would not ask what has changed."""
        return super().get_property(name, self.atoms if atoms is None else atoms, allow_calculation)

    def _evaluated(self, structures: Sequence[Atoms]) -> list[Results]:
        """Batches are padded to few sizes, so that they meet programs that are already traced."""
        neighbours = self._neighbours(0)
        return [
            results
            for batch in _batches(structures)
            for results in self._compute(batch, neighbours, capacity_for(sum(map(len, batch))))
        ]

    def evaluate(self, structures: Iterable[Atoms], errors: str = "raise") -> list[Results]:
        """A dict like `results` for each structure. They are computed together.

        With `errors="report"`, a structure that cannot be computed gets `{"error": the reason}`.
        """
        listed = listed_atoms("evaluate", structures)
        if choice("evaluate", "errors", errors, ("raise", "report")) == "raise":
            with self.model._naming_the_fault(listed):
                return self._evaluated(listed)
        faults = [self.model._fault_of(atoms) for atoms in listed]
        sound = [atoms for atoms, fault in zip(listed, faults) if fault is None]
        failed: Results = {"error": NOT_FINITE}
        found = (each if is_finite(each) else {**failed} for each in self._evaluated(sound))
        return [next(found) if fault is None else {"error": fault} for fault in faults]

    def get_hessian(self, atoms: Atoms | None = None) -> np.ndarray:
        """The energy's second derivatives, as (3N, 3N) in eV per square angstrom, without
        splines."""
        if atoms is None and self.atoms is None:
            raise ValueError("get_hessian needs atoms, as the calculator has seen none")
        return self.model.hessian(self.model.params, self.atoms if atoms is None else atoms)


def _opened(
    kind: type[MACE] | type[SevenNet], given: object, device: DeviceLike, dtype: DTypeLike,
    output: str | None,
) -> list[Potential]:  # fmt: skip
    listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
    precision = "float32" if dtype is None else dtype
    models = [x if isinstance(x, kind) else kind.load(x, device, precision) for x in listed]  # type: ignore[arg-type]
    return [each._choosing(output) for each in models]


class SevenNetCalculator(PotentialCalculator):
    """An ASE calculator for a SevenNet, a checkpoint's path, or a name such as "7net-0".

    A list of those makes a committee.
    """

    def __init__(
        self,
        model: SevenNet | PathLike | Sequence[SevenNet | PathLike],
        device: DeviceLike = None,
        dtype: DTypeLike = None,
        modal: str | None = None,
        **options: object,
    ) -> None:
        super().__init__(_opened(SevenNet, model, device, dtype, modal), device, dtype, **options)  # type: ignore[arg-type]


class MACECalculator(PotentialCalculator):
    """An ASE calculator for a MACE, or for the path of a `.model` file or of a saved model.

    A list of those makes a committee.
    """

    def __init__(
        self,
        model: MACE | PathLike | Sequence[MACE | PathLike] | None = None,
        device: DeviceLike = None,
        dtype: DTypeLike = None,
        head: str | None = None,
        **options: object,
    ) -> None:
        super().__init__(_opened(MACE, model, device, dtype, head), device, dtype, **options)  # type: ignore[arg-type]

    def get_descriptors(
        self, atoms: Atoms | None = None, invariants_only: bool = True, num_layers: int = -1
    ) -> np.ndarray | list[np.ndarray]:
        """A row for each atom, of its features after the first `num_layers` layers, or after all.
        A committee gives a list."""
        if (atoms := self.atoms if atoms is None else atoms) is None:
            raise ValueError("get_descriptors needs atoms, as the calculator has seen none")
        found = []
        for model in getattr(self.model, "members", [self.model]):
            layers = model.descriptors(model.params, atoms, invariants_only)
            if num_layers not in (-1, *range(1, len(layers) + 1)):
                raise ValueError(f"num_layers must be -1, or 1 to {len(layers)}, got {num_layers}")
            found.append(
                np.hstack([*map(dk.asnumpy, layers[: None if num_layers < 0 else num_layers])])
            )
        return found if len(found) > 1 else found[0]
