"""What a potential sees of a structure, and the sums over neighbours that it is built from."""

import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import dpkernels as dk
from dpkernels import Array, o3
from dpkernels.atomistic.splines import Knots
from dpkernels.atomistic.structure import Structure
from dpkernels.extending import (
    Activation,
    Symbol,
    sum_rows,
    tabulated_convolution,
    tabulated_form,
)

SILU_GAIN = Activation(dk.silu).gain


class Pairing(enum.IntEnum):
    """How a radial function depends on the elements of an edge's two atoms."""

    NONE = 0
    UNORDERED = 1
    ORDERED = 2


class TableLayout(NamedTuple):
    knots: Knots
    pairing: Pairing
    kinds: int  # the elements that there are tables for


class Tabulation(NamedTuple):
    layout: TableLayout
    kinds: Array  # each atom's place among those elements
    tables: Sequence[Array | None]  # for each convolution in turn, its pairs' tables end to end


class Boundary:
    """How values of atoms cross between the parts of a structure. This one is of a whole."""

    def sent(self, per_atom: Array) -> Array:
        """With rows for the ghosts too."""
        return per_atom

    def kept(self, per_atom: Array) -> Array:
        return per_atom


WHOLE = Boundary()


class _GraphOfPart(o3.Graph):
    boundary = WHOLE

    def for_senders(self, x: Array) -> Array:
        return self.boundary.sent(x)


@dk.fuse
def _activated(x: Symbol, scale: float, gain: float) -> Symbol:
    return dk.silu(x * scale) * gain


@dk.fuse
def _row_of_unordered(row: Symbol, a: Symbol, b: Symbol, rows: int) -> Symbol:
    high, low = dk.maximum(a, b), dk.minimum(a, b)
    return row + (high * (high + 1) // 2 + low) * rows


@dk.fuse
def _row_of_ordered(row: Symbol, a: Symbol, b: Symbol, rows: int, kinds: int) -> Symbol:
    return row + (a * kinds + b) * rows


def hidden_layers(matrices: Sequence[Array], scale: float, x: Array) -> Array:
    """What the last matrix acts on. e3nn keeps weights at unit variance, and divides by the root
    of the fan-in where they act. The scale rides on the last activation, where it costs nothing."""
    *inner, last = matrices
    scale /= math.sqrt(len(last))
    for n, matrix in enumerate(inner, 1):
        gain = SILU_GAIN * (scale if n == len(inner) else 1)
        x = _activated(dk.matmul(x, matrix), len(matrix) ** -0.5, gain)
    return x if inner else dk.multiply(x, scale)


class RadialNetwork(NamedTuple):
    product: o3.TensorProduct  # whose weights it makes
    basis: "RadialBasis"
    matrices: Sequence[Array]
    scale: float

    @property
    def is_tabulable(self) -> bool:
        return tabulated_form(self.product) is not None

    def hidden(self, x: Array) -> Array:
        return hidden_layers(self.matrices, self.scale, x)


class Neighbourhood:
    """Edge e brings a message from an atom to a neighbour, and `vectors[e]` points at the sender.
    Some edges may be padding, which `sum` and `convolve` leave out.

    The atoms may be one part of a larger structure: a chunk, or what a rank of LAMMPS owns. A
    convolution then fetches its senders' features from the other parts.
    """

    def __init__(
        self, structure: Structure, tabulation: Tabulation | None = None, boundary: Boundary = WHOLE
    ) -> None:
        self.species, self.vectors, self.graph = (
            structure.species,
            structure.vectors,
            structure.graph,
        )
        self._structure, self._tabulation, self._boundary = structure, tabulation, boundary
        self._edges = self.graph.edges(dk.device_of(self.vectors))
        self._tables = iter(tabulation.tables if tabulation else ())
        self._networks: list[RadialNetwork] = []  # of the convolutions so far
        if boundary is not WHOLE:
            part = _GraphOfPart.holding([self._edges])
            part.boundary = boundary  # type: ignore[attr-defined]
            self.species, self.graph = self.species[: part.num_nodes], part

    @functools.cached_property
    def lengths(self) -> Array:
        """A column."""
        return dk.sqrt(dk.sum(dk.square(self.vectors), 1, keepdims=True))

    def at_ends(self, per_element: Array) -> tuple[Array, Array]:
        """Columns with the value for each edge's receiver, and for its sender."""
        return self._at_ends(dk.take(per_element, self._structure.species))

    def _at_ends(self, per_atom: Array) -> tuple[Array, Array]:
        column, structure = dk.reshape(per_atom, (-1, 1)), self._structure
        return dk.take(column, structure.receivers, 0), dk.take(column, structure.senders, 0)

    def sum(self, per_edge: Array) -> Array:
        """Sum values of the edges into the atoms that receive them, without the padding."""
        return sum_rows(per_edge, self._edges.receivers)

    def kept(self, per_atom: Array) -> Array:
        """The same values. Chunks store them, and so need not compute them again for each of the
        convolutions that follow."""
        return self._boundary.kept(per_atom)

    def radial_basis(
        self, function: Callable[..., Array], per_element: Array | None = None
    ) -> "RadialBasis":
        """`function(r)` makes a row of each length in a column. With `per_element` it is
        `function(r, s)`, where s is the sum of that array's values for the two atoms."""
        if per_element is None:
            return RadialBasis(self, Pairing.NONE, lambda r, at_ends: function(r))
        return RadialBasis(
            self, Pairing.UNORDERED, lambda r, at_ends: function(r, dk.add(*at_ends(per_element)))
        )

    def pair_basis(self, function: Callable[[Array, Array, Array], Array]) -> "RadialBasis":
        """`function(r, a, b)` also gets the species of each receiver and each sender, flat."""

        def of_ends(r: Array, at_ends: "AtEnds") -> Array:
            return function(r, *(dk.reshape(each, -1) for each in at_ends(None)))

        return RadialBasis(self, Pairing.ORDERED, of_ends)

    def convolve(
        self,
        product: o3.TensorProduct,
        x: Array,
        y: Array,
        basis: "RadialBasis",
        matrices: Sequence[Array],
        scale: float = 1.0,
    ) -> Array:
        """Sum product(x of the sender, y, w) over each atom's edges, times `scale`. A network of
        these matrices, with SiLU between them, makes w of the basis."""
        self._networks.append(network := RadialNetwork(product, basis, matrices, scale))
        return self._convolved(self._boundary.sent(x), y, network)

    def _convolved(self, sent: Array, y: Array, network: RadialNetwork) -> Array:
        product = network.product
        table, form = next(self._tables, None), tabulated_form(product)
        if table is None or form is None or table.shape[1] != product.weight_numel:
            w = dk.matmul(network.hidden(network.basis.values), network.matrices[-1])
            return o3.TensorProductConv(product)(sent, y, w, self._structure.graph)
        rows, shares = self._located
        return tabulated_convolution(sent, y, shares, rows, table, form, self._edges)

    @functools.cached_property
    def _located(self) -> tuple[Array, Array]:
        assert self._tabulation is not None
        (knots, pairing, count), kinds, _ = self._tabulation
        rows, shares = knots.locate(self.lengths)
        if count > 1:
            a, b = (dk.reshape(each, -1) for each in self._at_ends(kinds))
            if pairing is Pairing.ORDERED:
                return _row_of_ordered(rows, a, b, knots.rows, count), shares
            return _row_of_unordered(rows, a, b, knots.rows), shares
        return rows, shares


# From a value for each element, or None for its species, to a column for each of the two atoms.
AtEnds = Callable[[Array | None], tuple[Array, Array]]


class RadialBasis:
    """`values` has a row for each edge. A convolution may read splines instead."""

    def __init__(
        self, edges: Neighbourhood, pairing: Pairing, function: Callable[[Array, AtEnds], Array]
    ) -> None:
        self._edges, self._pairing, self._function = edges, pairing, function

    @functools.cached_property
    def values(self) -> Array:
        edges = self._edges

        def at_ends(per_element: Array | None) -> tuple[Array, Array]:
            if per_element is None:
                return edges._at_ends(edges._structure.species)
            return edges.at_ends(per_element)

        return self._function(edges.lengths, at_ends)

    def _at(self, r: Array, receivers: Array, senders: Array) -> Array:
        """For columns of lengths and of species."""

        def at_ends(per_element: Array | None) -> tuple[Array, Array]:
            if per_element is None:
                return receivers, senders
            return dk.take(per_element, receivers), dk.take(per_element, senders)

        return self._function(r, at_ends)
