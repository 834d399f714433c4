"""One step of a calculator, and what it keeps for the next. What is kept changes no result."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from ase import Atoms

import dpkernels as dk
from dpkernels import Array
from dpkernels.atomistic.neighbourhood import Composition, Neighbourhood, RadialTable, Tabulation
from dpkernels.atomistic.neighbours.skin import Pairs
from dpkernels.atomistic.potential import Params, Potential, atomic_virials, forces_of
from dpkernels.atomistic.refining import REFINEMENTS, Verdicts, marks_of
from dpkernels.atomistic.splines import Knots
from dpkernels.atomistic.structure import species_of
from dpkernels.extending import compiled, is_bundling

T = TypeVar("T")

_FEWEST_FOR_SPLINES = 24  # atoms, whose edges cost the networks as much as the coarsest knots do


def _step(
    model: Potential, knots: Knots | None, params: Params, species: Array,
    composition: Composition, pairs: Pairs,
) -> tuple[Array, Array, Array, Array | None]:  # fmt: skip
    structure, tabulation = (
        pairs.structure(species),
        knots and Tabulation(knots, composition, False, []),
    )
    pulls, energies = model._pulls(params, structure, tabulation, whole=False)
    marks = tabulation and marks_of(tabulation.tables, tabulation.knots)
    return energies, forces_of(pulls, structure), atomic_virials(pulls, structure), marks


def _probe(
    model: Potential, knots: Knots, params: Params, species: Array, composition: Composition,
    pairs: Pairs,
) -> list[RadialTable]:  # fmt: skip
    tabulation = Tabulation(knots, composition, True, [])
    model.site_energies(params, Neighbourhood(pairs.structure(species), tabulation))
    return tabulation.tables


class _Elements(NamedTuple):
    numbers: np.ndarray
    species: np.ndarray
    present: tuple[int, ...]
    on_device: tuple[Array, Composition]

    @staticmethod
    def of(model: Potential, numbers: np.ndarray) -> "_Elements":
        species = species_of(numbers, model.element_rows)
        present, kinds = np.unique(species, return_inverse=True)
        placed = [dk.asarray(each, np.int64, model.device) for each in (species, present)]
        composition = Composition(placed[1], dk.asarray(kinds, np.int32, model.device))
        return _Elements(numbers.copy(), species, tuple(present), (placed[0], composition))


class Stepper:
    def __init__(self, model: Potential, jit: bool, splines: bool | None) -> None:
        self.model, self._jit, self._splines = model, jit, splines
        self._compiled = compiled(_step, (0, 1))
        self._elements: _Elements | None = None
        self.verdicts = Verdicts()

    def elements(self, structures: Sequence[Atoms]) -> _Elements:
        numbers = np.concatenate([atoms.numbers for atoms in structures])
        if self._elements is None or not np.array_equal(self._elements.numbers, numbers):
            self._elements = _Elements.of(self.model, numbers)
        return self._elements

    def _run(
        self, function: Callable[..., T], elements: _Elements, pairs: Pairs, knots: Knots | None
    ) -> T:
        arguments = (self.model, knots, self.model.params, *elements.on_device, pairs)
        if not self._jit:
            return function(*arguments)
        run = compiled(function, (0, 1)) if function is _probe else self._compiled
        return run(*arguments)  # type: ignore[return-value]

    def _knots(self, size: float) -> list[Knots]:
        """Those that so many atoms repay, from coarse to fine."""
        model = self.model
        if self._splines is None:
            repaid = size // _FEWEST_FOR_SPLINES if model.dtype == np.float32 else 0
        else:
            repaid = REFINEMENTS[-1] * self._splines
        found = (Knots.up_to(model.cutoff, model.kink, n) for n in REFINEMENTS if n <= repaid)
        return [knots for knots in found if knots]

    def _tabulation(self, elements: _Elements, pairs: Pairs, size: float) -> Tabulation | None:
        """With the coarsest knots that are right for these edges."""
        if not (choices := self._knots(size)) or not pairs.vectors.size:
            return None
        shortest = float(dk.asnumpy(dk.min(dk.sum(dk.square(pairs.vectors), 1)))) ** 0.5
        for knots in choices:
            tabulation = Tabulation(knots, elements.on_device[1], False, [])
            probe = functools.partial(self._run, _probe, elements, pairs, knots)
            if self.verdicts.shortest(tabulation, elements.present, probe) <= shortest:
                return tabulation
        return None

    def __call__(self, elements: _Elements, pairs: Pairs) -> list[np.ndarray]:
        """Each atom's energy, force and virial."""
        run, size = functools.partial(self._run, _step, elements, pairs), len(elements.numbers)
        if is_bundling() and (choices := self._knots(2**31)):  # other structures' kernels
            self._tabulation(elements, pairs, 2**31)
            run(choices[0])
            run(None)
        tabulation = self._tabulation(elements, pairs, size)
        *found, marks = run(tabulation and tabulation.knots)
        if tabulation and not self.verdicts.hold_for(tabulation, elements.present, marks):
            self.verdicts = Verdicts()
            if (again := self._tabulation(elements, pairs, size)) is None or again[0] != tabulation[
                0
            ]:
                *found, _ = run(again and again.knots)
        return [dk.asnumpy(each).astype(np.float64) for each in found]
