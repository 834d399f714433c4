"""A neighbour list with a skin: it keeps candidates from past the cutoff, and searches again only
when an atom that is no candidate could have come within it."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from ase import Atoms

from dpkernels.atomistic.neighbours.candidates import (
    MARGIN,
    MOST_IMAGES,
    Candidates,
    search_where_stale,
)
from dpkernels.atomistic.neighbours.coordinates import Frames, boxes_of, lengths_on, positions_of
from dpkernels.atomistic.neighbours.selection import (
    MOST_EDGES,
    Facts,
    Pairs,
    Survey,
    listed,
    surveyed,
)
from dpkernels.atomistic.structure import MAX_CROWDING, capacity_for, host_edges, refuse_crowding
from dpkernels.extending import Device, compiled

_FIRST_ROOM = 32


def _searched(
    frames: Frames, found: Candidates, cutoff: float, radius: float, real: np.dtype
) -> Survey:
    search_where_stale(frames, found, cutoff, radius)
    return surveyed(frames, found, cutoff, real)


def _with_pairs(
    frames: Frames, found: Candidates, cutoff: float, radius: float, real: np.dtype, capacity: int
) -> tuple[Survey, Pairs]:
    survey = _searched(frames, found, cutoff, radius, real)
    return survey, listed(frames, found, survey.places, cutoff, real, capacity)


_survey, _pairs = compiled(_searched, (2, 3, 4)), compiled(listed, (3, 4, 5))
_survey_and_pairs = compiled(_with_pairs, (2, 3, 4, 5))


class NeighbourList:
    """Of the `frames` that it was last given, whose arrays the caller may change in place."""

    frames: Frames
    found: Candidates

    def __init__(self, cutoff: float, skin: float, device: Device, dtype: np.dtype) -> None:
        if not 0 <= skin < math.inf:
            raise ValueError(f"the skin must be a length of at least 0, got {skin}")
        self.cutoff, self.radius = cutoff, cutoff + skin + 2 * MARGIN
        self._device, self._precision = device, dtype
        self.room = _FIRST_ROOM  # for one atom's candidates
        self._layout: list[tuple[int, bytes]] = []
        self._cells: list[bytes] = []

    def start(self, frames: Frames, nodes: int | None = None) -> None:
        self.frames, self._layout = frames, []
        self.found = Candidates.empty(frames, nodes or len(frames.owners), self.room)

    def place(self, structures: Sequence[Atoms], atoms: int | None = None) -> None:
        """With room for so many atoms. Earlier candidates are kept if they may still serve."""
        positions, device = positions_of(structures), self._device
        layout = [(len(each), each.pbc.tobytes()) for each in structures]
        cells = [each.cell.array.tobytes() for each in structures]
        if layout == self._layout and atoms is None:
            self.frames = self.frames._replace(positions=lengths_on(device, positions))
            if cells != self._cells:
                boxes = lengths_on(device, boxes_of(structures, self.radius))
                self.frames = self.frames._replace(boxes=boxes)
        else:
            geometry = boxes_of(structures, self.radius), np.array([x.pbc for x in structures])
            room = None if atoms is None else (atoms, capacity_for(len(structures)))
            self.start(Frames.of(device, positions, *geometry, [*map(len, structures)], room))
        self._layout, self._cells = layout if atoms is None else [], cells

    def survey(self) -> Survey:
        return _survey(self.frames, self.found, self.cutoff, self.radius, self._precision)

    def pairs(self, survey: Survey, capacity: int) -> Pairs:
        arguments = (survey.places, self.cutoff, self._precision, capacity)
        return _pairs(self.frames, self.found, *arguments)

    def survey_and_pairs(self, capacity: int) -> tuple[Survey, Pairs]:
        arguments = (self.cutoff, self.radius, self._precision, capacity)
        return _survey_and_pairs(self.frames, self.found, *arguments)

    def make_room(self, most: int) -> None:
        self.room = capacity_for(most + most // 8)
        self.found = Candidates.empty(self.frames, len(self.found.counts), self.room)

    @staticmethod
    def suspects(facts: Facts) -> np.ndarray:
        """The structures that `expect_usable` may refuse."""
        return np.flatnonzero(facts.faulty | (facts.most > MAX_CROWDING // 2))

    def expect_usable(self, atoms: Atoms, is_faulty: bool) -> None:
        (box,) = boxes_of([atoms], 1)
        refuse_crowding(atoms.positions, box, atoms.pbc, self.cutoff)
        if is_faulty:
            host_edges(atoms, self.cutoff)
            raise ValueError(
                f"the cutoff and skin of {self.radius:g} angstroms span too many cells; "
                f"the limit is {MOST_IMAGES - 1}"
            )

    def counted(self, structure: Callable[[int], Atoms]) -> tuple[Survey, Facts]:
        """With room for all candidates. The function gives a structure, to name its fault."""
        while True:
            facts = Facts.of(survey := self.survey())
            for number in self.suspects(facts):
                self.expect_usable(structure(number), facts.faulty[number])
            if (most := int(facts.most.max())) <= self.room:
                break
            self.make_room(most)
        if facts.ends[-1] > MOST_EDGES:
            raise ValueError(f"the structures have more than {MOST_EDGES:,} pairs of neighbours")
        return survey, facts

    def pairs_of(
        self, structures: Sequence[Atoms], atoms: int | None = None
    ) -> tuple[Pairs, float]:
        """The edges, padded to a size that follows from their number, and the shortest length."""
        self.place(structures, atoms)
        survey, facts = self.counted(structures.__getitem__)
        return self.pairs(survey, capacity_for(int(facts.ends[-1]))), float(facts.shortest.min())
