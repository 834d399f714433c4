"""`jit`: the function that looks for a program, and traces one if there is none."""

import functools
import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from dpkernels.core import hooks, signatures
from dpkernels.core.deferral import make_dpnp_defer
from dpkernels.core.placement import as_kind_of, put
from dpkernels.core.prepared import UNPREPARED, Programs, Shelf
from dpkernels.core.signatures import DECLARED, Holder, Signers, UnsignedError
from dpkernels.core.tracer import ForeignTracerError, Tracer, open_levels
from dpkernels.plumbing import trees
from dpkernels.plumbing.pickling import Immutable, reduce_decorated
from dpkernels.plumbing.trees import substituted
from dpkernels.runtime import arrays, devices, modes
from dpkernels.runtime.backend import Device
from dpkernels.runtime.programs.numbers import fresh
from dpkernels.runtime.programs.program import Program
from dpkernels.runtime.programs.recording import Recording
from dpkernels.runtime.programs.virtual import Role, Virtual, buffer_of
from dpkernels.transforms.boundary import HostCopies
from dpkernels.transforms.jit import diagnosis
from dpkernels.transforms.jit.graph import Graph, targets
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
    return hooks.copy(leaf) if captured else leaf


def _refuse_foreign_arrays(trace: Trace, name: str) -> None:
    orphans = set(trace.orphans())
    if any(array.owner in orphans for step in trace.steps for array in targets(step)):
        raise TypeError(
            f"{name} writes to an array that dpnp or CuPy made while dk.jit traced it, and which "
            "later calls would not make again; use dk.empty, dk.zeros or dk.copy"
        )
    if orphans:
        message = (
            f"{name} uses an array that dpnp or CuPy computed while dk.jit traced it, and which is "
            "now a constant; compute it with dk's functions, or outside the function"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=7)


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
        warns: bool,
    ) -> None:
        self._traced, self._name, self._static = function, name, (numbers, names)
        self.retracing = diagnosis.Retracing(name, warns)
        super().__init__(
            lambda given, named: function(*given, **named), [], {}, Shelf(MOST_PROGRAMS)
        )

    def signers(self, count: int, keywords: Iterable[str]) -> list[Signers]:
        numbers, names = self._static
        static = [n in numbers or n - count in numbers for n in range(count)]
        static += [name in names for name in keywords]
        return [DECLARED if each else signatures.OPERAND for each in static]

    def new_recording(self) -> Trace:
        return Trace()

    def graph(self, trace: Trace, virtual: list, names: tuple) -> tuple[Graph, Any]:
        make_dpnp_defer()
        with trace.opened():
            try:
                result = self.call(virtual, names)
            except Exception as error:
                if clearer := diagnosis.foreign_call(error):
                    raise clearer from error
                raise
            result = trees.tree_map(functools.partial(_returned, trace), result)
        _refuse_foreign_arrays(trace, self._name)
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
        self._traces = _Traces(function, self._name, numbers, names, warns)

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
        self, given: tuple, keywords: dict[str, Any]
    ) -> tuple[tuple, dict[str, Any], object, list]:
        """The arguments as programs take them, the array whose kind the results get, and each
        NumPy array with its copy."""
        values, signers = [*given, *keywords.values()], self._traces.signers(len(given), keywords)
        found = [x for v, s in zip(values, signers) if s is not DECLARED for x in trees.leaves(v)]
        if any(isinstance(leaf, Tracer) for leaf in found):
            raise ForeignTracerError("an argument")
        on_device = sorted(filter(arrays.is_device_array, found), key=arrays.is_usm_ndarray)
        for leaf in on_device:
            buffer_of(arrays.describe(leaf))
        device = arrays.device_of(on_device[0]) if on_device else devices.default_device()
        hosts = {id(x): (x, put(x, device)) for x in found if isinstance(x, np.ndarray)}
        labels = diagnosis.argument_names(self._function, len(given), list(keywords))
        for n, (label, table) in enumerate(zip(labels, signers)):
            if table is not DECLARED:
                values[n] = substituted(
                    values[n], lambda x: hosts[id(x)][1] if id(x) in hosts else arrays.native(x)
                )
            try:
                table[type(values[n])](values[n])
            except UnsignedError as error:
                raise diagnosis.unsigned(
                    self._name, label, error.args[0], table is DECLARED
                ) from None
        named = dict(zip(keywords, values[len(given) :]))
        return tuple(values[: len(given)]), named, next(iter(on_device), None), list(hosts.values())

    def _call_from_host(self, given: tuple, keywords: dict[str, Any]) -> Any:
        given, keywords, model, hosts = self._placed(given, keywords)
        changes = HostCopies("jit", hosts)
        result = self._traces.run(given, keywords)
        changes.copy_back()
        originals = {id(copy): host for host, copy in hosts if id(host) in changes.written}
        return substituted(
            result, lambda x: originals[id(x)] if id(x) in originals else as_kind_of(model, x)
        )

    def lower(self, *given: object, **keywords: object) -> Graph:
        """The graph for these arguments, after the passes, to be printed. Nothing is changed."""
        given, keywords, _, _ = self._placed(given, keywords)
        trace, signers = Trace(), self._traces.signers(len(given), keywords)
        try:
            virtual = self._traces.virtual(trace, signers, (*given, *keywords.values()))
            return self._traces.graph(trace, virtual, tuple(keywords))[0]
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
