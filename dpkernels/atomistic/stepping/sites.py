"""The atoms that a step is about, and what it finds for them."""

from typing import NamedTuple

import numpy as np

import dpkernels as dk
from dpkernels import Array
from dpkernels.atomistic.neighbourhood import TableLayout, Tabulation
from dpkernels.atomistic.neighbours.coordinates import padded
from dpkernels.atomistic.potential import Potential
from dpkernels.atomistic.structure import Structure
from dpkernels.extending import sum_rows

# The columns of a tally, which has a row for each atom. The virial's are in Voigt's order.
ENERGY, FORCE, VIRIAL, TALLY_WIDTH = 0, 1, 4, 10
_VOIGT = ((0, 0), (1, 1), (2, 2), (1, 2), (0, 2), (0, 1))


class Sites(NamedTuple):
    species: Array
    kinds: Array  # each atom's place among the present
    present: tuple[int, ...]  # species, rising
    nodes: int  # the atoms before the ghosts

    @staticmethod
    def of(
        model: Potential,
        species: np.ndarray,
        room: int | None = None,
        present: np.ndarray | None = None,
    ) -> "Sites":
        present = np.unique(species) if present is None else present
        species = padded(species, room or len(species), present[0])
        return Sites(
            dk.asarray(species, np.int64, model.device),
            dk.asarray(np.searchsorted(present, species), np.int32, model.device),
            tuple(present.tolist()),
            len(species),
        )


def tabulation_of(
    layout: TableLayout | None, kinds: Array, rows: tuple[Array | None, ...]
) -> Tabulation | None:
    return layout and Tabulation(layout, kinds, rows)


def tallied(energies: Array, pulls: Array, structure: Structure) -> Array:
    """From the energy's gradient in the edges' vectors. An edge's two atoms share its virial."""
    edges, vectors = structure.graph.edges(dk.device_of(pulls)), structure.vectors
    halves = [(vectors[:, i] * pulls[:, j] + vectors[:, j] * pulls[:, i]) / 4 for i, j in _VOIGT]
    per_edge = dk.concatenate([pulls, dk.stack(halves, 1)], 1)
    received, sent = sum_rows(per_edge, edges.receivers), sum_rows(per_edge, edges.senders)
    if ghosts := len(sent) - len(received):
        received, energies = dk.pad(received, ((0, ghosts), (0, 0))), dk.pad(energies, (0, ghosts))
    forces, virials = received[:, :3] - sent[:, :3], received[:, 3:] + sent[:, 3:]
    return dk.concatenate([energies[:, None], forces, virials], 1)
