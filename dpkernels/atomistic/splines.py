"""Cubic splines of functions of a distance.

In an interval, the slope is the parabola through the true slopes at its ends and its middle, and
the value is its integral from the first knot. So forces are continuous, and they do not divide
float32's rounding by the step, as those of a spline through values do. A table has three rows for
each knot: its slope, its value and the slope half a step on. An interval takes four adjacent rows.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

import dpkernels as dk
from dpkernels import Array
from dpkernels.extending import Symbol

ROWS_PER_KNOT = 3
_STEP = 1 / 64  # angstroms, before any refinement
# Where in an interval the slope errs most, and then the value.
PROBES = (0.5 - 12**-0.5, 0.5, 0.5 + 12**-0.5, 1.0)
# Each row's share is a cubic in the position t within the interval. These are its coefficients.
_CUBICS = np.array([[0, 6, 0, 0], [6, 0, 0, 0], [-9, 0, 12, -3], [4, 0, -8, 4]]) / 6


@dk.fuse
def _interval(r: Symbol, first: float, step: float, last: int) -> Symbol:
    return dk.clip(dk.floor((r - first) / step), 0, last)


@dk.fuse
def _shares(r: Symbol, interval: Symbol, first: float, step: float, *cubic: Symbol) -> Symbol:
    t = (r - first) / step - interval
    return cubic[0] + t * (cubic[1] + t * (cubic[2] + t * cubic[3]))


class Knots(NamedTuple):
    """Evenly spaced, from just above 0 to the cutoff."""

    first: float
    step: float
    intervals: int

    @staticmethod
    def up_to(cutoff: float, kink: float | None, refinement: int) -> "Knots | None":
        """With a knot at the kink, or None if that is too near the cutoff."""
        span = cutoff - kink if kink is not None and 0 < kink < cutoff else cutoff
        if (step := span / max(round(span / _STEP), 1) / refinement) < _STEP / 4 / refinement:
            return None
        intervals = max(math.floor(cutoff / step - 0.5), 1)
        return Knots(cutoff - intervals * step, step, intervals)

    @property
    def rows(self) -> int:
        return ROWS_PER_KNOT * (self.intervals + 1)

    @property
    def points(self) -> np.ndarray:
        """Each knot, and the point half a step on."""
        return self.first + self.step / 2 * np.arange(2 * (self.intervals + 1))

    @property
    def probes(self) -> np.ndarray:
        """A few points in each interval."""
        return self.first + self.step * np.add.outer(np.arange(self.intervals), PROBES).ravel()

    def at_probes(self, table: Array) -> list[Array]:
        """A table's values and its slopes per step, by interval, probe and column."""
        rows = [table[k::ROWS_PER_KNOT][: self.intervals, None] for k in range(len(_CUBICS))]
        found = []
        for cubics in (_CUBICS, np.polynomial.polynomial.polyder(_CUBICS)):
            at_probes = np.polynomial.polynomial.polyval(PROBES, cubics)[:, :, None]
            shares = dk.asarray(at_probes, table.dtype, dk.device_of(table))
            found.append(functools.reduce(dk.add, (row * shares[k] for k, row in enumerate(rows))))
        return found

    @staticmethod
    def table(values: Array, slopes: Array) -> Array:
        """From a function's rows at the points, with slopes per step."""
        rows = dk.stack([slopes[::2], values[::2], slopes[1::2]], 1)
        return dk.reshape(rows, (-1, values.shape[1]))

    def locate(self, r: Array) -> tuple[Array, Array]:
        """For a column of distances, the first of each one's four rows, and their shares."""
        interval = _interval(dk.stop_gradient(r), self.first, self.step, self.intervals - 1)
        cubic = [dk.asarray(row, r.dtype, dk.device_of(r)) for row in _CUBICS]
        rows = dk.multiply(dk.astype(dk.reshape(interval, -1), np.int32), ROWS_PER_KNOT)
        return rows, _shares(r, interval, self.first, self.step, *cubic)
