"""Atoms as a graph of neighbours."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import vesin
from ase import Atoms
from ase.geometry import minkowski_reduce

import dpkernels as dk
from dpkernels import o3
from dpkernels.runtime.devices import DeviceLike
from dpkernels.runtime.geometry import Array

_OVERLAP = 1e-3  # angstroms
_THINNEST_CELL = 0.05
_SKEWED, _SINGULAR = 4, 1e10  # a cell's condition number
MAX_CROWDING = 1000  # diamond has 22 atoms in a cube of 5 angstroms
MAX_DISTANCE = 1e8
_LEAST_PADDING = 32


class Structure(NamedTuple):
    """Edge e goes from atom `senders[e]` to `receivers[e]`; `vectors[e]` points at the sender."""

    species: Any
    receivers: Array
    senders: Array
    vectors: Array
    graph: o3.Graph


def _box(atoms: Atoms) -> np.ndarray:
    """Short periodic cell vectors, with unit vectors across them for the open directions."""
    periodic = atoms.cell.array[atoms.pbc]
    if not np.isfinite(atoms.cell.array).all():
        raise ValueError(f"the cell is not finite: {atoms.cell.array.tolist()}")
    cell = type(atoms.cell)(atoms.cell.array * atoms.pbc[:, None])
    sides = np.linalg.svd(periodic, compute_uv=False) if len(periodic) else np.ones(1)
    if _SKEWED < sides[0] / max(sides[-1], 1e-300) < _SINGULAR:
        cell = cell.complete()
        cell[:] = minkowski_reduce(cell, atoms.pbc)[0] * atoms.pbc[:, None]
        sides = np.linalg.svd(cell.array[atoms.pbc], compute_uv=False)
    if sides[-1] < _THINNEST_CELL:
        raise ValueError(
            f"the cell {atoms.cell.array.tolist()} is singular along its periodic directions "
            f"{atoms.pbc.tolist()}; set a cell, or pbc=False"
        )
    return cell.complete().array


def _refuse_crowding(
    positions: np.ndarray, box: np.ndarray, pbc: np.ndarray, cutoff: float
) -> None:
    """Count the atoms, and their images, in bins about as large as the cutoff."""
    inverse = np.linalg.inv(box)
    per_cell = 1 / (cutoff * np.linalg.norm(inverse, axis=0))
    images = 1 / np.prod(np.minimum(per_cell, 1), where=pbc)
    if len(positions) * images <= MAX_CROWDING:
        return
    fractions = positions @ inverse
    bins = np.floor(np.where(pbc, fractions % 1, fractions) * per_cell) % 2**17
    crowd = images * np.unique(bins @ [1, 2**17, 2**34], return_counts=True)[1].max()
    if crowd > MAX_CROWDING:
        raise ValueError(
            f"the structure has about {crowd:,.0f} atoms in a cube as wide as the cutoff of "
            f"{cutoff:g}, and the limit is {MAX_CROWDING:,}; are its lengths in angstroms?"
        )


def capacity_for(edges: int) -> int:
    """At most a sixteenth more. It depends on nothing else, so neither does a result."""
    step = max(1 << max(edges.bit_length() - 5, 0), _LEAST_PADDING)
    return max(-(-edges // step), 1) * step


def neighbour_graph(
    atoms: Atoms, rows: Mapping[int, int], cutoff: float, device: DeviceLike, padded: bool = False
) -> Structure:
    if not len(atoms):
        raise ValueError("the structure has no atoms")
    species = np.array([rows.get(number, -1) for number in atoms.numbers.tolist()])
    if species.min() < 0:
        atom = atoms[int(species.argmin())]
        raise ValueError(
            f"atom {atom.index} is {atom.symbol} (Z = {atom.number}), "
            "an element that the model does not know"
        )
    if (unplaced := np.flatnonzero(~(np.abs(atoms.positions) < MAX_DISTANCE).all(1))).size:
        raise ValueError(
            f"the position of atom {unplaced[0]} is not finite, or past the limit of "
            f"{MAX_DISTANCE:g} angstroms: {atoms.positions[unplaced[0]]}"
        )
    box = _box(atoms)
    _refuse_crowding(atoms.positions, box, atoms.pbc, cutoff)
    search = vesin.NeighborList(cutoff=cutoff, full_list=True, sorted=True)
    receivers, senders, vectors, lengths = search.compute(atoms.positions, box, atoms.pbc, "ijDd")
    if lengths.size and lengths.min() < _OVERLAP:
        edge = lengths.argmin()
        raise ValueError(
            f"atoms {receivers[edge]} and {senders[edge]} overlap: "
            f"they are {lengths[edge]:.2g} angstroms apart"
        )
    ends = [each.astype(np.int64) for each in (receivers, senders)]
    capacity = capacity_for(len(vectors)) if padded else None
    graph = o3.Graph(ends[0], ends[1], len(atoms), device=device, capacity=capacity)
    if capacity is not None:
        extra = capacity - len(vectors)
        ends = [np.concatenate([each, np.zeros(extra, np.int64)]) for each in ends]
        vectors = np.concatenate([vectors, np.full((extra, 3), cutoff / 2)], dtype=np.float32)
    kinds, first, second = (dk.asarray(each, np.int64, device) for each in (species, *ends))
    return Structure(kinds, first, second, dk.asarray(vectors, np.float32, device), graph)
