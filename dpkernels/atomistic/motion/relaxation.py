"""`relax`: a queue of structures passes through one batch, whose shapes stay the same."""

import collections
import math
import warnings
from collections.abc import Iterable, Sequence

import numpy as np
from ase import Atoms
from tqdm.auto import tqdm

from dpkernels.atomistic.arguments import (
    expect_amount,
    expect_calculator,
    expect_count,
    free_atoms,
)
from dpkernels.atomistic.calculator import PotentialCalculator
from dpkernels.atomistic.motion import lbfgs
from dpkernels.atomistic.motion.batch import Batch, Entry, Progress
from dpkernels.atomistic.neighbours.coordinates import boxes_of
from dpkernels.atomistic.neighbours.selection import Facts, limits_of
from dpkernels.atomistic.results import NOT_FINITE, results_of, with_results
from dpkernels.atomistic.stepping.field import WHOLE_BYTES, ForceField
from dpkernels.atomistic.structure import capacity_for, host_edges, listed_atoms, species_of
from dpkernels.plumbing.interrupts import uninterrupted

_BUSY = {"cpu": 64, "gpu": 16}  # atoms for each compute unit, from which on a device is kept busy
_BATCHES = 6  # in the queue, so that the slowest structures do not run in a large empty batch
_SPARE_EDGES = 1.2
_IDLE_SHARE = 0.1  # of the batch, at which waiting structures join


def _failed(atoms: Atoms, cause: object) -> Atoms:
    atoms = atoms.copy()
    atoms.info.update(converged=False, error=str(cause))
    return atoms


def _at(entry: Entry, rows: np.ndarray) -> Atoms:
    """The box may be a shorter basis of the cell's lattice, so the cell takes its strain."""
    atoms = entry.atoms.copy()
    atoms.positions = rows[:-3]
    if np.abs(change := rows[-3:] - entry.box).max() > 1e-9:
        atoms.cell[:] += atoms.cell.array @ np.linalg.solve(entry.box, change)
    return atoms


def _atoms_at_once(
    field: ForceField, present: np.ndarray, entries: Sequence[Entry], edges: float
) -> int:
    """`edges` are those of an atom."""
    device, total = field.model.device, sum(len(each.species) for each in entries)
    wanted = min(total, max(total // _BATCHES, _BUSY[device.tuning] * device.limits.compute_units))
    tables, _ = field.tables_for(tuple(present.tolist()), wanted, math.inf, long_run=True)
    per_atom = field.bytes_for(1, edges, tables is not None) + 24 * lbfgs.VECTORS
    return min(wanted, int(min(device.free_bytes() / 2, WHOLE_BYTES) / per_atom))


class _Relaxation:
    def __init__(self, calculator: PotentialCalculator, fmax: float, steps: int, bar: tqdm) -> None:
        self._field, self._neighbours = calculator._recalled().field, calculator._neighbours()
        self._fmax, self._steps, self._bar = fmax, steps, bar
        self._waiting: collections.deque[Entry] = collections.deque()
        self._batch: Batch | None = None
        self._faults: dict[int, object] = {}  # by place in the batch
        self.results: dict[int, Atoms] = {}

    def prepare(self, structures: Sequence[Atoms], cell: bool, batch_atoms: int | None) -> None:
        model, entries, edges = self._field.model, [], []
        free = [free_atoms("relax", *each) for each in enumerate(structures)]
        for number, atoms in enumerate(structures):
            try:
                species = species_of(atoms.numbers, model.element_rows)
                edges.append(len(host_edges(atoms, model.cutoff)[0]))
            except ValueError as error:
                self.results[number] = _failed(atoms, error)
                self._bar.update()
            else:
                (box,) = boxes_of([atoms], self._neighbours.radius)
                entries.append(Entry(number, atoms, species, free[number], box))
        if not entries:
            return
        sizes = [len(each.species) for each in entries]
        present = np.unique(np.concatenate([each.species for each in entries]))
        per_atom = _SPARE_EDGES * sum(edges) / sum(sizes)
        atoms_at_once = batch_atoms or _atoms_at_once(self._field, present, entries, per_atom)
        room = capacity_for(max(min(atoms_at_once, sum(sizes)), *sizes))
        self._capacity = capacity_for(int(max(per_atom * room, _SPARE_EDGES * max(edges))))
        self._waiting.extend(sorted(entries, key=lambda each: -len(each.species)))
        self._batch = Batch(model, present, (room, min(len(entries), room // min(sizes))), cell)

    def _collect(self, batch: Batch, progress: Progress, leaves: np.ndarray) -> None:
        model, sizes = self._field.model, batch.sizes
        for place, end in zip(np.flatnonzero(leaves), np.cumsum(sizes)[leaves]):
            entry, counts = batch.entries[place], progress.counts[place]
            atoms = _at(entry, progress.bases[end - sizes[place] + 3 * place : end + 3 * place + 3])
            status, evaluations = counts[lbfgs.STATUS], int(counts[lbfgs.EVALUATIONS])
            atoms.info.pop("error", None)
            atoms.info.update(
                converged=bool(status == lbfgs.CONVERGED), steps=max(evaluations - 1, 0)
            )
            if status == lbfgs.NOT_FINITE:
                atoms = _failed(atoms, NOT_FINITE)
            elif status == lbfgs.RUNNING:
                atoms = _failed(atoms, self._faults.get(place, "interrupted"))
            else:
                tallies = progress.tallies[end - sizes[place] : end]
                with_results(atoms, *results_of(model, [atoms], entry.species, tallies))
            self.results[entry.number] = atoms
        self._bar.update(int(leaves.sum()))

    def _swap(self, batch: Batch, leaves: np.ndarray) -> None:
        """The largest that waits joins first, and the smallest fill the gaps."""
        progress = batch.progress() if batch.entries else None
        if progress is not None:
            self._collect(batch, progress, leaves)
        self._faults = {}
        joining: list[Entry] = []
        space, places = batch.room[0] - batch.sizes[~leaves].sum(), batch.room[1] - (~leaves).sum()
        for end, take in ((0, self._waiting.popleft), (-1, self._waiting.pop)):
            while (
                self._waiting and len(joining) < places and len(self._waiting[end].species) <= space
            ):
                joining.append(take())
                space -= len(joining[-1].species)
        if not joining and leaves.all():
            batch.entries = []
            return
        batch.refill(progress, ~leaves, joining)
        self._neighbours.start(batch.frames)

    def _look_after(self, batch: Batch, facts: Facts, running: np.ndarray) -> None:
        """Structures whose edges do not fit wait for the others to finish, if there are any."""
        if suspects := [n for n in self._neighbours.suspects(facts) if running[n]]:
            rows = np.split(batch.progress().trials, np.cumsum(batch.sizes + 3))
            for place in suspects:
                try:
                    trial = _at(batch.entries[place], rows[place])
                    self._neighbours.expect_usable(trial, facts.faulty[place])
                except ValueError as error:
                    self._faults[place], running[place] = error, False
        if not running.any():
            return
        if (most := int(facts.most[running].max())) > self._neighbours.room:
            self._neighbours.make_room(most)
        edges = np.diff(facts.ends, prepend=0)[running]
        if edges[0] > self._capacity:
            self._capacity = capacity_for(int(_SPARE_EDGES * edges.sum()))

    def _step(self, batch: Batch) -> np.ndarray:
        """Returns which structures go on."""
        field, neighbours = self._field, self._neighbours
        survey, pairs = neighbours.survey_and_pairs(self._capacity)
        facts, running = Facts.of(survey), batch.statuses() == lbfgs.RUNNING
        facts, room = Facts(*(each[: len(running)] for each in facts)), neighbours.room
        capacity = self._capacity
        self._look_after(batch, facts, running)
        if (
            running.any()
            and not self._faults
            and (room, capacity) == (neighbours.room, self._capacity)
        ):
            found = field.checked(batch.sites, pairs, facts.shortest[running].min(), True)
            batch.step(found, survey, limits_of(room, capacity, 0), self._fmax, self._steps)
            running = batch.statuses() == lbfgs.RUNNING
        return running

    def run(self) -> None:
        batch, running = self._batch, np.zeros(0, bool)
        while batch and (batch.entries or self._waiting):
            idle = batch.sizes[~running].sum() >= _IDLE_SHARE * batch.room[0]
            if idle or self._faults or not running.any():
                with uninterrupted():
                    self._swap(batch, ~running)
            if batch.entries:
                running = self._step(batch)

    def give_up(self) -> None:
        if self._batch and self._batch.entries:
            everything = np.ones(len(self._batch.entries), bool)
            self._collect(self._batch, self._batch.progress(), everything)


def relax(
    calculator: PotentialCalculator,
    structures: Atoms | Iterable[Atoms],
    fmax: float = 0.05,
    steps: int = 500,
    cell: bool = False,
    *,
    batch_atoms: int | None = None,
    progress: bool = True,
) -> Atoms | list[Atoms]:
    """New Atoms at a minimum of the energy, with their results; a list of them for a list.

    `info["converged"]` says whether every force fell below `fmax` within `steps`, and with `cell`
    every row of the virial per atom too. A structure that cannot be relaxed has the reason in
    `info["error"]`, and no results. After Ctrl-C that is so for all that had not finished.
    """
    expect_calculator("relax", calculator)
    expect_amount("relax", "fmax", fmax)
    expect_count("relax", "steps", steps, 0)
    expect_count("relax", "batch_atoms", 1 if batch_atoms is None else batch_atoms, 1)
    listed = listed_atoms("relax", structures)
    with tqdm(desc="Relaxing", total=len(listed), unit=" structures", disable=not progress) as bar:
        relaxation = _Relaxation(calculator, float(fmax), int(steps), bar)
        try:
            relaxation.prepare(listed, cell, batch_atoms)
            relaxation.run()
        except KeyboardInterrupt:
            bar.close()
            relaxation.give_up()
            warnings.warn("relax was interrupted; it returns what has finished", stacklevel=2)
    results = relaxation.results
    found = [
        results[n] if n in results else _failed(x, "interrupted") for n, x in enumerate(listed)
    ]
    return found[0] if isinstance(structures, Atoms) else found
