"""A neighbour list with a skin: it keeps candidates from past the cutoff, and searches again only
when an atom that is no candidate could have come within it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from ase import Atoms

import dpkernels as dk
from dpkernels import Array, o3
from dpkernels.atomistic.neighbours.cells import Cells
from dpkernels.atomistic.neighbours.kernels import Frames, Grid, candidates_within, edges_within
from dpkernels.atomistic.structure import Structure
from dpkernels.extending import Device, edges_of

_MARGIN = 1e-3  # angstroms, for rounding


class Pairs(NamedTuple):
    """Edges in the order of their receivers. Those past `used` are padding."""

    receivers: Array
    senders: Array
    vectors: Array
    used: int

    def structure(self, species: Array) -> Structure:
        edges = edges_of(self.receivers, self.senders, len(species), len(species), self.used)
        return Structure(species, *self[:3], o3.Graph.holding([edges]))


class _Search(NamedTuple):
    cells: Cells  # with wrapped fractions
    owners: Array
    found: tuple[Array, Array]


class NeighbourList:
    def __init__(self, cutoff: float, skin: float, device: Device, dtype: np.dtype) -> None:
        if not 0 <= skin < math.inf:
            raise ValueError(f"the skin must be a length of at least 0, got {skin}")
        self._cutoff, self._radius = cutoff, cutoff + skin + 2 * _MARGIN
        self._device, self._precision = device, dtype
        self._last: _Search | None = None
        self.searches = 0

    def _wraps_if_current(self, cells: Cells) -> np.ndarray | None:
        """A pair that was at least the radius apart is now at least that, times the cell's least
        stretch, less both atoms' moves."""
        if self._last is None:
            return None
        then = self._last.cells
        if not (np.array_equal(then.counts, cells.counts) and np.array_equal(then.pbc, cells.pbc)):
            return None
        wraps = cells.wraps(near=then.fractions)
        stretch = np.linalg.svd(np.linalg.solve(then.boxes, cells.boxes), compute_uv=False)[:, -1]
        nearest = stretch * self._radius - 2 * cells.farthest(
            cells.fractions - wraps - then.fractions
        )
        return wraps if (nearest >= self._cutoff + _MARGIN).all() else None

    def _frames(self, cells: Cells, wraps: np.ndarray, owners: Array) -> Frames:
        places, bases = cells.places(wraps)
        on_device = dk.asarray(places, device=self._device)
        return Frames(
            on_device, owners, dk.asarray(bases.astype(self._precision), device=self._device)
        )

    def pairs(self, structures: Sequence[Atoms]) -> Pairs:
        """The structures' atoms are numbered end to end."""
        cells = Cells.of(structures)
        if (wraps := self._wraps_if_current(cells)) is not None and self._last is not None:
            frames = self._frames(cells, wraps, self._last.owners)
        else:
            cells.refuse_crowding(structures, self._cutoff)
            self._last, wraps = None, cells.wraps()
            frames = self._frames(cells, wraps, dk.asarray(cells.owners, np.int64, self._device))
            grid = Grid(*(dk.asarray(x, np.int64, self._device) for x in cells.grid(self._radius)))
            wrapped = cells._replace(fractions=cells.fractions - wraps)
            self._last = _Search(
                wrapped, frames.owners, candidates_within(frames, grid, self._radius)
            )
            self.searches += 1
        return Pairs(*edges_within(frames, *self._last.found, self._cutoff))
