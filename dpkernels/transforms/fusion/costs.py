"""The cost model: what it takes to compute a value again, against storing it and reading it back.

It counts arithmetic and the arrays that must be read in full. It never looks at a clock, nor at the
size of a batch, so the same program always gets the same kernels and the same bits.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping
from typing import NamedTuple

from dpkernels.functions.elementwise.tasks import Gathering
from dpkernels.language.expression import Expression, operands_of
from dpkernels.language.primitives import PRIMITIVES, Rule
from dpkernels.runtime.programs.virtual import Buffer
from dpkernels.runtime.strided import Strided
from dpkernels.transforms.fusion.work import Version, Work
from dpkernels.transforms.jit.schedule import Schedule, fills_buffer

_FREE = ("cast", "positive", "_promoted")
_PRICES = {"divide": 3, "sqrt": 4, "floor_divide": 12, "remainder": 12, "power": 12}
_FUNCTION = 12
_CHEAP, _MOST_REPEATED, _MOST_FOR_NO_MEMORY = 6, 8, 160
_MOST_TRACKED = 64


@functools.lru_cache(maxsize=4096)
def operations(expression: Expression) -> int:
    return sum(bool(operands_of(step)) for step in expression.steps) or 1


@functools.lru_cache(maxsize=4096)
def price(expression: Expression) -> int:
    names = [step[0] for step in expression.steps if operands_of(step) and step[0] not in _FREE]
    return sum(
        _PRICES.get(n, _FUNCTION if PRIMITIVES[n].rule is Rule.INEXACT else 1) for n in names
    )


class Estimate(NamedTuple):
    """Of a value that is computed from the nearest arrays that are likely to be stored."""

    prices: frozenset[tuple[int, int]]  # of each step, by its position
    streams: frozenset[tuple]  # a buffer that is read in full, and the views on the way from it
    follows_reduction: bool = False
    sources: frozenset[Buffer] = frozenset()  # the streams' buffers, and those of reductions

    @property
    def price(self) -> int:
        return sum(each for _, each in self.prices)

    @property
    def is_cheap(self) -> bool:
        """Enough to be computed once for each element of something larger."""
        return self.price <= _CHEAP and len(self.streams) <= 2

    def repays_repeating(self, in_one_kernel: bool) -> bool:
        """A later kernel must not keep two arrays alive in place of one."""
        if not self.streams:  # as for the pairs of a broadcast
            return self.price <= _MOST_FOR_NO_MEMORY
        if in_one_kernel and not self.price:
            return True
        own = {each[0] for each in self.streams if not each[0].role.is_outside}
        fits = len(self.streams) <= 2 and (in_one_kernel or len(own) < 2)
        return (fits and self.price <= _MOST_REPEATED) or (not self.price and len(own) < 2)


def _stored(buffer: Buffer, like: Estimate | None = None, is_reduced: bool = False) -> Estimate:
    sources = like.sources if like and (is_reduced or like.follows_reduction) else [buffer]
    follows = is_reduced or bool(like and like.follows_reduction)
    return Estimate(frozenset(), frozenset([(buffer,)]), follows, frozenset(sources))


def _through(view: Strided, inner: Estimate) -> Estimate:
    whole = view.owner.whole
    if view.pointer == whole.pointer and view.reach()[1] == whole.reach()[1]:
        return inner
    way = view.pointer, view.strides
    return inner._replace(streams=frozenset((*each, way) for each in inner.streams))


def estimates(schedule: Schedule, works: Mapping[int, Work]) -> dict[Work, Estimate]:
    kept = set(schedule.returned)
    kept.update(a.owner for n, s in enumerate(schedule.steps) if n not in works for a in s.arrays)
    reads = collections.Counter(w.version(view) for w in works.values() for view in w.views)
    known: dict[Version, Estimate] = {}
    found = {}
    for work in works.values():
        own = Estimate(
            frozenset([(work.position, price(work.task.function.expression))]), frozenset()
        )
        read = [view for view in work.views if all(view.strides[n] for n in work.long_axes)]
        read += [
            x.owner.whole.on(x.owner)
            for x in work.task.targets
            if not fills_buffer(x) and work.before[x.owner] >= 0
        ]
        parts = [own, *(_through(x, known.get(work.version(x)) or _stored(x.owner)) for x in read)]
        if isinstance(work.task.form, Gathering):
            parts.append(_stored(work.views[0].owner))
        prices, streams, follows, sources = zip(*parts)
        union = frozenset().union
        found[work] = whole = Estimate(
            union(*prices), union(*streams), any(follows), union(*sources)
        )
        is_long = max(map(len, (whole.prices, whole.streams, whole.sources))) > _MOST_TRACKED
        for buffer in (target.owner for target in work.task.targets):
            is_shared = reads[buffer, work.position] > 1 and not whole.repays_repeating(True)
            is_stored = work.has_loop or is_shared or buffer in kept or buffer.role.is_outside
            stored = _stored(buffer, None if is_long else whole, work.has_loop)
            known[buffer, work.position] = stored if is_stored or is_long else whole
    return found
