"""The structures that are being relaxed now, in arrays of fixed sizes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from ase import Atoms

import dpkernels as dk
from dpkernels import Array
from dpkernels.atomistic.motion import lbfgs
from dpkernels.atomistic.neighbours.coordinates import (
    Frames,
    angstroms_of,
    lengths_on,
    padded,
    unit_on,
)
from dpkernels.atomistic.neighbours.selection import Survey
from dpkernels.atomistic.potential import Potential
from dpkernels.atomistic.stepping.sites import TALLY_WIDTH, Sites

_TEAM = {"cpu": 1, "gpu": 128}
_ROUNDING = 4  # units in the last place of an atom's energy


class Entry(NamedTuple):
    number: int  # among those given
    atoms: Atoms
    species: np.ndarray
    free: np.ndarray
    box: np.ndarray


def _first_numbers(entry: Entry, cell: bool) -> np.ndarray:
    numbers, size = np.zeros(lbfgs.NUMBERS), len(entry.atoms)
    numbers[lbfgs.SOFTNESS], numbers[lbfgs.SCALE] = lbfgs.FIRST_SOFTNESS, 2 * size**0.5
    if cell:  # the box's open sides are at right angles to its periodic ones
        pbc = entry.atoms.pbc
        projector = np.eye(3) if pbc.all() else np.linalg.solve(entry.box, entry.box * pbc[:, None])
        numbers[lbfgs.PROJECTOR :][:9] = projector.ravel()
    return numbers


class Progress(NamedTuple):
    """Of the entries, on the host. A structure's rows are its atoms and then its box."""

    trials: np.ndarray
    bases: np.ndarray
    tallies: np.ndarray
    counts: np.ndarray
    numbers: np.ndarray


class Batch:
    def __init__(
        self, model: Potential, present: np.ndarray, room: tuple[int, int], cell: bool
    ) -> None:
        """`room` is for atoms and for structures."""
        self._model, self._present, self.room, self._cell = model, present, room, cell
        self._real, self._rows = model.device.narrowed(np.float64), room[0] + 3 * room[1]
        self._vectors = dk.zeros((self._rows, lbfgs.VECTORS, 3), self._real, model.device)
        self.entries: list[Entry] = []

    @property
    def sizes(self) -> np.ndarray:
        return np.array([len(each.species) for each in self.entries], np.int64)

    def _is_atom(self) -> np.ndarray:
        runs = np.column_stack([self.sizes, np.full(len(self.entries), 3)]).ravel()
        return np.repeat(np.arange(len(runs)) % 2 == 0, runs)

    def statuses(self) -> np.ndarray:
        return dk.asnumpy(self._counts)[: len(self.entries), lbfgs.STATUS]

    def progress(self) -> Progress:
        is_atom, count = self._is_atom(), len(self.entries)
        trials, atoms = np.empty((len(is_atom), 3)), len(is_atom) - 3 * count
        trials[is_atom] = angstroms_of(self.frames.positions)[:atoms]
        trials[~is_atom] = angstroms_of(self.frames.boxes)[:count].reshape(-1, 3)
        states = (dk.asnumpy(each)[:count] for each in (self._counts, self._numbers))
        bases = angstroms_of(self._bases)[: len(is_atom)]
        return Progress(trials, bases, dk.asnumpy(self._tallies)[:atoms], *states)

    def refill(
        self, progress: Progress | None, stays: np.ndarray, joining: Sequence[Entry]
    ) -> None:
        """The optimizer's history stays on the device."""
        rows = np.concatenate(
            [np.empty((0, 3)), *(x for e in joining for x in (e.atoms.positions, e.box))]
        )
        parts = [
            rows,
            rows,
            np.zeros((len(rows) - 3 * len(joining), TALLY_WIDTH)),
            np.zeros((len(joining), lbfgs.COUNTS), np.int64),
            np.reshape([_first_numbers(each, self._cell) for each in joining], (-1, lbfgs.NUMBERS)),
        ]
        kept_rows = np.flatnonzero(np.repeat(stays, self.sizes + 3))
        if progress is not None:
            kept = (kept_rows, kept_rows, np.repeat(stays, self.sizes), stays, stays)
            parts = [np.concatenate([x[at], new]) for x, at, new in zip(progress, kept, parts)]
        self.entries = [*(each for each, kept in zip(self.entries, stays) if kept), *joining]
        self._vectors = dk.take(self._vectors, padded(kept_rows, self._rows), 0)
        self._upload(Progress(*parts))

    def _upload(self, progress: Progress) -> None:
        model, (atoms, structures), is_atom = self._model, self.room, self._is_atom()
        device, boxes = model.device, progress.trials[~is_atom].reshape(-1, 3, 3)
        pbc = np.array([each.atoms.pbc for each in self.entries])
        self.frames = Frames.of(device, progress.trials[is_atom], boxes, pbc, self.sizes, self.room)
        species = np.concatenate([each.species for each in self.entries])
        self.sites = Sites.of(model, species, atoms, self._present)
        free = np.concatenate([each.free for each in self.entries])
        self._free = dk.asarray(padded(free, atoms), self._real, device)
        self._bases = lengths_on(device, padded(progress.bases, self._rows))
        self._tallies = dk.asarray(padded(progress.tallies, atoms), model.dtype, device)
        self._counts = dk.asarray(padded(progress.counts, structures, lbfgs.DONE), "i8", device)
        self._numbers = dk.asarray(padded(progress.numbers, structures), self._real, device)

    def step(self, found: Array, survey: Survey, limits: tuple, fmax: float, steps: int) -> None:
        frames, model, team = self.frames, self._model, _TEAM[self._model.device.tuning]
        rounding = _ROUNDING * float(np.finfo(model.dtype).eps)
        dk.launch(
            lbfgs.take_step, team * len(self.entries), frames.firsts, self._free, found,
            survey.facts, limits, fmax, steps, rounding, unit_on(model.device), self._counts,
            self._numbers, self._vectors, self._bases, self._tallies, frames.owners, frames.boxes,
            frames.positions, team, local_size=team if team > 1 else None,
        )  # fmt: skip
