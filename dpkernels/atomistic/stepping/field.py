"""A model as a force field, with what it keeps between steps. What is kept changes no result."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

import dpkernels as dk
from dpkernels import Array
from dpkernels.atomistic.neighbourhood import (
    WHOLE,
    Neighbourhood,
    RadialNetwork,
    TableLayout,
)
from dpkernels.atomistic.neighbours.selection import Pairs
from dpkernels.atomistic.potential import Params, Potential
from dpkernels.atomistic.stepping.chunks import Chunked
from dpkernels.atomistic.stepping.halo import Halo, Shipping
from dpkernels.atomistic.stepping.outline import Outline
from dpkernels.atomistic.stepping.sites import Sites, tabulation_of, tallied
from dpkernels.atomistic.stepping.tables import (
    FEWEST_ATOMS,
    REFINEMENTS,
    Marks,
    Splines,
    Tables,
    differ,
    marks_of,
)
from dpkernels.extending import Digests, checks_as_flag, compiled, is_bundling

T = TypeVar("T")

WHOLE_BYTES = 3 << 29  # the most that a step may take before it goes by chunks
_CHUNK_BYTES = {"cpu": 1 << 27, "gpu": 1 << 29}
_FEW_EDGES = 1 << 13
_STALE = 2  # a flag; a bad index gives 1
_LONG_RUN = 1024  # atoms, for which one step repays tables as a long run of any size does


class Plan(NamedTuple):
    tables: Tables | None
    marks: Marks | None
    chunk: int | None  # atoms

    @property
    def shortest(self) -> float:
        return self.tables.shortest if self.tables else 0.0

    def is_like(self, other: "Plan") -> bool:
        return self.tables is other.tables and self.chunk == other.chunk


class Weights:
    """A model's parameters as they were for a result."""

    def __init__(self, model: Potential) -> None:
        self._model, self._params = model, dict(model.params)
        self._digests = Digests(self._params.values())

    def are_those_of(self, model: Potential) -> bool:
        same = model is self._model and model.params.keys() == self._params.keys()
        return (
            same
            and all(x is self._params[name] for name, x in model.params.items())
            and self._digests.unchanged()
        )


class Found(NamedTuple):
    """Unless the flag is zero, the tallies cannot be used, and `ForceField.mend` tells why."""

    tallies: Array
    flag: Array


class _Given(NamedTuple):
    params: Params
    tables: tuple[Array | None, ...]
    species: Array
    kinds: Array
    pairs: Pairs


def _tallied(
    model: Potential, layout: TableLayout | None, given: _Given, halo: Halo | None
) -> tuple[Array, list[RadialNetwork]]:
    nodes, networks = len(given.species) - (len(halo.sources) if halo else 0), []
    structure = given.pairs.structure(given.species, nodes)
    tabulation = tabulation_of(layout, given.kinds, given.tables)

    def total(vectors: Array) -> tuple[Array, Array]:
        edges = Neighbourhood(structure._replace(vectors=vectors), tabulation, halo or WHOLE)
        energies = model._site_energies(given.params, edges)
        networks.extend(edges._networks)
        return dk.sum(energies), energies

    pulls, energies = dk.grad(total, has_aux=True)(structure.vectors)
    return tallied(energies, pulls, structure), networks


def _checked_step(
    model: Potential, layout: TableLayout | None, shipping: Shipping | None, given: _Given,
    rows: tuple[Array, Array] | None,
) -> Array:  # fmt: skip
    return _tallied(model, layout, given, rows and Halo(shipping, *rows))[0]


def _step(
    model: Potential, layout: TableLayout | None, outline: Outline | None, given: _Given,
    marks: Marks | None,
) -> Found:  # fmt: skip
    tallies, networks = _tallied(model, layout, given, None)
    if marks is None:
        return Found(tallies, checks_as_flag(tallies))
    values = marks_of(networks, model.cutoff, marks.pairs, tallies)
    stale = dk.logical_or(differ(values, marks.values), Outline.of(networks) != outline)
    return Found(tallies, dk.where(stale, _STALE, checks_as_flag(tallies)))


def _tallies(energies: Array, pulls: Array, species: Array, pairs: Pairs) -> Array:
    return tallied(energies, pulls, pairs.structure(species, len(energies)))


def _uncompiled(function: Callable[..., T], static_argnums: Sequence[int]) -> Callable[..., T]:
    return function


class ForceField:
    def __init__(
        self, model: Potential, jit: bool, splines: bool | None, chunk: int | None
    ) -> None:
        if chunk is not None and operator.index(chunk) < 1:
            raise ValueError(f"chunk must be at least one atom, got {chunk}")
        compile = compiled if jit else _uncompiled
        self.model, self._wants_splines, self._chunk = model, splines, chunk
        self._step = compile(_step, (0, 1, 2))
        self._checked_step = compile(_checked_step, (0, 1, 2))
        self._steps_see_marks = True  # unless they turn out to round them in their own way
        self._tallies = compile(_tallies, ())
        self._splines, self._chunked = Splines(model, compile), Chunked(model, compile)

    def tables_for(
        self, present: tuple[int, ...], atoms: int, shortest: float, long_run: bool
    ) -> tuple[Tables | None, Marks | None]:
        atoms = max(atoms, _LONG_RUN * long_run)
        if self._wants_splines is None:
            refinement = atoms // FEWEST_ATOMS if self.model.dtype == np.float32 else 0
        else:
            refinement = REFINEMENTS[-1] * self._wants_splines
        has_edges = long_run or shortest < math.inf
        return self._splines.best(present, atoms, refinement * has_edges, shortest)

    def bytes_for(self, atoms: int, edges: float, tabulated: bool) -> float:
        numbers = self._splines.outline.numbers_for(atoms, edges, tabulated)
        return self.model.dtype.itemsize * numbers

    def plan(self, sites: Sites, edges: int, shortest: float, long_run: bool = False) -> Plan:
        """For a graph with room for so many edges. `shortest` is infinite if it has none."""
        atoms, chunk = sites.nodes, self._chunk or sites.nodes
        tables, marks = self.tables_for(sites.present, atoms, shortest, long_run)
        if self._chunk is None and edges > _FEW_EDGES:
            needed = self.bytes_for(atoms, edges, tables is not None)
            if needed > WHOLE_BYTES:
                chunk = math.ceil(atoms * _CHUNK_BYTES[self.model.device.tuning] / needed)
        return Plan(tables, marks, chunk if chunk < atoms else None)

    def renews_tables(self, plan: Plan) -> bool:
        """If the model has changed since the plan's were made. The plan is then of no use."""
        return plan.marks is not None and self._splines.forget_if_stale(plan.marks)

    def steady_plan(self, sites: Sites, edges: int, shortest: float) -> Plan:
        """For a long run, in whose steps the model does not change."""
        if self.renews_tables(plan := self.plan(sites, edges, shortest, long_run=True)):
            plan = self.plan(sites, edges, shortest, long_run=True)
        return plan._replace(marks=None)

    def _given(self, plan: Plan, sites: Sites, pairs: Pairs) -> tuple[TableLayout | None, _Given]:
        layout, rows, _ = plan.tables or (None, (), 0)
        return layout, _Given(self.model.params, rows, sites.species, sites.kinds, pairs)

    def tallies(self, plan: Plan, sites: Sites, pairs: Pairs, halo: Halo | None = None) -> Array:
        """It waits for the device, and takes the plan's tables on trust."""
        if plan.chunk is not None:
            found = self._chunked.pulls(
                plan.chunk, self._splines.stub, plan.tables, sites, pairs, halo
            )
            return self._tallies(*found, sites.species, pairs)
        layout, given = self._given(plan, sites, pairs)
        shipping, rows = (halo.shipping, (halo.wanted, halo.sources)) if halo else (None, None)
        return self._checked_step(self.model, layout, shipping, given, rows)

    def found(self, plan: Plan, sites: Sites, pairs: Pairs) -> Found:
        """Without waiting for the device, unless it goes by chunks."""
        if plan.chunk is None and self._steps_see_marks:
            layout, given = self._given(plan, sites, pairs)
            outline = plan.marks and self._splines.outline
            return self._step(self.model, layout, outline, given, plan.marks)
        flag = dk.full(1, _STALE * self.renews_tables(plan), np.int32, device=self.model.device)
        return Found(self.tallies(plan, sites, pairs), flag)

    def mend(self, found: Found, plan: Plan, sites: Sites, pairs: Pairs) -> bool:
        """Whether the step must be planned and taken again. A bad index in the model raises."""
        if (flag := dk.asnumpy(found.flag)[0]) == _STALE:
            if plan.chunk is None and self._steps_see_marks:
                self._steps_see_marks = self.renews_tables(plan)
        elif flag:
            self.tallies(plan, sites, pairs)
            raise RuntimeError(
                f"{type(self.model).__name__} used an index out of range, but repeating the step "
                "did not show where"
            )
        return bool(flag)

    def bundle(self, sites: Sites, pairs: Pairs) -> None:
        """If kernels are being collected for another machine, those of other structures too."""
        if is_bundling():
            tables, marks = self.tables_for(sites.present, 2**31, math.inf, long_run=True)
            for plan in (
                Plan(None, None, None),
                Plan(tables, marks, None),
                Plan(tables, None, None),
            ):
                self.found(plan, sites, pairs)
                self.found(plan._replace(chunk=-(-sites.nodes // 2)), sites, pairs)

    def checked(self, sites: Sites, pairs: Pairs, shortest: float, long_run: bool = False) -> Array:
        """The tallies."""
        self.bundle(sites, pairs)
        for _ in range(3):
            plan = self.plan(sites, len(pairs.vectors), shortest, long_run)
            if not self.mend(found := self.found(plan, sites, pairs), plan, sites, pairs):
                return found.tallies
        raise ValueError(
            f"the radial functions of {type(self.model).__name__} differ from call to call, so "
            "splines cannot stand in for them; pass splines=False"
        )
