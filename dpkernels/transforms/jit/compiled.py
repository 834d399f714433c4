"""`jit`: the function that looks for a program, and traces one if there is none."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar, cast, overload

import numpy as np

from dpkernels.core import placement, signatures
from dpkernels.core.placement import as_kind_of, is_on_host
from dpkernels.core.prepared import UNPREPARED, Capacity, Programs
from dpkernels.core.signatures import DECLARED, Holder, Signers, UnsignedError
from dpkernels.core.tracer import (
    Tracer,
    first_example,
    innermost,
    is_array,
    open_levels,
)
from dpkernels.functions.views import integers
from dpkernels.kernels.store.ahead import with_parallel_compiles
from dpkernels.plumbing import branches, trees
from dpkernels.plumbing.pickling import Immutable, reduce_decorated
from dpkernels.plumbing.trees import substituted
from dpkernels.runtime import arrays, devices, modes, writes
from dpkernels.runtime.programs.numbers import LeakError, Number
from dpkernels.runtime.programs.recording import Recording
from dpkernels.runtime.programs.virtual import Virtual, buffer_of, real_view
from dpkernels.transforms.boundary import HostCopies, keeping_branches
from dpkernels.transforms.foreign import naming_libraries
from dpkernels.transforms.graphs.equations import Graph
from dpkernels.transforms.graphs.staging import Stage
from dpkernels.transforms.interception import intercept_array_libraries
from dpkernels.transforms.jit import diagnosis, pipeline
from dpkernels.transforms.jit.compilation import Compilation
from dpkernels.transforms.jit.schedule import Schedule
from dpkernels.transforms.jit.tracing import Trace

MOST_PROGRAMS = 64
T = TypeVar("T")
Numbers = int | Sequence[int] | None
Names = str | Iterable[str] | None


def _objects_in(value: object, static: bool) -> Iterator[object]:
    """Those that a signature knows by their identity, and whose insides may change."""
    if isinstance(value, (tuple, list, dict)) or (branches.is_branch(value) and not static):
        yield from branches.structure_of(value).values()
        for member in branches.members(value):
            yield from _objects_in(member, static)
    elif not isinstance(value, (Virtual, Number, Holder)):
        yield value


def _example(leaf: object) -> object:
    """A plain value with the signature of one that may be traced."""
    if isinstance(leaf, Holder) and any(isinstance(x, Tracer) for x in trees.leaves(leaf.held)):
        return leaf.holding(substituted(leaf.held, _example))
    if not isinstance(leaf, Tracer):
        return leaf
    if type(memory := innermost(leaf)) is Virtual:
        raise LeakError
    if not memory.size:
        return arrays.zeros(leaf.shape, leaf.dtype, leaf.home)
    return memory if memory.ndim == leaf.ndim else real_view(first_example(leaf))


class _Traces(Programs):
    def __init__(
        self,
        function: Callable[..., object],
        name: str,
        numbers: set[int],
        names: set[str],
        retracing: diagnosis.Retracing,
        capacity: Capacity,
        traces_again: bool,
        kinds: tuple[tuple[bool, bool], ...] = (),
    ) -> None:
        """`kinds` says of each array among the arguments whether it stands for NumPy's, and whether
        for a number."""
        self._traced, self._name, self._static = function, name, (numbers, names)
        self.retracing, self._kinds, self._traces_again = retracing, kinds, traces_again
        super().__init__(lambda given, named: function(*given, **named), [], {}, capacity)

    def virtual(self, recording: Recording, signers: list[Signers], given: tuple) -> list:
        found = super().virtual(recording, signers, given)
        traced = [x for x, table in zip(found, signers) if table is not DECLARED]
        for leaf, kind in zip((x for x in trees.leaves(traced) if type(x) is Virtual), self._kinds):
            leaf.on_host, leaf.is_number = kind
        return found

    def signers(self, count: int, keywords: Iterable[str]) -> list[Signers]:
        numbers, names = self._static
        static = [n in numbers or n - count in numbers for n in range(count)]
        static += [name in names for name in keywords]
        return [DECLARED if each else signatures.TRACED for each in static]

    def traced(self, signers: list[Signers], given: tuple, names: tuple) -> Compilation:
        intercept_array_libraries()
        stage = Stage(trace := Trace())
        try:
            virtual = self.virtual(trace, signers, given)
            pairs = zip(virtual, signers)
            roots = [x for value, table in pairs for x in _objects_in(value, table is DECLARED)]
            kinds = set(map(type, trees.branches(virtual)))
            with stage.opened():
                with trace.running([self._traced, *roots], kinds) as watcher:
                    if "type" in watcher.questions:  # nothing can stand in for `type(x) is float`
                        virtual = substituted(
                            virtual, lambda x: x.pinned() if type(x) is Number else x
                        )
                    with naming_libraries(), keeping_branches(self._name, virtual):
                        result = self.call(virtual, names)
                compilation = Compilation(self._name, stage, result, _rule)
            trace.settle()
            return compilation
        finally:
            trace.release()

    def _note_trace(self, key: tuple, count: int, names: tuple) -> None:
        labels = diagnosis.argument_names(self._traced, count - len(names), names)
        self.retracing.note(dict(zip(labels[::-1], key[::-1])))

    def _miss(self, key: tuple, signers: list[Signers], given: tuple, names: tuple) -> object:
        def lowered() -> Compilation:
            if not (compilation := self.traced(signers, given, names)).closes_over_tracers:
                compilation.program()
            return compilation

        compilation = with_parallel_compiles(lowered) if self._traces_again else lowered()
        if compilation.closes_over_tracers:
            return compilation.transformed(given)
        self._note_trace(key, len(given), names)
        return self.first_run(key, compilation, given)

    def transformed(self, given: tuple, keywords: dict[str, object]) -> object:
        """Under grad, jvp or vmap. A graph that closes over their arrays is not kept."""
        with writes.followed_by(None):
            key, signers, plain = self.signature(*substituted((given, keywords), _example))
            known = cast(tuple[Compilation, ...], self.cache.get(key, ()))
            if (compilation := next((each for each in known if each.holds(plain)), None)) is None:
                compilation = self.traced(signers, plain, tuple(keywords))
                if not compilation.closes_over_tracers:
                    compilation.holds(plain)  # a guard may let the first call pass, which is this
                    self.capacity.put(self.cache, key, compilation)
                    self._note_trace(key, len(plain), tuple(keywords))
        return compilation.transformed((*given, *keywords.values()))


class Compiled(Immutable, Generic[T]):
    def __init__(
        self,
        function: Callable[..., T],
        static_argnums: Sequence[int] = (),
        static_argnames: Sequence[str] = (),
        is_users: bool = True,
        inlines: bool = False,
        traces_again: bool = False,
    ) -> None:
        """Only the user's own function warns of retracing. One that `inlines` is a plain function
        under other transformations, which is cheaper where shapes keep changing. One that
        `traces_again` does so after its ops' kernels have been compiled side by side."""
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = (
            function,
            (static_argnums, static_argnames, is_users, inlines, traces_again),
        )
        self._inlines = inlines
        self._name = getattr(function, "__name__", type(function).__name__)
        numbers, names = diagnosis.statics(function, static_argnums, static_argnames)
        shared = diagnosis.Retracing(self._name, is_users), Capacity(MOST_PROGRAMS)
        make = functools.partial(
            _Traces, function, self._name, numbers, names, *shared, traces_again
        )
        self._traces_for = functools.lru_cache(MOST_PROGRAMS)(make)
        self._traces, self.inlined_function = make(), function

    def __repr__(self) -> str:
        return f"<compiled {self._name}>"

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        rebuild, arguments = reduce_decorated(self, self._function, Compiled)
        return rebuild, arguments + self._options * (rebuild is Compiled)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., T]:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, *given: object, **keywords: object) -> T:
        if modes.current().recording or (self._inlines and open_levels.get()):
            return self._function(*given, **keywords)  # its equations join the graph around it
        self._traces.retracing.calls += 1
        if writes.follower.get() is None:
            result = self._traces.run(given, keywords)
            if result is not UNPREPARED:
                return result  # type: ignore[return-value]
        return cast(T, self._call_placed(given, keywords))

    def _placed(
        self, given: tuple, keywords: dict[str, object], hosts: HostCopies
    ) -> tuple[_Traces, tuple, dict[str, object], object]:
        """The programs for these arguments, the arguments as those take them, and the array whose
        kind the results get."""
        values, signers = [*given, *keywords.values()], self._traces.signers(len(given), keywords)
        found = [x for v, s in zip(values, signers) if s is not DECLARED for x in trees.leaves(v)]
        found = [x for x in found if is_array(x)]
        for leaf in filter(arrays.is_device_array, found):
            buffer_of(arrays.describe(leaf))
        model = placement.leading(found)
        device = devices.default_device() if model is None else arrays.device_of(model)
        kinds = tuple((is_on_host(x), getattr(x, "is_number", False)) for x in found)

        def moved(x: object) -> object:
            return (
                hosts.copy_of(x, device)
                if isinstance(x, np.ndarray)
                else arrays.native(placement.on_device(x))
            )

        labels = diagnosis.argument_names(self._function, len(given), list(keywords))
        for n, (label, table) in enumerate(zip(labels, signers)):
            if table is not DECLARED:
                values[n] = substituted(values[n], moved)
            try:
                with writes.followed_by(None):
                    plain = values[n] if table is DECLARED else substituted(values[n], _example)
                table[type(plain)](plain)
            except UnsignedError as error:
                raise diagnosis.unsigned(
                    self._name, label, error.args[0], table is DECLARED
                ) from None
        named = dict(zip(keywords, values[len(given) :]))
        traces = self._traces_for(kinds) if any(map(any, kinds)) else self._traces
        first = next(iter(found), UNPREPARED) if model is None else model
        return traces, tuple(values[: len(given)]), named, first

    def _call_placed(self, given: tuple, keywords: dict[str, object]) -> object:
        given, keywords = writes.current((given, keywords))
        traces, given, keywords, model = self._placed(given, keywords, hosts := HostCopies())
        with hosts.copied_back():
            result = UNPREPARED if writes.follower.get() else traces.run(given, keywords)
            if result is UNPREPARED:
                result = traces.transformed(given, keywords)
        if model is UNPREPARED:
            return result
        written = hosts.written
        return substituted(
            result, lambda x: written[id(x)] if id(x) in written else as_kind_of(model, x)
        )

    def _traced(self, given: tuple, keywords: dict[str, object]) -> Compilation:
        traces, given, keywords, _ = self._placed(given, keywords, HostCopies())
        _, signers, plain = traces.signature(*substituted((given, keywords), _example))
        return traces.traced(signers, plain, tuple(keywords))

    def trace(self, *given: object, **keywords: object) -> Graph:
        """The graph of equations for these arguments, to be printed. Nothing is changed."""
        return self._traced(given, keywords).graph

    def lower(self, *given: object, **keywords: object) -> Schedule:
        """The steps for these arguments, after the passes, to be printed. Nothing is changed."""
        return pipeline.fused(self._traced(given, keywords).schedule())


_rule = functools.partial(Compiled, is_users=False)


@overload
def jit(
    function: Callable[..., T], static_argnums: Numbers = (), static_argnames: Names = ()
) -> Compiled[T]: ...


@overload
def jit(
    *, static_argnums: Numbers = (), static_argnames: Names = ()
) -> Callable[[Callable[..., T]], Compiled[T]]: ...


def jit(
    function: Callable[..., T] | None = None,
    static_argnums: Numbers = (),
    static_argnames: Names = (),
) -> Compiled[T] | Callable[[Callable[..., T]], Compiled[T]]:
    """Compile a function, so that later calls run its device work without its Python.

    The function is traced once for each combination of shapes and types, and its ops are fused into
    few kernels. Arrays and numbers may change from call to call. A static argument stays a Python
    value, and each new value of it is traced again.
    """
    if function is None:
        return functools.partial(
            jit, static_argnums=static_argnums, static_argnames=static_argnames
        )
    if not callable(function):
        raise TypeError(f"jit: expected a function, got {type(function).__name__}")
    names = (static_argnames,) if isinstance(static_argnames, str) else static_argnames or ()
    return Compiled(
        function, integers(() if static_argnums is None else static_argnums), tuple(names)
    )
