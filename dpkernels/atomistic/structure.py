"""Atoms as a graph of neighbours."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import vesin
from ase import Atoms
from ase.data import chemical_symbols
from ase.geometry import minkowski_reduce
from numpy.typing import DTypeLike

import dpkernels as dk
from dpkernels import Array, o3
from dpkernels.extending import DeviceLike

OVERLAP = 1e-3  # angstroms
THINNEST_CELL = 0.05
SKEWED, _SINGULAR = 4, 1e10  # a cell's condition number
MAX_CROWDING = 1000  # diamond has 22 atoms in a cube of 5 angstroms
MAX_DISTANCE = 1e8
_LEAST_PADDING = 32


class OverlapError(ValueError):
    def __init__(self, atoms: tuple[int, int], distance: float) -> None:
        super().__init__(atoms, distance)
        self.atoms = atoms

    def __str__(self) -> str:
        (first, second), distance = self.args
        return f"atoms {first} and {second} overlap: they are {distance:.2g} angstroms apart"


class Structure(NamedTuple):
    """Edge e goes from atom `senders[e]` to `receivers[e]`; `vectors[e]` points at the sender."""

    species: Array
    receivers: Array
    senders: Array
    vectors: Array
    graph: o3.Graph


class Batch(NamedTuple):
    """Several structures' atoms, end to end. `owners` gives each atom's structure."""

    structure: Structure
    owners: Array
    sizes: Array

    def totals(self, per_atom: Array) -> Array:
        """Sum values of the atoms over each structure."""
        return dk.segment_sum(per_atom, self.owners, len(self.sizes))


def listed_atoms(caller: str, structures: Atoms | Iterable[Atoms]) -> list[Atoms]:
    listed = [structures] if isinstance(structures, Atoms) else list(structures)
    if wrong := [each for each in listed if not isinstance(each, Atoms)]:
        raise TypeError(f"{caller}: expected ASE atoms, got {type(wrong[0]).__name__}")
    return listed


def box_of(atoms: Atoms) -> np.ndarray:
    """Short periodic cell vectors, with unit vectors across them for the open directions."""
    periodic = atoms.cell.array[atoms.pbc]
    if not np.isfinite(atoms.cell.array).all():
        raise ValueError(f"the cell is not finite: {atoms.cell.array.tolist()}")
    cell = type(atoms.cell)(atoms.cell.array * atoms.pbc[:, None])
    sides = np.linalg.svd(periodic, compute_uv=False) if len(periodic) else np.ones(1)
    if SKEWED < sides[0] / max(sides[-1], 1e-300) < _SINGULAR:
        cell = cell.complete()
        cell[:] = minkowski_reduce(cell, atoms.pbc)[0] * atoms.pbc[:, None]
        sides = np.linalg.svd(cell.array[atoms.pbc], compute_uv=False)
    if sides[-1] < THINNEST_CELL:
        raise ValueError(
            f"the cell {atoms.cell.array.tolist()} is singular along its periodic directions "
            f"{atoms.pbc.tolist()}; set a cell, or pbc=False"
        )
    return cell.complete().array


def refuse_crowding(positions: np.ndarray, box: np.ndarray, pbc: np.ndarray, cutoff: float) -> None:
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


def species_of(numbers: np.ndarray, rows: Mapping[int, int]) -> np.ndarray:
    present, kinds = np.unique(numbers, return_inverse=True)
    species = np.array([rows.get(number, -1) for number in present.tolist()], np.int64)[kinds]
    if (species < 0).any():
        atom = int(species.argmin())
        symbol = dict(enumerate(chemical_symbols)).get(numbers[atom], "unnamed")
        raise ValueError(
            f"atom {atom} is {symbol} (Z = {numbers[atom]}), "
            "an element that the model does not know"
        )
    return species


def expect_placed(positions: np.ndarray) -> None:
    if not np.abs(positions).max() < MAX_DISTANCE:
        atom = np.flatnonzero(~(np.abs(positions) < MAX_DISTANCE).all(1))[0]
        raise ValueError(
            f"the position of atom {atom} is not finite, or past the limit of "
            f"{MAX_DISTANCE:g} angstroms: {positions[atom]}"
        )


def host_edges(atoms: Atoms, cutoff: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Receivers, senders and vectors, or the reason why the structure cannot be."""
    if not len(atoms):
        raise ValueError("the structure has no atoms")
    expect_placed(atoms.positions)
    box = box_of(atoms)
    refuse_crowding(atoms.positions, box, atoms.pbc, cutoff)
    search = vesin.NeighborList(cutoff=cutoff, full_list=True, sorted=True)
    receivers, senders, vectors, lengths = search.compute(atoms.positions, box, atoms.pbc, "ijDd")
    if lengths.size and lengths.min() < OVERLAP:
        edge = lengths.argmin()
        raise OverlapError((receivers[edge], senders[edge]), lengths[edge])
    return receivers.astype(np.int64), senders.astype(np.int64), vectors


def neighbour_graph(
    atoms: Atoms,
    rows: Mapping[int, int],
    cutoff: float,
    device: DeviceLike,
    padded: bool,
    dtype: DTypeLike,
) -> Structure:
    species = species_of(atoms.numbers, rows)
    *ends, vectors = host_edges(atoms, cutoff)
    capacity = capacity_for(len(vectors)) if padded else None
    graph = o3.Graph(ends[0], ends[1], len(atoms), device=device, capacity=capacity)
    if capacity is not None:
        extra = capacity - len(vectors)
        ends = [np.concatenate([each, np.zeros(extra, np.int64)]) for each in ends]
        vectors = np.concatenate([vectors, np.full((extra, 3), cutoff / 2)], dtype=dtype)
    kinds, first, second = (dk.asarray(each, np.int64, device) for each in (species, *ends))
    return Structure(kinds, first, second, dk.asarray(vectors, dtype, device), graph)
