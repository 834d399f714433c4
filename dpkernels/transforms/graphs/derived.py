"""A function of flat values under one transformation, as the rules of graphs stage it.

Each result comes with whether the transformation has touched it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from dpkernels.core.definition import Definition
from dpkernels.plumbing.trees import Tree, leaves, substituted
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import Number
from dpkernels.runtime.programs.virtual import Virtual
from dpkernels.transforms.backward import Pending, walk_back
from dpkernels.transforms.batching import Batch, Batched
from dpkernels.transforms.forward import Forward
from dpkernels.transforms.ledger import run_followed
from dpkernels.transforms.tape import Entry, Tape, updates_in_graph

Flat = Callable[..., list]


def batched(
    function: Flat, size: int, flags: Sequence[bool], values: Sequence, forced: Sequence[bool] = ()
) -> tuple[list, list[bool]]:
    """The first results are batched wherever `forced` says so."""
    batch = Batch(size, next((arrays.device_of(x) for x, flag in zip(values, flags) if flag), None))
    given = [Batched(x, batch) if flag else x for x, flag in zip(values, flags, strict=True)]
    with batch.opened():
        results = run_followed(lambda: function(*given), batch, batch.marker)
    found = [batch.owns(x) or any(forced[n : n + 1]) for n, x in enumerate(results)]
    return [batch.whole(x) if flag else x for x, flag in zip(results, found)], found


def pushed(function: Flat, values: Sequence, tangents: Sequence[Array | None]) -> tuple[list, list]:
    """The results, and their tangents or None."""
    level = Forward()
    given = [x if t is None else level.input(x, t) for x, t in zip(values, tangents, strict=True)]
    with level.opened():
        results = run_followed(lambda: function(*given), level)
    moved = [x.tangent if level.owns(x) else None for x in results]
    return [x.primal if level.owns(x) else x for x in results], moved


def identity(value: object) -> int:
    """The same for the twins of one traced array."""
    return id(value.variable if type(value) is Virtual and value.variable else value)


class Linearisation:
    """A tape that was recorded on virtual arrays, to be walked back with others in their place."""

    def __init__(self, entries: list[Entry], inputs: list[int], outputs: list[int | None]) -> None:
        self._entries = [dataclasses.replace(x, values=x.recalled(), recalls={}) for x in entries]
        self._inputs, self._outputs = inputs, outputs
        self.moving = [slot is not None for slot in outputs]
        kept: dict[int, object] = {}
        for entry in self._entries:
            if isinstance(entry.rule, Definition) and entry.rule.rules.updates:
                raise updates_in_graph(entry.name)
            saved = leaves([entry.values[position] for position in entry.saved()])
            kept.update({identity(x): x for x in saved if type(x) is Virtual})
            kept.update({id(x): x for x in leaves(entry.values) if type(x) is Number})
        self.saved = list(kept.values())

    def pull(
        self,
        saved: Sequence,
        cotangents: Sequence[Array | None],
        totals: Sequence[Array | None] = (),
    ) -> list[Array | None]:
        """The gradient of each input that needs one, added to its total if it is given one."""
        known = dict(zip(map(identity, self.saved), saved, strict=True))

        def now(leaf: Tree) -> object:
            if type(leaf) is Virtual and identity(leaf) not in known:  # only its shape matters
                known[identity(leaf)] = arrays.allocate(leaf.shape, leaf.dtype, leaf.home)
            return known[identity(leaf)] if type(leaf) in (Virtual, Number) else leaf

        pending = Pending()
        for slot, each in (*zip(self._inputs, totals), *zip(self._outputs, cotangents)):
            if slot is not None:
                pending.add(slot, each)
        entries = [dataclasses.replace(x, values=substituted(x.values, now)) for x in self._entries]
        list(walk_back(entries, pending))
        return [pending.take(slot) for slot in self._inputs]


def linearised(
    function: Flat, values: Sequence, needs: Sequence[bool]
) -> tuple[list, Linearisation]:
    tape = Tape()
    given = [tape.input(x) if flag else x for x, flag in zip(values, needs, strict=True)]
    inputs = [x.slot for x, flag in zip(given, needs) if flag]
    with tape.opened():
        results = run_followed(lambda: function(*given), tape)
    outputs = [x.slot if tape.owns(x) else None for x in results]
    return [x.primal if tape.owns(x) else x for x in results], Linearisation(
        tape.entries, inputs, outputs
    )
