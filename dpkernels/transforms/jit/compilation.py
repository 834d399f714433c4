"""One trace of a function: its graph, and the program that this is lowered to when first run."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable

import numpy as np

from dpkernels.core.signatures import Holder
from dpkernels.core.tracer import Tracer
from dpkernels.functions.elementwise.catalogue import copy
from dpkernels.plumbing import trees
from dpkernels.plumbing.branches import Accessor
from dpkernels.runtime.backend import Device
from dpkernels.runtime.programs.numbers import Number, fresh
from dpkernels.runtime.programs.program import STALE, Premises, Program
from dpkernels.runtime.programs.virtual import Role, Virtual
from dpkernels.runtime.traced import Unshaped
from dpkernels.transforms.graphs.staging import Path, Stage
from dpkernels.transforms.jit import pipeline
from dpkernels.transforms.jit.call import Compile, GraphCall
from dpkernels.transforms.jit.schedule import Schedule
from dpkernels.transforms.jit.tracing import Trace


def _returned(stage: Stage, leaf: object) -> object:
    """A result that belongs to the caller."""
    if isinstance(leaf, Unshaped):
        leaf.refuse()
    if isinstance(leaf, Holder):
        return leaf.as_branch(
            functools.partial(trees.tree_map, functools.partial(_returned, stage))
        )
    if isinstance(leaf, np.ndarray):
        return fresh(np.copy, leaf.copy())
    leaf = stage.lifted(leaf)
    is_captured = type(leaf) is Virtual and leaf.strided.owner.role is Role.CAPTURED
    return copy(leaf) if is_captured else leaf


def _is_traced(leaf: object) -> bool:
    return type(leaf) in (Virtual, Number)


def _waited(device: Device) -> bool:
    device.synchronize()
    return True


def _wait_for_other_queues(trace: Trace) -> None:
    """A step waits for dpnp's work on its own queue alone."""
    queues = {id(each.whole.device): each.whole.device for each in trace.outside}.values()
    for device in queues:
        if sum(other.context is device.context for other in queues) > 1:
            trace.guards[functools.partial(_waited, device)] = ()


def _found(path: Path, given: object) -> object:
    for key in path.keys:
        given = key.take(given) if type(key) is Accessor else given[key]  # type: ignore[index]
    return given


class Compilation:
    def __init__(self, name: str, stage: Stage, result: object, compile: Compile) -> None:
        """While the stage is open."""
        self._result = trees.tree_map(functools.partial(_returned, stage), result)
        self.graph = stage.graph(list(filter(_is_traced, trees.leaves(self._result))))
        self._sources, self._call = stage.sources, GraphCall(name, self.graph, compile)
        self.closes_over_tracers = any(isinstance(each, Tracer) for each in stage.sources)
        self._trace: Trace | None = stage.trace
        self._premises: Premises | None = None
        self._program: Program | None = None
        self._lock = threading.RLock()
        _wait_for_other_queues(stage.trace)

    def _arrays(self) -> list[Virtual]:
        return [leaf for leaf in trees.leaves(self._result) if type(leaf) is Virtual]

    def schedule(self) -> Schedule:
        assert self._trace is not None
        return pipeline.improved(self._trace, [each.strided for each in self._arrays()])

    def program(self) -> Program:
        with self._lock:
            if (trace := self._trace) is not None:
                schedule = self.schedule()
                trace.steps = pipeline.lowered(trace, schedule)
                for array, place in zip(self._arrays(), schedule.results):
                    array.strided = place
                self._program = Program(trace, self._result, replayed=True)
                self._premises, self._trace = self._premises or Premises(trace), None
                vars(self)["run"] = self._program.run
                trace.discard()
            assert self._program is not None
            return self._program

    def run(self, given: tuple) -> object:
        return self.program().run(given)

    def timed(self) -> Callable[[tuple], object]:
        return self.program().timed()

    def holds(self, given: tuple) -> bool:
        """For plain arguments of its signature."""
        with self._lock:
            if self._trace is not None and self._premises is None:
                self._premises = Premises(self._trace)
        assert self._premises is not None
        return self._premises.run(given) is not STALE

    def transformed(self, given: tuple) -> object:
        """The result, for arguments that may be traced."""
        operands = (_found(x, given) if type(x) is Path else x for x in self._sources)
        results = iter(self._call(*operands))
        return trees.tree_map(lambda x: next(results) if _is_traced(x) else x, self._result)
