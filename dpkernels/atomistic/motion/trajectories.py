"""`dynamics`: the host queues steps, and meets the device at each frame."""

import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from ase import Atoms, units

import dpkernels as dk
from dpkernels.atomistic.arguments import (
    expect_amount,
    expect_calculator,
    expect_count,
    free_atoms,
)
from dpkernels.atomistic.calculator import PotentialCalculator
from dpkernels.atomistic.committee import Mean
from dpkernels.atomistic.motion import verlet
from dpkernels.atomistic.motion.verlet import FAULT, LEFT, STEP, WAITING
from dpkernels.atomistic.neighbours.coordinates import angstroms_of, unit_on
from dpkernels.atomistic.neighbours.selection import Facts, limits_of
from dpkernels.atomistic.results import NOT_FINITE, results_of, with_results
from dpkernels.atomistic.stepping.field import Plan, Weights
from dpkernels.atomistic.stepping.sites import Sites
from dpkernels.atomistic.structure import capacity_for, listed_atoms, species_of

_LONGEST_UNWATCHED = 1000  # steps
_FAULTS = {
    verlet.TOO_FAST: f"an atom moved by over {verlet.LONGEST_MOVE:g} angstrom in one step",
    verlet.NOT_FINITE: NOT_FINITE,
}


class _Integrator(NamedTuple):
    timestep: float
    decay: float
    warmth: float
    seed: int


def _steps_so_far(atoms: Atoms) -> int:
    step = atoms.info.get("step")
    return int(step) if isinstance(step, numbers.Integral) else 0


def _masses(number: int, atoms: Atoms) -> np.ndarray:
    masses = atoms.get_masses()
    if not (np.isfinite(atoms.get_momenta()).all() and ((masses > 0) & (masses < math.inf)).all()):
        raise ValueError(f"dynamics: structure {number} needs finite momenta and positive masses")
    return masses * free_atoms("dynamics", number, atoms)


class _Run:
    """How a stretch is computed follows from the frame before it alone, so a run that starts from
    that frame repeats it bit for bit."""

    _weights: Weights

    def __init__(
        self, calculator: PotentialCalculator, structures: Sequence[Atoms], integrator: _Integrator
    ) -> None:
        self._field, self._neighbours = calculator._recalled().field, calculator._neighbours()
        model, self._integrator = self._field.model, integrator
        self._committee = calculator if isinstance(model, Mean) else None
        self._structures = [atoms.copy() for atoms in structures]
        with model._naming_the_fault(structures):
            numbers = np.concatenate([atoms.numbers for atoms in structures])
            self._species = species_of(numbers, model.element_rows)
            self._neighbours.place(structures)
            self._survey, self._facts = self._neighbours.counted(structures.__getitem__)
        masses = np.concatenate([_masses(*each) for each in enumerate(structures)])
        momenta = np.concatenate([x.get_momenta() for x in structures]) * (masses > 0)[:, None]
        real = model.device.narrowed(np.float64)
        self._masses, self._momenta = (dk.asarray(x, real, model.device) for x in (masses, momenta))
        self._sites = Sites.of(model, self._species)
        self._clocks = np.zeros((len(structures), 4), np.int64)
        self._clocks[:, STEP] = [*map(_steps_so_far, structures)]
        self._plan, self._capacity, self._is_settled = Plan(None, None, None), 0, False

    def _room(self) -> int:
        edges = int(self._facts.ends[-1])
        return capacity_for(edges + edges // 16 + 16 * math.isqrt(edges))

    def _replan(self) -> None:
        capacity, shortest = self._room(), float(self._facts.shortest.min())
        plan = self._field.steady_plan(self._sites, capacity, shortest)
        self._is_settled &= capacity == self._capacity and plan.is_like(self._plan)
        self._plan, self._capacity = plan, capacity

    def _settle(self) -> None:
        """The forces that a stretch starts from."""
        self._replan()
        if not self._is_settled or not self._weights.are_those_of(self._field.model):
            self._survey, pairs = self._neighbours.survey_and_pairs(self._capacity)
            self._field.bundle(self._sites, pairs)
            found = self._field.found(self._plan, self._sites, pairs)
            self._field.mend(found, self._plan, self._sites, pairs)
            self._tallies = found.tallies
            self._weights, self._is_settled = Weights(self._field.model), True

    def _queue(self, steps: int) -> None:
        frames, device = self._neighbours.frames, self._field.model.device
        clocks, atoms = dk.asarray(self._clocks, device=device, copy=True), len(self._masses)
        limits = limits_of(self._neighbours.room, self._capacity, self._plan.shortest)
        for _ in range(steps):
            dk.launch(
                verlet.kick_and_drift, atoms, frames.owners, frames.firsts, self._masses,
                self._tallies, *self._integrator, unit_on(device), clocks, self._momenta,
                frames.positions,
            )  # fmt: skip
            self._survey, pairs = self._neighbours.survey_and_pairs(self._capacity)
            found = self._field.found(self._plan, self._sites, pairs)
            judged = self._survey.facts, limits, found.flag
            dk.launch(
                verlet.finish_kick, atoms, frames.owners, self._masses, found.tallies, *judged,
                self._integrator.timestep, clocks, self._momenta, self._tallies,
            )  # fmt: skip
            dk.launch(verlet.tick, len(clocks), *judged, clocks)
        self._clocks, self._facts = dk.asnumpy(clocks).copy(), Facts.of(self._survey)
        if not self._clocks[:, FAULT].any():
            self._field.mend(found, self._plan, self._sites, pairs)

    def _moved(self) -> list[Atoms]:
        ends = np.cumsum([*map(len, self._structures)])[:-1]
        parts = angstroms_of(self._neighbours.frames.positions), dk.asnumpy(self._momenta)
        moved = [atoms.copy() for atoms in self._structures]
        for atoms, positions, momenta in zip(moved, *(np.split(x, ends) for x in parts)):
            atoms.positions = positions
            atoms.set_momenta(momenta, apply_constraint=False)
        return moved

    def _blown_up(self, number: int, cause: object) -> RuntimeError:
        which = f"structure {number}" if len(self._clocks) > 1 else "the run"
        return RuntimeError(
            f"dynamics: {which} blew up at step {self._clocks[number, STEP] + 1}: {cause}. Shorten "
            f"the timestep of {self._integrator.timestep / units.fs:g} fs, or relax the structure"
        )

    def _recover(self) -> None:
        """Make room for the structures that wait."""
        for number in np.flatnonzero(self._clocks[:, FAULT]):
            raise self._blown_up(number, _FAULTS[self._clocks[number, FAULT]])
        if not self._clocks[:, WAITING].any():
            return
        moved = self._moved()
        for number in self._neighbours.suspects(self._facts):
            try:
                self._neighbours.expect_usable(moved[number], self._facts.faulty[number])
            except ValueError as error:
                raise self._blown_up(number, error) from None
        self._survey, self._facts = self._neighbours.counted(moved.__getitem__)
        self._replan()

    def advanced(self, steps: int) -> list[Atoms]:
        self._settle()
        self._clocks[:, LEFT] = steps
        while left := int(self._clocks[:, LEFT].max()):
            self._queue(min(left, _LONGEST_UNWATCHED))
            self._recover()
        moved, tallies = self._moved(), dk.asnumpy(self._tallies)
        for atoms, step in zip(moved, self._clocks[:, STEP].tolist()):
            atoms.info["step"] = step
        if self._committee:
            return [*map(with_results, moved, self._committee.evaluate(moved))]
        return [
            *map(with_results, moved, results_of(self._field.model, moved, self._species, tallies))
        ]


def dynamics(
    calculator: PotentialCalculator,
    atoms: Atoms | Iterable[Atoms],
    steps: int,
    timestep: float,
    every: int = 100,
    temperature_K: float | None = None,
    friction: float | None = None,
    seed: int = 0,
) -> Iterator[Atoms | list[Atoms]]:
    """Molecular dynamics from the atoms' own momenta, in ASE's units: at constant energy, or
    Langevin's with a temperature and a friction.

    It yields new Atoms with their results after each `every` steps and after the last, or a list of
    them for a list. Their `info["step"]` counts the steps, so a run from one continues this one.
    """
    expect_calculator("dynamics", calculator)
    for name, count, least in (("steps", steps, 0), ("every", every, 1), ("seed", seed, 0)):
        expect_count("dynamics", name, count, least)
    if (temperature_K is None) != (friction is None):
        raise ValueError(
            "dynamics: Langevin dynamics needs both temperature_K and friction, such as "
            "0.01 / ase.units.fs; at constant energy, give the atoms their momenta instead"
        )
    amounts = {"timestep": timestep, "temperature_K": temperature_K or 0, "friction": friction or 0}
    for name, amount in amounts.items():
        expect_amount("dynamics", name, amount)
    if not timestep:
        raise ValueError("dynamics: timestep must be above 0, such as ase.units.fs")
    decay = math.exp(-amounts["friction"] * timestep)
    warmth = units.kB * amounts["temperature_K"] * (1 - decay**2)
    integrator = _Integrator(float(timestep), decay, float(warmth), int(seed))
    if not (structures := listed_atoms("dynamics", atoms)):
        raise ValueError("dynamics needs at least one structure")
    run = _Run(calculator, structures, integrator)
    frames = (run.advanced(min(every, steps - done)) for done in range(0, steps, every))
    return (each[0] for each in frames) if isinstance(atoms, Atoms) else frames
