"""One rank's atoms and their ghosts, as an open cluster in arrays of few sizes.

The rows are the own atoms, padding, the ghosts, and padding. A ghost takes its features from the
own atom of which it is an image, or else from the one row that comes for its id.
"""

import math

import numpy as np
from ase import Atoms

import dpkernels as dk
from dpkernels.atomistic.lammps.routes import Routes, places_of
from dpkernels.atomistic.neighbours.coordinates import Frames, lengths_on, padded
from dpkernels.atomistic.neighbours.selection import Pairs
from dpkernels.atomistic.neighbours.skin import NeighbourList
from dpkernels.atomistic.results import NOT_FINITE
from dpkernels.atomistic.stepping.field import ForceField
from dpkernels.atomistic.stepping.halo import Halo, Shipping
from dpkernels.atomistic.stepping.sites import ENERGY, TALLY_WIDTH, Sites
from dpkernels.atomistic.structure import OverlapError, capacity_for


def _room(room: int, count: int, spare: float) -> int:
    """It changes rarely, since each size is traced."""
    if count <= room <= 2 * count + 64 and room:
        return room
    return capacity_for(count + int(spare * (count / 32 + 2 * math.sqrt(count))))


class Domain:
    def __init__(self, field: ForceField, neighbours: NeighbourList, routes: Routes | None) -> None:
        self._field, self._neighbours, self.routes = field, neighbours, routes
        self._known: tuple[np.ndarray, ...] = ()
        self._nodes = self._ghosts = self._wanted = self._arrivals = self._edges = 0  # their room
        self._present = np.zeros(0, np.int64)

    def _halo_for(self, own: np.ndarray, ghosts: np.ndarray) -> Halo:
        """Of their ids."""
        sources, shipping, wanted = places_of(ghosts, own), None, np.zeros(0, np.int64)
        if self.routes is not None:
            coming, wanted = self.routes.lay_out(own, np.unique(ghosts[sources < 0]))
            self._arrivals = _room(self._arrivals, len(coming), 2)
            sources = np.where(sources < 0, self._nodes + places_of(ghosts, coming), sources)
            shipping = Shipping(self.routes.number, self._arrivals)
        self._wanted = _room(self._wanted, len(wanted), 2)
        rows = padded(wanted, self._wanted), padded(sources, self._ghosts)
        return Halo(shipping, *(dk.asarray(x, np.int64, self._field.model.device) for x in rows))

    def _lay_out(self, ids: np.ndarray, species: np.ndarray, count: np.ndarray) -> None:
        model, self._atoms = self._field.model, np.flatnonzero(species >= 0)
        own, ghosts = self._atoms[self._atoms < count], self._atoms[self._atoms >= count]
        self._nodes = _room(self._nodes, len(own), self.routes is not None)
        self._ghosts = _room(self._ghosts, len(ghosts), 2)
        self._rows = np.concatenate([np.arange(len(own)), self._nodes + np.arange(len(ghosts))])
        self._halo, size = self._halo_for(ids[own], ids[ghosts]), self._nodes + self._ghosts
        self._present = np.union1d(self._present, species[self._atoms])
        present = self._present if len(self._present) else np.zeros(1, np.int64)
        by_row, owners = np.full(size, present[0]), np.full(size, -1, np.int32)
        by_row[self._rows], owners[self._rows] = species[self._atoms], 0
        self._sites = Sites.of(model, by_row, None, present)._replace(nodes=self._nodes)
        self._positions, box = np.zeros((size, 3)), np.eye(3)[None] * self._neighbours.radius
        frames = Frames.of(model.device, self._positions, box, np.zeros((1, 3), bool), [size])
        owned = frames._replace(owners=dk.asarray(owners, device=model.device))
        self._neighbours.start(owned, self._nodes)

    def place(self, ids: np.ndarray, species: np.ndarray, count: int) -> None:
        """The first `count` atoms are the rank's own. A species of -1 is another pair style's."""
        now = ids, species, np.array(count)
        changed = not self._known or not all(map(np.array_equal, now, self._known))
        if self.routes.anywhere(changed) if self.routes else changed:
            self._lay_out(*now)
            self._known = tuple(each.copy() for each in now)

    def _pairs(self, positions: np.ndarray) -> tuple[Pairs, float]:
        neighbours, self._positions[self._rows] = self._neighbours, positions[self._atoms]
        on_device = lengths_on(self._field.model.device, self._positions)
        neighbours.frames = neighbours.frames._replace(positions=on_device)
        try:
            survey, facts = neighbours.counted(lambda _: Atoms(positions=positions[self._atoms]))
        except OverlapError as error:
            first, second = self._known[0][self._atoms[list(error.atoms)]]
            raise ValueError(f"the atoms with the ids {first} and {second} overlap") from None
        self._edges = _room(self._edges, int(facts.ends[0]), 1)
        return neighbours.pairs(survey, self._edges), float(facts.shortest[0])

    def tallies(self, positions: np.ndarray) -> np.ndarray:
        """For each atom and ghost. The ghosts' forces and virials belong to their owners."""
        field, (pairs, shortest) = self._field, self._pairs(positions)
        plan = field.steady_plan(self._sites, self._edges, shortest)
        by_row = dk.asnumpy(field.tallies(plan, self._sites, pairs, self._halo))
        found = np.zeros((len(positions), TALLY_WIDTH))
        found[self._atoms] = by_row[self._rows]
        if not np.isfinite(found).all():
            raise ValueError(NOT_FINITE)
        if field.model.reference_energies is not None:
            found[:, ENERGY] += np.asarray(field.model.reference_energies)[self._known[1]]
        return found
