"""The host's part of a search: several structures' atoms, in the coordinates of their cells."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from ase import Atoms

from dpkernels.atomistic.neighbours.kernels import MOST_IMAGES, PERIOD
from dpkernels.atomistic.structure import (
    MAX_CROWDING,
    SKEWED,
    THINNEST_CELL,
    box_of,
    expect_placed,
    refuse_crowding,
)

_MOST_BINS = 2**15  # along one direction of one structure


def _boxes(structures: Sequence[Atoms], pbc: np.ndarray) -> np.ndarray:
    """`box_of` for each, where most cells are kept as they are."""
    boxes = np.array([atoms.cell.array for atoms in structures])
    finite = np.isfinite(boxes).all((1, 2))
    boxes[~pbc.any(1) | ~finite] = np.eye(3)
    sides = np.linalg.svd(boxes, compute_uv=False)
    upright = np.linalg.norm(boxes, axis=2).prod(1) <= SKEWED * sides.prod(1)  # however long
    plain = upright & (sides[:, 2] >= THINNEST_CELL)
    for number in np.flatnonzero(~(plain & finite & (pbc.all(1) | ~pbc.any(1)))):
        boxes[number] = box_of(structures[number])
    return boxes


def _times(rows: np.ndarray, matrices: np.ndarray, owners: np.ndarray) -> np.ndarray:
    if len(matrices) == 1:
        return rows @ matrices[0]
    return np.einsum("ni,nij->nj", rows, matrices[owners])


class Cells(NamedTuple):
    """Along an open direction a box is one angstrom wide."""

    fractions: np.ndarray
    owners: np.ndarray
    counts: np.ndarray
    boxes: np.ndarray
    pbc: np.ndarray

    @staticmethod
    def of(structures: Sequence[Atoms]) -> "Cells":
        counts = np.array([len(atoms) for atoms in structures])
        if not counts.all():
            raise ValueError("the structure has no atoms")
        positions = np.concatenate([atoms.positions for atoms in structures])
        expect_placed(positions)
        pbc = np.array([atoms.pbc for atoms in structures])
        boxes, owners = _boxes(structures, pbc), np.repeat(np.arange(len(counts)), counts)
        return Cells(_times(positions, np.linalg.inv(boxes), owners), owners, counts, boxes, pbc)

    @property
    def firsts(self) -> np.ndarray:
        return np.cumsum(self.counts) - self.counts

    @property
    def heights(self) -> np.ndarray:
        return 1 / np.linalg.norm(np.linalg.inv(self.boxes), axis=1)

    def per_atom(self, values: np.ndarray) -> np.ndarray:
        return values if len(values) == 1 else values[self.owners]

    def refuse_crowding(self, structures: Sequence[Atoms], cutoff: float) -> None:
        images = 1 / np.prod(np.minimum(self.heights / cutoff, 1), 1, where=self.pbc)
        for n in np.flatnonzero(self.counts * images > MAX_CROWDING):
            refuse_crowding(structures[n].positions, self.boxes[n], self.pbc[n], cutoff)

    def wraps(self, near: np.ndarray | None = None) -> np.ndarray:
        """The whole cells to take from each fraction, to bring it into the cell or `near`."""
        whole = np.floor(self.fractions) if near is None else np.rint(self.fractions - near)
        return whole * self.per_atom(self.pbc)

    def farthest(self, steps: np.ndarray) -> np.ndarray:
        """In each structure, the longest of these changes of fractions, in angstroms."""
        moves = _times(steps, self.boxes, self.owners)
        return np.sqrt(np.maximum.reduceat(np.einsum("ni,ni->n", moves, moves), self.firsts))

    def places(self, wraps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Integer coordinates, and the bases that make lengths of them."""
        scales, inside = np.full(self.pbc.shape, float(PERIOD)), self.wraps()
        if not self.pbc.all():
            largest = np.maximum.reduceat(np.abs(self.fractions), self.firsts)
            scales = np.where(self.pbc, scales, 2.0 ** (60 - np.frexp(largest + 1)[1]))
        places = np.rint((self.fractions - inside) * self.per_atom(scales)).astype(np.int64)
        return places + (inside - wraps).astype(np.int64) * PERIOD, self.boxes / scales[:, :, None]

    def grid(self, radius: float) -> list[np.ndarray]:
        """The fields of a `Grid` whose bins are at least `radius` wide, where the cell is."""
        fractions = self.fractions - self.wraps()
        lowest = np.minimum.reduceat(fractions, self.firsts) * ~self.pbc
        extents = np.maximum(np.maximum.reduceat(fractions, self.firsts) - lowest, radius)
        extents = np.where(self.pbc, 1, extents)
        widths = extents * self.heights
        shape = np.clip(widths // radius, 1, _MOST_BINS).astype(np.int64)
        reach = np.ceil(radius * shape / widths).astype(np.int64)
        if reach.max() >= MOST_IMAGES:
            raise ValueError(
                f"the cutoff and skin of {radius:g} angstroms span {reach.max():,} cells, "
                f"and the limit is {MOST_IMAGES - 1}"
            )
        bins = (fractions - self.per_atom(lowest)) * self.per_atom(shape / extents)
        bins = np.minimum(bins.astype(np.int64), self.per_atom(shape) - 1)
        sizes, (_, nb, nc) = shape.prod(1), self.per_atom(shape).T
        offsets = np.cumsum(sizes) - sizes
        numbers = self.per_atom(offsets) + (bins[:, 0] * nb + bins[:, 1]) * nc + bins[:, 2]
        order = np.argsort(numbers, kind="stable")
        layouts = np.stack([shape, reach, self.pbc, np.repeat(offsets[:, None], 3, 1)], 1)
        return [layouts, bins, order, numbers[order]]
