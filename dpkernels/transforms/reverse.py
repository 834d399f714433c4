"""`vjp`, `grad` and `value_and_grad`: the walk back along a tape."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from dpkernels.core.op import Op
from dpkernels.core.placement import as_kind_of, put
from dpkernels.core.rules import Terms
from dpkernels.core.tracer import Tracer, expect_current, innermost, members_of
from dpkernels.functions.elementwise.catalogue import add, astype, copy, full, total
from dpkernels.functions.reductions import sum_to_shape
from dpkernels.plumbing.trees import fields_of, rebuilt, substituted, tree_map
from dpkernels.runtime import arrays, modes, writes
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import example
from dpkernels.transforms.batching import batched_or_looped
from dpkernels.transforms.boundary import (
    Boundary,
    Owned,
    keeping_branches,
    of_chosen,
    split_aux,
    standing_for,
    zeros_like,
)
from dpkernels.transforms.checkpointing import recomputed
from dpkernels.transforms.seals import Seal, is_real
from dpkernels.transforms.tape import Call, Entry, Tape, Taped, calls_in
from dpkernels.transforms.updates import Settlement


def _fitted(gradient: Any, target: Any, what: str) -> Array:
    """Sum a gradient over the axes along which its argument was broadcast, in the right type."""
    if not hasattr(gradient, "shape"):
        raise TypeError(f"{what} must be an array or None, got {type(gradient).__name__}")
    if not isinstance(gradient, Tracer):
        gradient = put(gradient, arrays.device_of(target))
    shape, wanted = gradient.shape, target.shape
    if shape != wanted:
        extra = len(shape) - len(wanted)
        if extra < 0 or any(size not in (1, got) for size, got in zip(wanted, shape[extra:])):
            raise ValueError(f"{what} has shape {shape}, expected {wanted}")
        gradient = sum_to_shape(gradient, wanted)
    return gradient if gradient.dtype == target.dtype else astype(gradient, target.dtype)


def pulled_back(
    op: Op,
    arguments: list[Any],
    result: Any,
    cotangents: Sequence[Array | None],
    places: Sequence[tuple],
) -> list[Array | None]:
    """By the op's rule, the gradient at each place: an argument, and a member if it is a list."""
    if (rule := op.rules.vjp) is None:
        raise NotImplementedError(
            f"{op.name} has no gradient rule; add one with register_vjp, "
            "or pass its arguments through dk.stop_gradient"
        )
    grad: Any = cotangents[0]
    if isinstance(result, (tuple, list)):
        fill = not op.rules.takes_absent_cotangents
        grad = [
            zeros_like(each) if fill and given is None and hasattr(each, "shape") else given
            for given, each in zip(cotangents, result)
        ]
        grad = rebuilt(result, grad) if hasattr(result, "_make") else tuple(grad)
    more = {"needs": op.schema.flags(arguments, places)} if op.rules.takes_needs else {}
    gradients = members_of(
        batched_or_looped(
            lambda given, *first: op.schema.invoke(rule, given, *first, **more),
            [arguments, grad, result],
        )
    )
    if len(gradients) != len(arguments):
        raise ValueError(
            f"the gradient rule of {op.name} must return one result for each of its "
            f"{len(arguments)} arguments, got {len(gradients)}"
        )
    found = []
    for position, member, *_ in places:
        gradient, target = gradients[position], arguments[position]
        if member is not None and gradient is not None:
            gradient, target = gradient[member], target[member]
        what = f"the gradient of {op.name} for {op.schema.parameters[position].name}"
        terms = gradient if type(gradient) is Terms else [gradient] * (gradient is not None)
        found.append(total(_fitted(each, target, what) for each in terms))
    return found


def _accumulate(pending: dict[int, Array], slot: int, gradient: Array) -> None:
    pending[slot] = add(pending[slot], gradient) if slot in pending else gradient


def _pass_call(call: Call, pending: dict[int, Array]) -> None:
    cotangents = [pending.pop(slot, None) for slot in call.slots]
    gradients = pulled_back(call.op, call.recalled(), call.result, cotangents, call.sources)
    for (_, _, slot), gradient in zip(call.sources, gradients):
        if gradient is not None:
            _accumulate(pending, slot, gradient)


def _overwritten(saver: str) -> RuntimeError:
    return RuntimeError(
        f"an array that {saver} for its gradient was overwritten afterwards, as by t += 1, "
        "out=, a mutating op or a launch; write to a copy instead, as in t = t + 1"
    )


def _walk_back(
    entries: list[Entry], pending: dict[int, Array], overwritten: set[int]
) -> Iterator[tuple[str, list[Seal]]]:
    """Empties the list, so that each call's saved arrays are freed as soon as it is passed. Yields
    the seals on what it has read."""
    while entries:
        entry = entries.pop()
        if not any(slot in pending for slot in entry.slots):
            continue
        if entry.slots[-1] in overwritten:
            names = " or ".join(dict.fromkeys(call.op.name for call in calls_in(entry)))
            raise _overwritten(f"{names} saved")
        yield from [(call.op.name, call.seals) for call in calls_in(entry) if call.seals]
        if isinstance(entry, Call):
            _pass_call(entry, pending)
        else:
            list(_walk_back(recomputed(entry), pending, set()))


def _expect_intact(tape: Tape, sealed: list[tuple[str, list[Seal]]]) -> None:
    """A compiled function that pulls back along an earlier tape looks at each call."""
    savers = {id(seal): f"{name} saved" for name, seals in sealed for seal in seals}
    seals = [*(seal for _, seals in sealed for seal in seals), *tape.exposed]
    for seal in tape.seals.broken(seals):
        raise _overwritten(savers.get(id(seal), "dk.stop_gradient gave, and that is kept"))
    if seals and (recording := modes.current().recording):
        recording.guards[lambda: not tape.seals.broken(seals)] = ()


class Pullback:
    """One run of a function on traced arguments."""

    def __init__(
        self, function: Callable[..., Any], primals: tuple, boundary: Boundary, has_aux: bool
    ) -> None:
        self._tape, self._primals, self._boundary = Tape(), primals, boundary
        self._inputs = tree_map(self._enter, primals)
        given, self._settlement = tree_map(lambda leaf: leaf, self._inputs), Settlement()
        with self._settlement.watching(), keeping_branches("grad", given), self._tape.opened():
            self._tape.refuse_if_superseded("the result", result := function(*given))
        self.output, self._aux = split_aux(result, has_aux)

    def _enter(self, leaf: object) -> Taped:
        self._tape.note_input(primal := self._boundary.real(leaf, for_the_user=True))
        return standing_for(leaf, self._tape.trace(primal))

    def settle(self) -> None:
        """Carry out the function's writes to what the caller can see."""
        with self._boundary.hosts.copied_back():
            self._settlement.settle()

    def _apart(self, leaf: Any) -> Any:
        """A result that the caller may change while the tape is still of use."""
        if self._tape.owns(leaf) and is_real(innermost(leaf)) and leaf.dtype.kind == "f":
            return self._boundary.returned(copy(leaf.primal))
        return self._leave(leaf)

    def _leave(self, leaf: Any) -> Any:
        if not self._tape.owns(leaf):
            return self._boundary.returned(leaf)
        value = self._boundary.returned(leaf.primal)
        holds_bfloat16 = isinstance(value, np.ndarray) and value.dtype == np.uint16
        return arrays.asnumpy(value, "bfloat16") if holds_bfloat16 else value

    def value(self, apart: bool = False) -> Any:
        return substituted(self.output, self._apart if apart else self._leave)

    def aux(self, apart: bool = False) -> Any:
        return substituted(self._aux, self._apart if apart else self._leave)

    def pull(self, cotangent: Any, consume: bool = False) -> tuple:
        pending: dict[int, Array] = {}
        owned, tape = Owned(), self._tape

        def seed(output: Any, given: Any) -> None:
            if not tape.owns(output) or given is None:
                return
            if isinstance(example(given), (int, float)) and output.dtype.kind == "f":
                given = full((), given, output.dtype, arrays.device_of(output))
            if np.shape(given) != output.shape:
                raise ValueError(
                    f"a cotangent has shape {np.shape(given)}, and its output {output.shape}"
                )
            if output.dtype == np.uint16:
                given = _bfloat16_bits(given)
            elif not hasattr(given, "dtype"):
                given = np.asarray(given, output.dtype)
            expect_current("a cotangent", given)
            owned.note(given)
            _accumulate(pending, output.slot, _fitted(given, output, "a cotangent"))

        def collect(traced: Taped, original: object) -> Any:
            gradient = pending.get(traced.slot)
            levels = [original.level] if isinstance(original, Tracer) else []
            if gradient is None:
                gradient = zeros_like(traced)
                levels += siblings if arrays.is_device_array(original) else []
            elif isinstance(gradient := owned(gradient), Tracer):
                return gradient
            # Inside another transformation, a constant gradient is traced like its siblings.
            level = next((each for each in levels if each.open), None)
            return as_kind_of(original, gradient) if level is None else level.constant(gradient)

        with modes.changed(mapped=()):
            tree_map(seed, self.output, cotangent)
            entries = tape.entries if consume else list(tape.entries)
            with writes.reading_the_past():
                _expect_intact(tape, list(_walk_back(entries, pending, tape.overwritten)))
        siblings = list({each.level for each in pending.values() if isinstance(each, Tracer)})
        return tree_map(collect, self._inputs, self._primals)


def _bfloat16_bits(cotangent: Any) -> Array:
    import ml_dtypes

    if getattr(cotangent, "dtype", None) == np.uint16:
        return cotangent
    return arrays.asnumpy(cotangent).astype(ml_dtypes.bfloat16).view(np.uint16)


def vjp(function: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple:
    """Returns `(output, pullback)`, and the aux with `has_aux`.

    `pullback(cotangent)` gives a tuple with one gradient per primal, and may be called again.
    """
    run = Pullback(function, primals, Boundary(primals), has_aux)

    def pullback(cotangent: Any) -> tuple:
        return run.pull(cotangent)

    found = (run.value(apart=True), pullback, run.aux(apart=True))
    run.settle()
    return found if has_aux else found[:2]


def _expect_scalar(output: Any) -> None:
    real = isinstance(output, float) or getattr(getattr(output, "dtype", None), "kind", "") == "f"
    if not real or np.shape(output) != ():
        described = hasattr(output, "dtype")
        got = f"{output.dtype} of shape {output.shape}" if described else type(output).__name__
        raise TypeError(f"grad needs a function with a real scalar result, got {got}; see dk.vjp")


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that returns `(value, gradient)`, or `((value, aux), gradient)`."""

    @functools.wraps(function)
    def differentiated(*arguments: object, **keywords: object) -> Any:
        partial, primals = of_chosen(function, argnums, arguments, keywords)
        # A dataclass that is not differentiated may be any object, with cycles too.
        beside = [each for each in arguments if not fields_of(each.__class__)]
        run = Pullback(partial, primals, Boundary([primals, beside]), has_aux)
        _expect_scalar(example(run.output))
        value = (run.value(), run.aux()) if has_aux else run.value()
        gradients = run.pull(1.0, consume=True)
        run.settle()
        return value, gradients if isinstance(argnums, Sequence) else gradients[0]

    return differentiated


def grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that returns the gradient of a scalar function, or `(gradient, aux)`."""
    both = value_and_grad(function, argnums, has_aux)

    @functools.wraps(function)
    def gradient_only(*arguments: object, **keywords: object) -> Any:
        value, gradient = both(*arguments, **keywords)
        return (gradient, value[1]) if has_aux else gradient

    return gradient_only
