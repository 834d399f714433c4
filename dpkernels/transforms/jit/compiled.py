"""`jit`: the function that looks for a program, and traces one if there is none."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from dpkernels.core import signatures
from dpkernels.core.placement import as_kind_of
from dpkernels.core.prepared import UNPREPARED, Programs, Shelf
from dpkernels.core.signatures import DECLARED, Holder, Signers, UnsignedError
from dpkernels.core.tracer import ForeignTracerError, Tracer, open_levels
from dpkernels.functions.elementwise.catalogue import copy
from dpkernels.plumbing import trees
from dpkernels.plumbing.pickling import Immutable, reduce_decorated
from dpkernels.plumbing.trees import substituted
from dpkernels.runtime import arrays, devices, modes
from dpkernels.runtime.backend import Device
from dpkernels.runtime.programs.numbers import Number, fresh
from dpkernels.runtime.programs.program import Program
from dpkernels.runtime.programs.recording import Recording
from dpkernels.runtime.programs.virtual import Role, Virtual, buffer_of
from dpkernels.transforms.boundary import HostCopies, keeping_branches
from dpkernels.transforms.interception import intercept_array_libraries
from dpkernels.transforms.jit import diagnosis
from dpkernels.transforms.jit.graph import Graph
from dpkernels.transforms.jit.passes.checks import with_late_checks
from dpkernels.transforms.jit.passes.constants import without_uploads
from dpkernels.transforms.jit.passes.dead import without_dead_steps
from dpkernels.transforms.jit.passes.fusion import with_fused_steps
from dpkernels.transforms.jit.passes.repeated import without_repeated_steps
from dpkernels.transforms.jit.tracing import Trace

PASSES = (
    without_uploads,
    without_repeated_steps,
    without_dead_steps,
    with_fused_steps,
    with_late_checks,
)
MOST_PROGRAMS = 64


def _returned(trace: Trace, leaf: object) -> Any:
    """A result that belongs to the caller."""
    if isinstance(leaf, Tracer) and leaf.level.open:
        raise ForeignTracerError("the result")
    if isinstance(leaf, Holder):
        return leaf.as_branch(
            functools.partial(trees.tree_map, functools.partial(_returned, trace))
        )
    if isinstance(leaf, np.ndarray):
        return fresh(np.copy, leaf.copy())
    leaf = trace.virtual(leaf)
    captured = type(leaf) is Virtual and trace.own(leaf.strided).owner.role is Role.CAPTURED
    return copy(leaf) if captured else leaf


def _objects_in(value: object, static: bool) -> Iterator[object]:
    """Those that a signature knows by their identity, and whose insides may change."""
    if isinstance(value, (tuple, list, dict)) or (trees.is_branch(value) and not static):
        yield from trees.structure_of(value).values()
        for member in trees.members(value):
            yield from _objects_in(member, static)
    elif not isinstance(value, (Virtual, Number, Holder)):
        yield value


def _wait_for_other_queues(trace: Trace) -> None:
    """A step waits for dpnp's work on its own queue alone."""
    queues = {id(each.whole.device): each.whole.device for each in trace.outside}.values()
    for device in queues:
        if sum(other.context is device.context for other in queues) > 1:
            trace.guards[functools.partial(_waited, device)] = ()


def _waited(device: Device) -> bool:
    device.synchronize()
    return True


class _Traces(Programs):
    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        numbers: set[int],
        names: set[str],
        retracing: diagnosis.Retracing,
        shelf: Shelf,
        from_host: tuple[bool, ...] = (),
    ) -> None:
        """`from_host` says of each array among the arguments whether the caller's is NumPy's."""
        self._traced, self._name, self._static = function, name, (numbers, names)
        self.retracing, self._from_host = retracing, from_host
        super().__init__(lambda given, named: function(*given, **named), [], {}, shelf)

    def virtual(self, recording: Recording, signers: list[Signers], given: tuple) -> list:
        found = super().virtual(recording, signers, given)
        traced = [x for x, table in zip(found, signers) if table is not DECLARED]
        for leaf, on_host in zip(
            (x for x in trees.leaves(traced) if type(x) is Virtual), self._from_host
        ):
            leaf.on_host = on_host
        return found

    def signers(self, count: int, keywords: Iterable[str]) -> list[Signers]:
        numbers, names = self._static
        static = [n in numbers or n - count in numbers for n in range(count)]
        static += [name in names for name in keywords]
        return [DECLARED if each else signatures.TRACED for each in static]

    def new_recording(self) -> Trace:
        return Trace()

    def graph(self, trace: Trace, virtual: list, names: tuple) -> tuple[Graph, Any]:
        intercept_array_libraries()
        signers = self.signers(len(virtual) - len(names), names)
        roots = [x for v, table in zip(virtual, signers) for x in _objects_in(v, table is DECLARED)]
        kinds = set(map(type, trees.branches(virtual)))
        with trace.opened():
            with trace.running([self._traced, *roots], kinds) as watcher:
                if "type" in watcher.questions:  # nothing can stand in for `type(x) is float`
                    virtual = substituted(virtual, lambda x: x.pinned() if type(x) is Number else x)
                try:
                    with keeping_branches(self._name, virtual):
                        result = self.call(virtual, names)
                except Exception as error:
                    if clearer := diagnosis.foreign_call(error):
                        raise clearer from error
                    raise
            result = trees.tree_map(functools.partial(_returned, trace), result)
        trace.settle()
        returned = [leaf.strided for leaf in trees.leaves(result) if type(leaf) is Virtual]
        graph = Graph(trace.steps, returned, frozenset(flag.owner for flag in trace.flags.values()))
        return functools.reduce(lambda graph, improve: improve(graph), PASSES, graph), result

    def record(self, recording: Recording, virtual: list, names: tuple, key: tuple) -> Program:
        assert isinstance(recording, Trace)
        graph, result = self.graph(recording, virtual, names)
        recording.steps = recording.lowered(graph.steps)
        _wait_for_other_queues(recording)
        labels = diagnosis.argument_names(self._traced, len(virtual) - len(names), names)
        self.retracing.note(dict(zip(labels[::-1], key[::-1])))
        return Program(recording, result, replayed=True)


class Compiled(Immutable):
    def __init__(
        self,
        function: Callable[..., Any],
        static_argnums: Sequence[int] = (),
        static_argnames: Sequence[str] = (),
        warns: bool = True,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, (static_argnums, static_argnames, warns)
        self._name = getattr(function, "__name__", type(function).__name__)
        numbers, names = diagnosis.statics(function, static_argnums, static_argnames)
        shared = diagnosis.Retracing(self._name, warns), Shelf(MOST_PROGRAMS)
        make = functools.partial(_Traces, function, self._name, numbers, names, *shared)
        self._traces_for = functools.lru_cache(MOST_PROGRAMS)(make)
        self._traces, self.inlined_function = make(), function

    def __repr__(self) -> str:
        return f"<compiled {self._name}>"

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        rebuild, arguments = reduce_decorated(self, self._function, Compiled)
        return rebuild, arguments + self._options * (rebuild is Compiled)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, *given: object, **keywords: object) -> Any:
        # Inside a transformation or a trace, the ops go to that, as if there were no jit. Even
        # plain arguments do not show that the function closes over no traced array.
        if open_levels.get() or modes.current().recording:
            return self._function(*given, **keywords)
        self._traces.retracing.calls += 1
        try:
            result = self._traces.run(given, keywords)
            return self._call_from_host(given, keywords) if result is UNPREPARED else result
        except ForeignTracerError:  # of a gradient on another thread
            return self._function(*given, **keywords)

    def _placed(
        self, given: tuple, keywords: dict[str, Any], hosts: HostCopies
    ) -> tuple[_Traces, tuple, dict[str, Any], object]:
        """The programs for these arguments, the arguments as those take them, and the array whose
        kind the results get."""
        values, signers = [*given, *keywords.values()], self._traces.signers(len(given), keywords)
        found = [x for v, s in zip(values, signers) if s is not DECLARED for x in trees.leaves(v)]
        if any(isinstance(leaf, Tracer) for leaf in found):
            raise ForeignTracerError("an argument")
        on_device = sorted(filter(arrays.is_device_array, found), key=arrays.is_usm_ndarray)
        for leaf in on_device:
            buffer_of(arrays.describe(leaf))
        device = arrays.device_of(on_device[0]) if on_device else devices.default_device()
        from_host = tuple(isinstance(x, np.ndarray) for x in found if arrays.is_array(x))

        def moved(x: object) -> object:
            return hosts.copy_of(x, device) if isinstance(x, np.ndarray) else arrays.native(x)

        labels = diagnosis.argument_names(self._function, len(given), list(keywords))
        for n, (label, table) in enumerate(zip(labels, signers)):
            if table is not DECLARED:
                values[n] = substituted(values[n], moved)
            try:
                table[type(values[n])](values[n])
            except UnsignedError as error:
                raise diagnosis.unsigned(
                    self._name, label, error.args[0], table is DECLARED
                ) from None
        named = dict(zip(keywords, values[len(given) :]))
        traces = self._traces_for(from_host) if any(from_host) else self._traces
        return traces, tuple(values[: len(given)]), named, next(iter(on_device), None)

    def _call_from_host(self, given: tuple, keywords: dict[str, Any]) -> Any:
        traces, given, keywords, model = self._placed(given, keywords, hosts := HostCopies())
        with hosts.copied_back():
            result = traces.run(given, keywords)
        written = hosts.written
        return substituted(
            result, lambda x: written[id(x)] if id(x) in written else as_kind_of(model, x)
        )

    def lower(self, *given: object, **keywords: object) -> Graph:
        """The graph for these arguments, after the passes, to be printed. Nothing is changed."""
        traces, given, keywords, _ = self._placed(given, keywords, HostCopies())
        trace, signers = Trace(), traces.signers(len(given), keywords)
        try:
            virtual = traces.virtual(trace, signers, (*given, *keywords.values()))
            return traces.graph(trace, virtual, tuple(keywords))[0]
        finally:
            trace.release()


def jit(
    function: Callable[..., Any] | None = None,
    static_argnums: int | Sequence[int] | None = (),
    static_argnames: str | Iterable[str] | None = (),
) -> Any:
    """Trace a function once for each signature, and then replay its device work as one program.

    Arrays and numbers may change from call to call. Static arguments are Python values, and each
    new one traces again.
    """
    if function is None:
        return functools.partial(
            jit, static_argnums=static_argnums, static_argnames=static_argnames
        )
    if not callable(function):
        raise TypeError(f"jit: expected a function, got {type(function).__name__}")
    numbers: Any = () if static_argnums is None else static_argnums
    names = (static_argnames,) if isinstance(static_argnames, str) else static_argnames or ()
    return Compiled(
        function,
        tuple(map(operator.index, numbers if np.iterable(numbers) else [numbers])),
        tuple(names),
    )
