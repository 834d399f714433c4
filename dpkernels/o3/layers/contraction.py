"""MACE's symmetric contraction: a weighted sum of products of up to `correlation` copies of x."""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from typing import NamedTuple

import numpy as np

from dpkernels.core.placement import Placement
from dpkernels.functions.indexing.grouping import RowIndex
from dpkernels.functions.views import reshape
from dpkernels.language.formula import Formula
from dpkernels.language.types import Lanes
from dpkernels.o3.algebra.irreps import Irrep, Irreps, IrrepsLike, checked_layout
from dpkernels.o3.algebra.wigner import checked_degree, nonzeros, sign_convention
from dpkernels.o3.checks import expect_one_precision
from dpkernels.o3.layers.channel_map import ChannelMap, Part, Slot, apply_map
from dpkernels.o3.product.form import Segment, segments_of
from dpkernels.runtime.geometry import Array

_NAME = "SymmetricContraction"
MAX_CORRELATION = 4
MAX_MONOMIALS = 10_000  # of the highest order, in one channel's components
_NEGLIGIBLE = 1e-10

Monomial = tuple[int, ...]


class _Coupling(NamedTuple):
    """An irrep made by coupling a shorter path with one more segment of x."""

    ir: Irrep
    shorter: _Coupling | None
    segment: int


def _couplings(irs: tuple[Irrep, ...], order: int) -> list[_Coupling]:
    paths = [_Coupling(ir, None, n) for n, ir in enumerate(irs)]
    for _ in range(order - 1):
        longer = [
            _Coupling(out, path, n)
            for path in paths
            for n, ir in enumerate(irs)
            for out in path.ir * ir
        ]
        if order == 4:  # MACE's own economy
            longer = [path for path in longer if path.ir.p == (-1) ** path.ir.l and path.ir.l < 12]
        paths = sorted(longer, key=lambda path: path.ir)
    return paths


@functools.cache
def _polynomial(
    path: _Coupling, irs: tuple[Irrep, ...], cg_signs: str
) -> dict[tuple[Monomial, int], float]:
    """The coefficient of each monomial in each component. All of x's copies are one, so it is
    symmetric."""
    first = sum(ir.dim for ir in irs[: path.segment])
    if path.shorter is None:
        return {((first + m,), m): 1.0 for m in range(path.ir.dim)}
    degrees = (path.ir.l, path.shorter.ir.l, irs[path.segment].l)
    scale = sign_convention(_NAME, cg_signs, *degrees) * math.sqrt(path.ir.dim)
    terms: dict[tuple[Monomial, int], float] = {}
    for (monomial, component), coefficient in _polynomial(path.shorter, irs, cg_signs).items():
        for m, a, j, value in nonzeros(*degrees):
            if a == component:
                key = (tuple(sorted((*monomial, first + j))), m)
                terms[key] = terms.get(key, 0.0) + scale * value * coefficient
    return {key: value for key, value in terms.items() if abs(value) > _NEGLIGIBLE}


def path_values(irs: tuple[Irrep, ...], out: Irrep, order: int, x: np.ndarray) -> np.ndarray:
    """What each weight of one order multiplies, as (points, out.dim, paths), at rows x of one
    channel's components."""
    paths = [path for path in _couplings(irs, order) if path.ir == out]
    values = np.zeros((len(x), out.dim, max(len(paths), 1)))
    for n, path in enumerate(paths):
        for (monomial, m), value in _polynomial(path, irs, "0.5").items():
            values[:, m, n] += value * x[:, monomial].prod(1)
    return values


def _independent(polynomials: list[dict]) -> list[tuple[dict, list[float]]]:
    """Paths are redundant. Gauss-Jordan elimination gives fewer and sparser polynomials, each with
    the share that every path has in it. It is elementwise, so that all machines round alike."""
    keys = sorted({key for polynomial in polynomials for key in polynomial})
    original = np.array([[polynomial.get(key, 0.0) for key in keys] for polynomial in polynomials])
    reduced, pivots = original.copy(), []
    for row in range(len(reduced) if keys else 0):
        column = int(np.argmax(np.abs(reduced[row])))
        if abs(reduced[row, column]) > _NEGLIGIBLE:
            unit = reduced[row] / reduced[row, column]
            reduced -= reduced[:, column, None] * unit
            reduced[row] = unit
            pivots.append((row, column))
    return [
        (
            {
                key: value
                for key, value in zip(keys, reduced[row].tolist())
                if abs(value) > _NEGLIGIBLE
            },
            original[:, column].tolist(),
        )
        for row, column in pivots
    ]


@functools.cache
def _formula(
    irs: tuple[Irrep, ...], outs: tuple[Irrep, ...], correlation: int, cg_signs: str, weights: int
) -> Formula:
    def contract(x: list, w: list) -> list:
        results, used = [], 0
        for out in outs:
            totals: list[Lanes] = [0.0] * out.dim
            for order in range(correlation, 0, -1):
                paths = [path for path in _couplings(irs, order) if path.ir == out]
                for polynomial, shares in _independent(
                    [_polynomial(path, irs, cg_signs) for path in paths]
                ):
                    weight = sum(
                        share * each
                        for share, each in zip(shares, w[used:])
                        if abs(share) > _NEGLIGIBLE
                    )
                    for m in range(out.dim):
                        totals[m] = totals[m] + weight * _evaluated(polynomial, m, x)
                used += max(len(paths), 1)
            results += totals
        return results

    return Formula.trace(contract, sum(ir.dim for ir in irs), weights)


def _evaluated(polynomial: dict, component: int, x: list) -> Lanes:
    """Horner's scheme on the last factor; the shorter products are shared between terms."""
    by_last: dict[int, Lanes] = {}
    for (monomial, m), value in polynomial.items():
        if m == component:
            by_last[monomial[-1]] = by_last.get(monomial[-1], 0.0) + value * math.prod(
                x[n] for n in monomial[:-1]
            )
    return sum(inner * x[last] for last, inner in by_last.items())


@functools.cache
def _mapping(
    irreps_in: Irreps, irreps_out: Irreps, correlation: int, cg_signs: str, paths: int, layout: str
) -> ChannelMap:
    channels = irreps_in[0].mul
    size = irreps_in.dim // channels
    whole = Segment(0, channels, size, size, 1)
    reads = (
        (0, whole if layout == "mul_ir" else whole.in_ir_mul()),
        (1, Segment(0, channels, paths, 1, channels)),
    )
    writes = tuple((0, segment) for segment in segments_of(irreps_out, layout))
    inputs = (Slot("x", irreps_in.dim), Slot("w", channels * paths, indexed=True))
    irs, outs = (tuple(ir for _, ir in each) for each in (irreps_in, irreps_out))
    formula = _formula(irs, outs, correlation, cg_signs, paths)
    part = Part(formula.expression, reads, writes)
    return ChannelMap("symmetric_contraction", (part,), inputs, (Slot("z", irreps_out.dim),))


class SymmetricContraction:
    """z = contraction(x, w, species), for x (nodes, channels, components of one channel).

    `w` has shape `weight_shape`: (elements, paths, channels), with MACE's weights joined along the
    paths, by output segment and then by falling order. `path_counts` gives the pieces' sizes.
    In the `ir_mul` layout, x is (nodes, components, channels).
    """

    layout = "mul_ir"  # of one that was pickled without it

    def __init__(
        self,
        irreps_in: IrrepsLike,
        irreps_out: IrrepsLike,
        correlation: int,
        num_elements: int,
        *,
        cg_signs: str = "0.5",
        layout: str = "mul_ir",
    ) -> None:
        self.layout = checked_layout(_NAME, layout)
        self.irreps_in, self.irreps_out = Irreps(irreps_in), Irreps(irreps_out)
        self.correlation, self.num_elements = (
            operator.index(correlation),
            operator.index(num_elements),
        )
        muls = {mul for mul, _ in self.irreps_in + self.irreps_out}
        if len(muls) != 1 or 0 in muls or not self.irreps_in or not self.irreps_out:
            raise ValueError(
                f"{_NAME}: all segments need one multiplicity above 0, "
                f"got {self.irreps_in} -> {self.irreps_out}"
            )
        if not 1 <= correlation <= MAX_CORRELATION or num_elements < 1:
            raise ValueError(
                f"{_NAME}: correlation must be from 1 to the limit of {MAX_CORRELATION} and "
                "num_elements at least 1, "
                f"got {correlation} and {num_elements}"
            )
        checked_degree(_NAME, (self.irreps_in + self.irreps_out).lmax)
        sign_convention(_NAME, cg_signs)
        (self._channels,), self._cg_signs = muls, cg_signs
        self._irs, self._outs = (
            tuple(ir for _, ir in each) for each in (self.irreps_in, self.irreps_out)
        )
        self._components = self.irreps_in.dim // self._channels
        if (
            monomials := math.comb(self._components + correlation - 1, correlation)
        ) > MAX_MONOMIALS:
            raise ValueError(
                f"{_NAME}: the limit is {MAX_MONOMIALS:,} monomials of the highest order, "
                f"got {monomials:,}"
            )
        counts = [
            Counter(path.ir for path in _couplings(self._irs, order))
            for order in range(correlation, 0, -1)
        ]
        self.path_counts = [max(count[out], 1) for out in self._outs for count in counts]
        self.weight_shape = (self.num_elements, sum(self.path_counts), self._channels)
        self.weight_numel = math.prod(self.weight_shape)

    def __repr__(self) -> str:
        return f"{_NAME}({self.irreps_in} -> {self.irreps_out} | correlation {self.correlation})"

    def __call__(self, x: Array, w: Array, species: Array) -> Array:
        """`species` holds each node's element number. The result is (nodes, irreps_out.dim)."""
        call = Placement(_NAME, x=x, w=w, species=species)
        x, w, species = call.arrays
        expect_one_precision(_NAME, x=x, w=w)
        first, second = (self._channels, self._components)[:: 1 if self.layout == "mul_ir" else -1]
        if x.shape[1:] != (first, second):
            raise ValueError(
                f"{_NAME}: x must have shape (nodes, {first}, {second}), got {x.shape}"
            )
        if w.shape != self.weight_shape:
            raise ValueError(f"{_NAME}: w must have shape {self.weight_shape}, got {w.shape}")
        if species.shape != x.shape[:1]:
            raise ValueError(
                f"{_NAME}: species needs a number for each of {x.shape[0]} nodes, "
                f"got shape {species.shape}"
            )
        index = RowIndex.of(_NAME, "species", species, self.num_elements)
        rows = [reshape(each, (each.shape[0], math.prod(each.shape[1:]))) for each in (x, w)]
        options = (self.correlation, self._cg_signs, self.weight_shape[1], self.layout)
        mapping = _mapping(self.irreps_in, self.irreps_out, *options)
        return call.result(apply_map(rows, mapping, index)[0])
