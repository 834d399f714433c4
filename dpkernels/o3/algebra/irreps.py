"""Irreducible representations of O(3), and lists of them in e3nn's notation."""

from __future__ import annotations

import functools
import itertools
import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, SupportsIndex, cast, overload

import numpy as np

from dpkernels.o3.algebra.wigner import checked_orthogonal, wigner_D
from dpkernels.plumbing.choices import choice
from dpkernels.runtime.geometry import Array

LAYOUTS = ("mul_ir", "ir_mul")
# Far above any model. Past them, merely listing what irreps hold would hang or exhaust memory.
MAX_IRREP_DEGREE = 1000
MAX_SEGMENTS = 2**16
MAX_DIM = 2**26
MAX_MATRIX_DIM = 2**14


def _within(what: str, count: int, limit: int) -> int:
    if count > limit:
        raise ValueError(f"the limit on {what} is {limit:,}, got {count:,}")
    return count


def checked_layout(caller: str, layout: str) -> str:
    return choice(caller, "layout", layout, LAYOUTS)


class Irrep(tuple):
    """A degree and a parity: `Irrep("1o")` or `Irrep(1, -1)`."""

    __slots__ = ()

    def __new__(cls, l: int | str | Sequence[int], p: int | None = None) -> Irrep:
        if isinstance(l, str):
            parsed = re.fullmatch(r"\s*([0-9]+)\s*([eoy])\s*", l.lower())
            if parsed is None:
                raise ValueError(
                    f"{l!r} is not an irrep: expected a degree and e, o or y, like '1o'"
                )
            l, given = int(parsed[1]), p
            p = {"e": 1, "o": -1, "y": (-1) ** l}[parsed[2]]
            if given not in (None, p):
                raise ValueError(f"the irrep {parsed[0]!r} has the parity {p}, but p={given}")
        elif p is None:
            l, p = l  # type: ignore[misc]
        l = operator.index(l)  # type: ignore[arg-type]
        if l < 0 or p not in (1, -1):
            raise ValueError(f"an irrep has a degree >= 0 and a parity of 1 or -1, got ({l}, {p})")
        return super().__new__(
            cls, (_within("an irrep's degree", int(l), MAX_IRREP_DEGREE), int(p))
        )

    @property
    def l(self) -> int:  # noqa: E743
        """The degree."""
        return self[0]

    @property
    def p(self) -> int:
        """The parity, 1 or -1."""
        return self[1]

    @property
    def dim(self) -> int:
        """The number of components, 2 l + 1."""
        return 2 * self[0] + 1

    def __repr__(self) -> str:
        return f"{self.l}{'e' if self.p == 1 else 'o'}"

    def __mul__(self, other: object) -> Iterator[Irrep]:  # type: ignore[override]
        """The irreps that the two couple to."""
        other = Irrep(other)  # type: ignore[arg-type]
        return (
            Irrep(l, self.p * other.p) for l in range(abs(self.l - other.l), self.l + other.l + 1)
        )


class MulIrrep(NamedTuple):
    mul: int
    ir: Irrep

    @property
    def dim(self) -> int:
        return self.mul * self.ir.dim

    def __repr__(self) -> str:
        return f"{self.mul}x{self.ir}"


class Sorted(NamedTuple):
    irreps: Irreps
    p: tuple[int, ...]  # where each segment went
    inv: tuple[int, ...]  # where each came from


def _segment(given: Any) -> MulIrrep:
    if isinstance(given, Irrep):
        return MulIrrep(1, given)
    if isinstance(given, str):
        parsed = re.fullmatch(r"\s*(?:([0-9]+)\s*x\s*)?([0-9]+\s*[eoy])\s*", given.lower())
        if parsed is None:
            raise ValueError(f"{given.strip()!r} is not a segment like '32x0e' or '1o'")
        return MulIrrep(int(parsed[1] or 1), Irrep(parsed[2]))
    mul, ir = given
    if operator.index(mul) < 0:
        raise ValueError(f"a multiplicity cannot be negative, got {mul}")
    return MulIrrep(int(mul), Irrep(ir))


class Irreps(tuple):
    """Segments `mul x irrep`, kept as written: `Irreps("32x0e + 8x1o")`."""

    def __new__(cls, irreps: IrrepsLike = "") -> Irreps:
        if isinstance(irreps, Irrep):
            parts: Any = [irreps]
        else:
            parts = (
                (irreps.split("+") if irreps.strip() else []) if isinstance(irreps, str) else irreps
            )
        try:
            made = super().__new__(cls, map(_segment, itertools.islice(parts, MAX_SEGMENTS + 1)))
        except (ValueError, TypeError) as error:
            raise type(error)(f"malformed irreps {irreps!r}: {error}") from None
        _within("the segments of irreps", len(made), MAX_SEGMENTS)
        _within("the dimension of irreps", made.dim, MAX_DIM)
        return made

    @staticmethod
    def spherical_harmonics(lmax: int, p: int = -1) -> Irreps:
        """The irreps of the spherical harmonics, from degree 0 to `lmax`."""
        degrees = range(_within("an irrep's degree", lmax, MAX_IRREP_DEGREE) + 1)
        return Irreps([(1, (l, p**l)) for l in degrees])

    @functools.cached_property
    def dim(self) -> int:
        return sum(segment.dim for segment in self)

    @property
    def num_irreps(self) -> int:
        """The sum of the multiplicities."""
        return sum(mul for mul, _ in self)

    @property
    def ls(self) -> list[int]:
        """The degree of every channel."""
        return [ir.l for mul, ir in self for _ in range(mul)]

    @property
    def lmax(self) -> int:
        """The highest degree."""
        return max((ir.l for mul, ir in self if mul), default=0)

    def slices(self) -> list[slice]:
        """Where each segment lies along the last axis."""
        bounds = itertools.accumulate((segment.dim for segment in self), initial=0)
        return [slice(*pair) for pair in itertools.pairwise(bounds)]

    def count(self, ir: Irrep | str) -> int:
        """How many channels have this irrep."""
        return sum(mul for mul, each in self if each == Irrep(ir))

    def sort(self) -> Sorted:
        """A stable sort by degree, odd before even."""
        order = sorted(range(len(self)), key=lambda position: self[position].ir)
        places = sorted(range(len(self)), key=order.__getitem__)
        return Sorted(Irreps([self[position] for position in order]), tuple(places), tuple(order))

    def simplify(self) -> Irreps:
        """Merge neighbours with one irrep, and drop empty segments."""
        runs = itertools.groupby(
            (segment for segment in self if segment.mul), lambda segment: segment.ir
        )
        return Irreps([(sum(mul for mul, _ in run), ir) for ir, run in runs])

    def D_from_matrix(self, matrix: Array, layout: str = "mul_ir") -> np.ndarray:
        """The (dim, dim) matrix by which a 3 x 3 rotation or reflection acts."""
        result = np.zeros((_within("a D matrix's side", self.dim, MAX_MATRIX_DIM),) * 2)
        for (mul, _), part, block in zip(self, self.slices(), self._blocks(matrix)):
            factors = (np.eye(mul), block)
            result[part, part] = np.kron(
                *(factors if checked_layout("D_from_matrix", layout) == "mul_ir" else factors[::-1])
            )
        return result

    def _places(self) -> dict[Irrep, list[int]]:
        places: dict[Irrep, list[int]] = {}
        for place, (_, ir) in enumerate(self):
            places.setdefault(ir, []).append(place)
        return places

    def _blocks(self, matrix: Any) -> list[np.ndarray]:
        matrix = checked_orthogonal("D_from_matrix", matrix)
        sign = np.sign(np.linalg.det(matrix))
        return [wigner_D(ir.l, sign * matrix) * (ir.p if sign < 0 else 1) for _, ir in self]

    def __repr__(self) -> str:
        return "+".join(map(repr, self))

    def __contains__(self, ir: object) -> bool:
        return any(each == Irrep(cast(Irrep, ir)) for _, each in self)

    @overload
    def __getitem__(self, index: SupportsIndex) -> MulIrrep: ...

    @overload
    def __getitem__(self, index: slice) -> Irreps: ...

    def __getitem__(self, index: SupportsIndex | slice) -> MulIrrep | Irreps:
        found = super().__getitem__(index)
        return Irreps(found) if isinstance(index, slice) else found  # type: ignore[return-value]

    def __add__(self, other: IrrepsLike) -> Irreps:  # type: ignore[override]
        return Irreps([*self, *Irreps(other)])

    def __mul__(self, times: SupportsIndex) -> Irreps:
        _within("the segments of irreps", len(self) * operator.index(times), MAX_SEGMENTS)
        return Irreps(list(self) * times)

    __rmul__ = __mul__


IrrepsLike = Irreps | Irrep | str | Sequence[object]
