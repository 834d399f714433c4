"""A large structure in little memory: its atoms in chunks, one layer at a time.

A model's *cuts* are the per-atom arrays that it convolves or keeps. They are stored for all atoms,
and nothing else is. A *stage* runs the model on one chunk, with the earlier cuts read from the
stores, and yields the cuts up to the next that is convolved. The compiler drops the rest. On the
way back each stage but the last is computed again, and adds to the gradients of the cuts it read.
"""

from collections.abc import Sequence
from typing import NamedTuple

import dpkernels as dk
from dpkernels import Array
from dpkernels.atomistic.neighbourhood import Boundary, Neighbourhood, TableLayout
from dpkernels.atomistic.neighbours.selection import Pairs
from dpkernels.atomistic.potential import Params, Potential
from dpkernels.atomistic.stepping.halo import Halo
from dpkernels.atomistic.stepping.outline import Outliner, Stub
from dpkernels.atomistic.stepping.partition import Chunk, added_rows, chunks_of, rows_of
from dpkernels.atomistic.stepping.sites import Sites, tabulation_of
from dpkernels.atomistic.stepping.tables import Compile, Tables
from dpkernels.extending import is_differentiated, pulled_back


class _Cut(NamedTuple):
    is_sent: bool
    moves: bool  # with the edges' vectors
    shape: tuple[int, ...]  # of a row
    dtype: str


class _Cutter(Boundary):
    def __init__(self, given: Sequence[Array], ghosts: int) -> None:
        self._given, self._ghosts = given, ghosts
        self.made: list[Array] = []
        self.cuts: list[_Cut] = []

    def _cut(self, x: Array, is_sent: bool) -> Array:
        self.made.append(x)
        self.cuts.append(_Cut(is_sent, is_differentiated(x), x.shape[1:], x.dtype.name))
        if len(self.made) <= len(self._given):
            return self._given[len(self.made) - 1]
        unused = dk.zeros((self._ghosts, *x.shape[1:]), x.dtype, dk.device_of(x))
        return dk.concatenate([x, unused]) if is_sent else x

    def sent(self, per_atom: Array) -> Array:
        return self._cut(per_atom, True)

    def kept(self, per_atom: Array) -> Array:
        return self._cut(per_atom, False)


def _cuts(model: Potential, params: Params, stub: Stub) -> tuple[_Cut, ...]:
    cutter = _Cutter((), 0)

    def energies(vectors: Array) -> Array:
        moved = stub._replace(pairs=stub.pairs._replace(vectors=vectors))
        return model._site_energies(params, Outliner(moved, cutter))

    dk.vjp(energies, stub.pairs.vectors)
    return tuple(cutter.cuts)


class _Stage(NamedTuple):
    cuts: tuple[_Cut, ...]
    first: int  # of those that it makes. The last stage makes the energies instead
    end: int | None
    nodes: int
    layout: TableLayout | None


class _Whole(NamedTuple):
    params: Params
    tables: tuple[Array | None, ...]
    species: Array
    kinds: Array
    vectors: Array
    stores: Sequence[Array]  # of the cuts before the stage


def _inputs(stage: _Stage, whole: _Whole, chunk: Chunk) -> tuple[Array, list[Array]]:
    own = chunk.atoms[: stage.nodes]
    rows = [chunk.atoms if cut.is_sent else own for cut in stage.cuts]
    return rows_of(whole.vectors, chunk.edges), list(map(rows_of, whole.stores, rows))


def _made(
    model: Potential, stage: _Stage, whole: _Whole, chunk: Chunk, vectors: Array,
    given: Sequence[Array],
) -> list[Array]:  # fmt: skip
    species, kinds = (rows_of(each, chunk.atoms) for each in (whole.species, whole.kinds))
    structure = Pairs(chunk.receivers, chunk.senders, vectors, chunk.used).structure(
        species, stage.nodes
    )
    cutter = _Cutter(given, len(species) - stage.nodes)
    edges = Neighbourhood(structure, tabulation_of(stage.layout, kinds, whole.tables), cutter)
    energies = model._site_energies(whole.params, edges)
    return [energies] if stage.end is None else cutter.made[stage.first : stage.end]


def _forward(model: Potential, stage: _Stage, whole: _Whole, chunk: Chunk) -> list[Array]:
    return _made(model, stage, whole, chunk, *_inputs(stage, whole, chunk))


def _backward(
    model: Potential, stage: _Stage, whole: _Whole, chunk: Chunk, slopes: Sequence[Array | None]
) -> tuple[Array | None, Array | None, dict[int, Array]]:
    """The last stage's energies, and the gradients of the vectors and of the cuts that it read."""
    (vectors, given), own = _inputs(stage, whole, chunk), chunk.atoms[: stage.nodes]

    def made(vectors: Array, moving: dict[int, Array]) -> list[Array]:
        cuts = [moving.get(n, each) for n, each in enumerate(given)]
        return _made(model, stage, whole, chunk, vectors, cuts)

    moving = {n: each for n, each in enumerate(given) if stage.cuts[n].moves}
    cotangents = [None if each is None else rows_of(each, own) for each in slopes]
    if stage.end is None:
        cotangents = [dk.ones(stage.nodes, vectors.dtype, device=dk.device_of(vectors))]
    values, (pulls, found) = pulled_back(made, (vectors, moving), cotangents)
    energies = values[0] if stage.end is None else None
    return energies, pulls, {n: each for n, each in found.items() if each is not None}


class Chunked:
    def __init__(self, model: Potential, compile: Compile) -> None:
        self._model, self._cuts = model, compile(_cuts, (0,))
        self._forward, self._backward = compile(_forward, (0, 1)), compile(_backward, (0, 1))

    def pulls(
        self, size: int, stub: Stub, tables: Tables | None, sites: Sites, pairs: Pairs,
        halo: Halo | None,
    ) -> tuple[Array, Array]:  # fmt: skip
        """The atoms' energies, and their gradient in the edges' vectors."""
        model, (layout, rows, _) = self._model, tables or (None, (), 0)
        cuts = self._cuts(model, model.params, stub)
        chunks, size = chunks_of(pairs, sites.nodes, len(sites.species), size)
        ends = [n + 1 for n, cut in enumerate(cuts) if cut.is_sent]
        stages = [_Stage(cuts, a, b, size, layout) for a, b in zip([0, *ends], [*ends, None])]
        whole = _Whole(model.params, rows, sites.species, sites.kinds, pairs.vectors, [])

        def blank(cut: _Cut, ghosts: bool = False) -> Array:
            count = len(sites.species) if ghosts and cut.is_sent else sites.nodes
            return dk.zeros((count, *cut.shape), cut.dtype, model.device)

        stores: list[Array] = []
        for stage in stages[:-1]:
            made = [blank(cut) for cut in cuts[stage.first : stage.end]]
            for chunk in chunks:
                parts = self._forward(model, stage, whole._replace(stores=stores), chunk)
                for store, part in zip(made, parts):
                    added_rows(store, chunk.atoms, part)
            stores += [*made[:-1], halo.sent(made[-1]) if halo else made[-1]]
            del made
        energies, pulls = (
            dk.zeros(sites.nodes, model.dtype, model.device),
            dk.zeros_like(pairs.vectors),
        )
        gradients: dict[int, Array] = {}
        for stage in reversed(stages):
            del stores[stage.first :]
            slopes = [gradients.pop(n, None) for n in range(stage.first, stage.end or 0)]
            if stage.end and all(each is None for each in slopes):
                continue
            if halo and stage.end and slopes[-1] is not None:
                slopes[-1] = halo.returned(slopes[-1])
            for chunk in chunks:
                *own, found = self._backward(
                    model, stage, whole._replace(stores=stores), chunk, slopes
                )
                for total, places, part in zip((energies, pulls), (chunk.atoms, chunk.edges), own):
                    if part is not None:
                        added_rows(total, places, part)
                for n, part in found.items():
                    if n not in gradients:
                        gradients[n] = blank(cuts[n], ghosts=True)
                    added_rows(gradients[n], chunk.atoms, part)
        return energies, pulls
