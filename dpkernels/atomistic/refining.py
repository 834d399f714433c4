"""Choosing knots that are fine enough for a model, down to a structure's shortest distance.

Each table is compared with its network. The error of a row of weights, and of their slopes, counts
against the largest such row at that distance or beyond it.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

import dpkernels as dk
from dpkernels import Array
from dpkernels.atomistic.neighbourhood import RadialTable, Tabulation
from dpkernels.atomistic.splines import PROBES, Knots

TOLERANCE = 2e-5  # float32 itself rounds a network's slopes by up to a third of this
REFINEMENTS = (1, 2, 4, 8)
_TAIL = 0.6  # of the cutoff. Weights vanish at the cutoff, so errors past here count as if here
_MOST_KEPT = 256


def marks_of(tables: Sequence[RadialTable], knots: Knots) -> Array | None:
    """A few rows of each table, which show whether it is still the one that was compared."""
    rows = [dk.stop_gradient(table.rows)[knots.rows // 3 :][:3] for table in tables]
    return dk.concatenate(rows, 1) if rows else None


def _excess(found: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Whether each interval errs too much, as it does where anything is not finite."""
    squares = (np.einsum("ipc,ipc->ip", x, x) for x in (found - wanted, wanted))
    errors, sizes = (np.sqrt(each.max(-1)) for each in squares)
    sizes = np.maximum.accumulate(sizes[::-1])[::-1]
    return ~(errors <= TOLERANCE * np.maximum(sizes, sizes[int(_TAIL * len(sizes))]))


def _shortest_right(knots: Knots, table: RadialTable) -> float:
    assert table.probed is not None
    rows = dk.asnumpy(table.rows).reshape(-1, knots.rows, table.rows.shape[1])
    shape = (len(rows), knots.intervals, len(PROBES), -1)
    wrong = np.zeros(knots.intervals, bool)
    for own, *wanted in zip(rows, *(dk.asnumpy(x).reshape(shape) for x in table.probed)):
        wrong |= np.any([*map(_excess, knots.at_probes(own), wanted)], 0)
    return knots.first + knots.step * (np.flatnonzero(wrong).max(initial=-1) + 1)


class _Verdict(NamedTuple):
    shortest: float  # the distance from which all tables are right
    marks: np.ndarray


def _flat(marks: Array | None) -> np.ndarray:
    return np.empty((3, 0)) if marks is None else dk.asnumpy(marks)


class Verdicts:
    """What the comparisons of one model's tables have shown."""

    def __init__(self) -> None:
        self._known: dict[Hashable, _Verdict] = {}
        self._by_pairs = False

    def _key(self, tabulation: Tabulation, present: Hashable) -> Hashable:
        pairs = (present, tabulation.repays_pairs()) if self._by_pairs else None
        return tabulation.knots, pairs

    def shortest(
        self, tabulation: Tabulation, present: Hashable, probe: Callable[[], list[RadialTable]]
    ) -> float:
        if (verdict := self._known.get(self._key(tabulation, present))) is None:
            knots, tables = tabulation.knots, probe()
            self._by_pairs |= not tabulation.repays_pairs() or any(x.by_pairs for x in tables)
            with np.errstate(all="ignore"):
                shortest = max([_shortest_right(knots, table) for table in tables], default=0)
            if len(self._known) >= _MOST_KEPT:
                self._known.clear()
            verdict = _Verdict(shortest, _flat(marks_of(tables, knots)))
            self._known[self._key(tabulation, present)] = verdict
        return verdict.shortest

    def hold_for(self, tabulation: Tabulation, present: Hashable, marks: Array | None) -> bool:
        then, now = self._known[self._key(tabulation, present)].marks, _flat(marks)
        room = 10 * TOLERANCE * np.abs(then).max(1, initial=0, keepdims=True)
        return then.shape == now.shape and not (np.abs(now - then) > room).any()
