"""What a potential sees of a structure, and the sums over neighbours that it is built from."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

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
_TYPICAL_NEIGHBOURS = 40


class Composition(NamedTuple):
    present: Array  # the rows of the elements that occur
    kinds: Array  # each atom's place among them


class RadialTable(NamedTuple):
    """What one convolution reads. While probing, with the network's own rows at the probes."""

    rows: Array
    by_pairs: bool
    probed: tuple[Array, Array] | None


class Tabulation(NamedTuple):
    knots: Knots
    composition: Composition
    probing: bool
    tables: list[RadialTable]  # as they are made

    def repays_pairs(self) -> bool:
        """Whether a table for each pair of elements has fewer rows than there are edges."""
        kinds, atoms = map(len, self.composition)
        return (
            kinds == 1 or math.comb(kinds + 1, 2) * self.knots.rows <= _TYPICAL_NEIGHBOURS * atoms
        )


@dk.fuse
def _activated(x: Symbol, scale: float, gain: float) -> Symbol:
    return dk.silu(x * scale) * gain


@dk.fuse
def _first_row(row: Symbol, a: Symbol, b: Symbol, rows: int) -> Symbol:
    high, low = dk.maximum(a, b), dk.minimum(a, b)
    return row + (high * (high + 1) // 2 + low) * rows


def _hidden(matrices: Sequence[Array], scale: float, x: Array) -> Array:
    """e3nn keeps weights at unit variance, and divides by the root of the fan-in where they act.
    The scale rides on the last activation, where it costs nothing."""
    *inner, last = matrices
    scale /= math.sqrt(len(last))
    for n, matrix in enumerate(inner, 1):
        gain = SILU_GAIN * (scale if n == len(inner) else 1)
        x = _activated(dk.matmul(x, matrix), len(matrix) ** -0.5, gain)
    return x if inner else dk.multiply(x, scale)


class Neighbourhood:
    """Edge e brings a message from an atom to a neighbour, and `vectors[e]` points at the sender.
    Some edges may be padding, which `sum` and `convolve` leave out."""

    def __init__(self, structure: Structure, tabulation: Tabulation | None = None) -> None:
        self.species, self.vectors, self.graph = (
            structure.species,
            structure.vectors,
            structure.graph,
        )
        self._structure, self._tabulation = structure, tabulation
        self._edges = self.graph.edges(dk.device_of(self.vectors))

    @functools.cached_property
    def lengths(self) -> Array:
        """A column."""
        return dk.sqrt(dk.sum(dk.square(self.vectors), 1, keepdims=True))

    def at_ends(self, per_element: Array) -> tuple[Array, Array]:
        """Columns with the value for each edge's receiver, and for its sender."""
        return self._at_ends(dk.reshape(dk.take(per_element, self.species), (-1, 1)))

    def _at_ends(self, per_atom: Array) -> tuple[Array, Array]:
        structure = self._structure
        return dk.take(per_atom, structure.receivers, 0), dk.take(per_atom, structure.senders, 0)

    def sum(self, per_edge: Array) -> Array:
        """For each atom, over the edges that it receives."""
        return sum_rows(per_edge, self._edges.receivers)

    def radial_basis(
        self, function: Callable[..., Array], per_element: Array | None = None
    ) -> "RadialBasis":
        """`function(r)` makes a row of each length in a column. With `per_element` it is
        `function(r, s)`, where s is the sum of that array's values for the two atoms."""
        return RadialBasis(self, function, per_element)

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
        network = functools.partial(_hidden, matrices, scale)
        if basis._tabulation is None or (form := tabulated_form(product)) is None:
            w = dk.matmul(network(basis.values), matrices[-1])
            return o3.TensorProductConv(product)(x, y, w, self.graph)
        values, slopes = basis._at_knots
        probed = None
        with dk.matmul_precision("float32"):  # splines are checked to far finer than TF32
            table = dk.matmul(Knots.table(*dk.jvp(network, (values,), (slopes,))), matrices[-1])
            if basis._tabulation.probing:
                values, slopes = basis._at(basis._tabulation.knots.probes)
                probed = dk.jvp(lambda x: dk.matmul(network(x), matrices[-1]), (values,), (slopes,))
        basis._tabulation.tables.append(RadialTable(table, basis._per_element is not None, probed))
        rows, shares = basis._located
        return tabulated_convolution(x, y, shares, rows, table, form, self._edges)


class RadialBasis:
    """`values` has a row for each edge. A convolution may read splines instead: one table, or one
    for each pair of elements, unless those would have more rows than there are edges."""

    def __init__(
        self, edges: Neighbourhood, function: Callable[..., Array], per_element: Array | None
    ) -> None:
        self._edges, self._function, self._per_element = edges, function, per_element
        self._tabulation = tabulation = edges._tabulation
        self._kinds = 1
        if tabulation is not None and per_element is not None:
            self._kinds = len(tabulation.composition.present)
            self._tabulation = tabulation if tabulation.repays_pairs() else None

    @functools.cached_property
    def values(self) -> Array:
        if self._per_element is None:
            return self._function(self._edges.lengths)
        return self._function(self._edges.lengths, dk.add(*self._edges.at_ends(self._per_element)))

    @functools.cached_property
    def _at_knots(self) -> tuple[Array, Array]:
        assert self._tabulation is not None
        return self._at(self._tabulation.knots.points)

    def _at(self, lengths: np.ndarray) -> tuple[Array, Array]:
        """Values and slopes per step, for each pair of elements in turn."""
        assert self._tabulation is not None
        (knots, composition, *_), like = self._tabulation, self._edges.vectors
        pairs, sums = np.tril_indices(self._kinds), []
        points = np.tile(lengths, len(pairs[0]))[:, None]
        r, step = (
            dk.asarray(each, like.dtype, dk.device_of(like))
            for each in (points, np.full_like(points, knots.step))
        )
        if self._per_element is not None:
            own = dk.take(self._per_element, composition.present)
            ends = (np.repeat(each, len(lengths))[:, None] for each in pairs)
            sums = [dk.add(*(dk.take(own, each) for each in ends))]
        return dk.jvp(lambda r: self._function(r, *sums), (r,), (step,))

    @functools.cached_property
    def _located(self) -> tuple[Array, Array]:
        assert self._tabulation is not None
        knots, composition, *_ = self._tabulation
        rows, shares = knots.locate(self._edges.lengths)
        if self._kinds > 1:
            rows = _first_row(rows, *self._edges._at_ends(composition.kinds), knots.rows)
        return rows, shares
