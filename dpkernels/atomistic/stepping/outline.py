"""Running a model on two atoms, without its convolutions, to learn what those would be."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import dpkernels as dk
from dpkernels import Array
from dpkernels.atomistic.neighbourhood import (
    WHOLE,
    Boundary,
    Neighbourhood,
    Pairing,
    RadialNetwork,
)
from dpkernels.atomistic.neighbours.selection import Pairs
from dpkernels.atomistic.potential import Potential

# The numbers that a step holds at its peak: for each that a convolution makes for an atom, for each
# of an edge's weights, and for an atom and an edge of any model.
_PER_RECEIVED, _PER_WEIGHT, _PER_ATOM, _PER_EDGE = 1.75, 2.5, 1024, 96


class Stub(NamedTuple):
    species: Array
    pairs: Pairs

    @staticmethod
    def of(model: Potential) -> "Stub":
        ends = [dk.asarray(each, np.int64, model.device) for each in ([0, 1], [1, 0], [2], [0, 0])]
        vectors = dk.asarray(np.full((2, 3), model.cutoff / 3), model.dtype, model.device)
        return Stub(ends[3], Pairs(ends[0], ends[1], vectors, ends[2]))


class Outline(NamedTuple):
    """Python's values alone."""

    pairing: int  # a Pairing: the closest of any convolution that could read splines
    tabulable: int  # how many could
    received: int  # the widths of all convolutions' results
    weights: int  # and of their weights: in all, and of those that cannot read splines
    exact_weights: int

    @staticmethod
    def of(networks: Sequence[RadialNetwork]) -> "Outline":
        pairings = [each.basis._pairing for each in networks if each.is_tabulable]
        return Outline(
            int(max(pairings, default=Pairing.NONE)),
            len(pairings),
            sum(each.product.irreps_out.dim for each in networks),
            sum(each.product.weight_numel for each in networks),
            sum(each.product.weight_numel for each in networks if not each.is_tabulable),
        )

    def numbers_for(self, atoms: int, edges: float, tabulated: bool) -> float:
        """About as many as a step holds at once."""
        weights = self.exact_weights if tabulated else self.weights
        per_atom = _PER_ATOM + _PER_RECEIVED * self.received
        return atoms * per_atom + edges * (_PER_EDGE + _PER_WEIGHT * weights)


class Outliner(Neighbourhood):
    def __init__(self, stub: Stub, boundary: Boundary = WHOLE) -> None:
        super().__init__(stub.pairs.structure(stub.species), None, boundary)

    def _convolved(self, sent: Array, y: Array, network: RadialNetwork) -> Array:
        """Something that depends on the edges, as the result would."""
        return dk.broadcast_to(self.lengths, (len(self.species), network.product.irreps_out.dim))
