"""Atoms as a graph of neighbours."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import vesin

import dpkernels as dk
from dpkernels import o3

_OVERLAP = 1e-3  # angstroms
_THINNEST_CELL = 0.05


class Structure(NamedTuple):
    """Edge e goes from atom `senders[e]` to `receivers[e]`; `vectors[e]` points at the sender."""

    species: Any
    receivers: Any
    senders: Any
    vectors: Any
    graph: o3.Graph


def _box(atoms: Any) -> np.ndarray:
    """The periodic cell vectors, with unit vectors across them for the open directions."""
    periodic = atoms.cell.array[atoms.pbc]
    if not np.isfinite(atoms.cell.array).all():
        raise ValueError(f"the cell is not finite: {atoms.cell.array.tolist()}")
    if len(periodic) and np.linalg.svd(periodic, compute_uv=False)[-1] < _THINNEST_CELL:
        raise ValueError(
            f"the cell {atoms.cell.array.tolist()} is singular along its periodic directions "
            f"{atoms.pbc.tolist()}; set a cell, or pbc=False"
        )
    return type(atoms.cell)(atoms.cell.array * atoms.pbc[:, None]).complete().array


def neighbour_graph(atoms: Any, elements: Sequence[int], cutoff: float, device: Any) -> Structure:
    if not len(atoms):
        raise ValueError("the structure has no atoms")
    rows = {number: row for row, number in enumerate(elements)}
    species = np.array([rows.get(number, -1) for number in atoms.numbers.tolist()])
    if species.min() < 0:
        atom = atoms[int(species.argmin())]
        raise ValueError(
            f"atom {atom.index} is {atom.symbol} (Z = {atom.number}), "
            "an element that the model does not know"
        )
    if (unplaced := np.flatnonzero(~np.isfinite(atoms.positions).all(1))).size:
        raise ValueError(
            f"the position of atom {unplaced[0]} is not finite: {atoms.positions[unplaced[0]]}"
        )
    search = vesin.NeighborList(cutoff=cutoff, full_list=True, sorted=True)
    receivers, senders, vectors, lengths = search.compute(
        atoms.positions, _box(atoms), atoms.pbc, "ijDd"
    )
    if lengths.size and lengths.min() < _OVERLAP:
        edge = lengths.argmin()
        raise ValueError(
            f"atoms {receivers[edge]} and {senders[edge]} overlap: "
            f"they are {lengths[edge]:.2g} angstroms apart"
        )
    species, receivers, senders = (
        dk.asarray(each, np.int64, device) for each in (species, receivers, senders)
    )
    graph = o3.Graph(receivers, senders, len(atoms))
    return Structure(species, receivers, senders, dk.asarray(vectors, np.float32, device), graph)
