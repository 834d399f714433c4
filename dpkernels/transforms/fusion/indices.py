"""Index arithmetic: a constant plus multiples of loop axes, of their digits, and of lookups."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

Bounds = tuple[int, int]  # the least value, and the greatest


@dataclass(eq=False, slots=True)
class Dimension:
    """Axes that are equally long because of the program, and not by chance. Decisions rest on
    these, so that they hold for every batch size."""

    size: int
    is_feature: bool = False  # whether it is the last axis of a matrix, which a batch seldom is
    is_short: bool = False  # whether kernels unroll it


@dataclass(eq=False, slots=True)
class Axis:
    number: int
    dimension: Dimension

    @property
    def size(self) -> int:
        return self.dimension.size

    @property
    def order(self) -> tuple:
        return 0, self.number

    @property
    def bounds(self) -> Bounds:
        return 0, self.size - 1

    @property
    def axes(self) -> frozenset[Axis]:
        return frozenset([self])


Axes = frozenset[Axis]


def long_among(axes: Iterable[Axis]) -> Axes:
    return frozenset(axis for axis in axes if not axis.dimension.is_short)


def in_order(axes: Iterable[Axis]) -> list[Axis]:
    return sorted(axes, key=lambda axis: axis.number)


@dataclass(frozen=True, slots=True)
class Digit:
    """`whole // base`, or `whole % base`."""

    whole: Index
    base: int
    is_quotient: bool

    @property
    def order(self) -> tuple:
        terms = [(term.order, factor) for term, factor in self.whole.terms]
        return 1, terms, self.whole.offset, self.base, self.is_quotient

    @property
    def bounds(self) -> Bounds:
        low, high = self.whole.bounds
        return (low // self.base, high // self.base) if self.is_quotient else (0, self.base - 1)

    @property
    def axes(self) -> Axes:
        return self.whole.axes


class _Value(Protocol):
    axes: Axes


@dataclass(eq=False, slots=True)
class Lookup:
    """An index that is read from memory, and so may be anything."""

    number: int
    value: _Value
    bounds: Bounds = (-(2**40), 2**40)

    @property
    def order(self) -> tuple:
        return 2, self.number

    @property
    def axes(self) -> Axes:
        return self.value.axes


Term = Axis | Digit | Lookup


class Index(NamedTuple):
    offset: int = 0
    terms: tuple[tuple[Term, int], ...] = ()

    @staticmethod
    def of(term: Term) -> Index:
        return Index(0, ((term, 1),))

    @property
    def bounds(self) -> Bounds:
        low = high = self.offset
        for term, factor in self.terms:
            first, last = (factor * end for end in term.bounds)
            low, high = low + min(first, last), high + max(first, last)
        return low, high

    @property
    def axes(self) -> Axes:
        return frozenset().union(*[term.axes for term, _ in self.terms])

    def factor(self, axis: Axis) -> int:
        return next((factor for term, factor in self.terms if term is axis), 0)

    def parts(self) -> Iterator[Index]:
        """Itself, and all that it divides."""
        yield self
        for term, _ in self.terms:
            if type(term) is Digit:
                yield from term.whole.parts()

    def lookups(self) -> list[Lookup]:
        return [term for part in self.parts() for term, _ in part.terms if type(term) is Lookup]

    def divides(self, axis: Axis) -> bool:
        return any(type(term) is Digit and axis in term.axes for term, _ in self.terms)


def combined(offset: int, scaled: Iterable[tuple[Index, int]]) -> Index:
    """The sum. Both digits of a number, in their places, become that number again."""
    factors: dict[Term, int] = {}
    for index, scale in scaled:
        offset += scale * index.offset
        for term, factor in index.terms:
            factors[term] = factors.get(term, 0) + scale * factor
    for term, factor in factors.items():
        if type(term) is not Digit or term.is_quotient or not factor:
            continue
        if factors.get(quotient := Digit(term.whole, term.base, True)) == factor * term.base:
            rest = tuple(pair for pair in factors.items() if pair[0] not in (term, quotient))
            return combined(offset, [(Index(0, rest), 1), (term.whole, factor)])
    kept = [pair for pair in factors.items() if pair[1]]
    return Index(offset, tuple(sorted(kept, key=lambda pair: pair[0].order)))


def divided(index: Index, base: int) -> tuple[Index, Index]:
    """The quotient and the remainder."""
    exact = Index(0, tuple((term, f // base) for term, f in index.terms if not f % base))
    rest = Index(index.offset, tuple(pair for pair in index.terms if pair[1] % base))
    low, high = (end // base for end in rest.bounds)
    if low == high:
        return exact._replace(offset=low), rest._replace(offset=rest.offset - low * base)
    quotient, remainder = (Index.of(Digit(rest, base, flag)) for flag in (True, False))
    return combined(0, [(exact, 1), (quotient, 1)]), remainder
