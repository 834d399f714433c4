"""A model's spline tables: the coarsest that are right, down to a structure's shortest distance.

Each table is compared with its network. The error of a row of weights, and of their slopes, counts
against the largest such row at that distance or beyond it. Tables are kept for as long as their
marks, which are all that they were made from, stay the same.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

import dpkernels as dk
from dpkernels import Array
from dpkernels.atomistic.neighbourhood import Pairing, RadialNetwork, TableLayout
from dpkernels.atomistic.potential import Params, Potential
from dpkernels.atomistic.splines import Knots
from dpkernels.atomistic.stepping.outline import Outline, Outliner, Stub
from dpkernels.extending import checks_as_flag

T = TypeVar("T")
Compile = Callable[[Callable[..., T], Sequence[int]], Callable[..., T]]

TOLERANCE = 2e-5  # float32 itself rounds a network's slopes by up to a third of this
REFINEMENTS = (1, 2, 4, 8)
FEWEST_ATOMS = 24  # whose edges cost the networks as much as the coarsest knots do
_TAIL = 0.6  # of the cutoff. Weights vanish at the cutoff, so errors past here count as if here
_TYPICAL_NEIGHBOURS = 40
_MOST_ROWS = 1 << 17
_MOST_KEPT = 4  # compositions


class Marks(NamedTuple):
    pairs: Array  # of species
    values: Array


class Tables(NamedTuple):
    layout: TableLayout
    rows: tuple[Array | None, ...]
    shortest: float  # the distance from which all are right


def _columns(lengths: np.ndarray, pairs: Array, like: Array) -> list[Array]:
    """The lengths for each pair of species in turn, and those species."""
    r = dk.asarray(lengths[None], like.dtype, dk.device_of(like))
    shape = (len(pairs), len(lengths))
    return [dk.reshape(dk.broadcast_to(x, shape), (-1, 1)) for x in (r, pairs[:, :1], pairs[:, 1:])]


def _networks(model: Potential, params: Params, stub: Stub) -> list[RadialNetwork]:
    model.site_energies(params, outliner := Outliner(stub))
    return outliner._networks


def marks_of(networks: Sequence[RadialNetwork], cutoff: float, pairs: Array, like: Array) -> Array:
    networks, knots = [x for x in networks if x.is_tabulable], Knots.up_to(cutoff, None, 1)
    columns = _columns(knots.points if knots else np.array([cutoff / 2]), pairs, like)
    parts = [basis._at(*columns) for basis in dict.fromkeys(each.basis for each in networks)]
    parts += [matrix for each in networks for matrix in each.matrices]
    scales = dk.asarray([0, *(each.scale for each in networks)], like.dtype, dk.device_of(like))
    return dk.concatenate([scales, *(dk.reshape(each, -1) for each in parts)])


def differ(first: Array, second: Array) -> Array:
    """NaN counts as equal to itself."""
    if first.shape != second.shape:
        return dk.ones((), bool, device=dk.device_of(first))
    return dk.any(dk.not_equal(first, second) & ~(dk.isnan(first) & dk.isnan(second)))


def _marks(model: Potential, params: Params, stub: Stub, pairs: Array) -> tuple[Array, Outline]:
    networks = _networks(model, params, stub)
    marks = marks_of(networks, model.cutoff, pairs, stub.pairs.vectors)
    checks_as_flag(marks)  # a step makes the same checks
    return marks, Outline.of(networks)


def _table(knots: Knots, network: RadialNetwork, pair: Array, like: Array) -> tuple[Array, Array]:
    """And for values and for slopes, each interval's largest squared error and squared row."""

    def hidden(lengths: np.ndarray) -> tuple[Array, Array]:
        r, *species = _columns(lengths, pair, like)
        steps = dk.full_like(r, knots.step)
        return dk.jvp(lambda r: network.hidden(network.basis._at(r, *species)), (r,), (steps,))

    table, squares = dk.matmul(Knots.table(*hidden(knots.points)), network.matrices[-1]), []
    for found, exact in zip(knots.at_probes(table), hidden(knots.probes)):
        wanted = dk.reshape(dk.matmul(exact, network.matrices[-1]), found.shape)
        squares += [dk.sum(dk.square(x), -1) for x in (dk.subtract(found, wanted), wanted)]
    return table, dk.stack(squares)


def _tables(
    model: Potential, knots: Knots, params: Params, stub: Stub, pair: Array
) -> list[tuple[Array, Array] | None]:
    networks, like = _networks(model, params, stub), stub.pairs.vectors
    with dk.matmul_precision("float32"):  # splines are checked to far finer than TF32
        return [_table(knots, x, pair, like) if x.is_tabulable else None for x in networks]


def _shortest_right(knots: Knots, squares: Array) -> float:
    """An interval errs too much also where anything is not finite."""
    norms = np.sqrt(dk.asnumpy(squares).max(-1))
    sizes = np.maximum.accumulate(norms[1::2, ::-1], 1)[:, ::-1]
    bounds = TOLERANCE * np.maximum(sizes, sizes[:, [int(_TAIL * knots.intervals)]])
    wrong = ~(norms[::2] <= bounds).all(0)
    return knots.first + knots.step * (np.flatnonzero(wrong).max(initial=-1) + 1)


class _Made(NamedTuple):
    marks: Marks
    tables: dict[Knots, Tables]


class Splines:
    def __init__(self, model: Potential, compile: Compile) -> None:
        self._model = model
        self._marks, self._tables = compile(_marks, (0,)), compile(_tables, (0, 1))
        self._differ = compile(differ, ())
        self._made: dict[tuple[int, ...], _Made] = {}

    @functools.cached_property
    def stub(self) -> Stub:
        return Stub.of(self._model)

    @functools.cached_property
    def outline(self) -> Outline:
        return self._marked(dk.zeros((1, 2), np.int64, self._model.device))[1]

    def _marked(self, pairs: Array) -> tuple[Array, Outline]:
        return self._marks(self._model, self._model.params, self.stub, pairs)

    def _key(self, present: tuple[int, ...]) -> tuple[int, ...]:
        return present if self.outline.pairing else (0,)

    def _pairs(self, present: tuple[int, ...]) -> list[tuple[int, int]]:
        every = itertools.product(self._key(present), repeat=2)
        return [(a, b) for a, b in every if b <= a or self.outline.pairing == Pairing.ORDERED]

    def _built(self, present: tuple[int, ...], knots: Knots) -> Tables:
        model, key = self._model, self._key(present)
        if key not in self._made:
            if len(self._made) >= _MOST_KEPT:
                del self._made[next(iter(self._made))]
            pairs = dk.asarray(self._pairs(present), np.int64, model.device)
            self._made[key] = _Made(Marks(pairs, self._marked(pairs)[0]), {})
        if knots not in (made := self._made[key]).tables:
            by_pair = [
                self._tables(model, knots, model.params, self.stub, made.marks.pairs[n : n + 1])
                for n in range(len(made.marks.pairs))
            ]
            rows = [own[0] and dk.concatenate([x[0] for x in own]) for own in zip(*by_pair)]
            shortest = max(_shortest_right(knots, x[1]) for own in by_pair for x in own if x)
            layout = TableLayout(knots, Pairing(self.outline.pairing), len(key))
            made.tables[knots] = Tables(layout, tuple(rows), shortest)
        return made.tables[knots]

    def best(
        self, present: tuple[int, ...], atoms: int, refinement: int, shortest: float
    ) -> tuple[Tables | None, Marks | None]:
        """Up to this refinement, and the marks that the choice rests on. A table for each pair of
        elements is made only if those have fewer rows than so many atoms have edges."""
        if refinement < 1 or not self.outline.tabulable:
            return None, None
        pairs, most = len(self._pairs(present)), min(_TYPICAL_NEIGHBOURS * atoms, _MOST_ROWS)
        marks = None
        for each in (n for n in REFINEMENTS if n <= refinement):
            knots = Knots.up_to(self._model.cutoff, self._model.kink, each)
            if knots and (pairs == 1 or pairs * knots.rows <= most):
                tables, marks = self._built(present, knots), self._made[self._key(present)].marks
                if tables.shortest <= shortest:
                    return tables, marks
        return None, marks

    def forget_if_stale(self, marks: Marks) -> bool:
        values, outline = self._marked(marks.pairs)
        if stale := outline != self.outline or bool(dk.asnumpy(self._differ(values, marks.values))):
            self._made, self.outline = {}, outline
        return stale
