"""`vjp`, `grad` and `value_and_grad`: the walk back along a tape."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dpkernels.core import hooks
from dpkernels.core.op import Op
from dpkernels.core.placement import as_kind_of, put
from dpkernels.core.tracer import Tracer, members_of
from dpkernels.plumbing.trees import fields_of, leaves, rebuilt, substituted, tree_map
from dpkernels.runtime import arrays, modes
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import example
from dpkernels.transforms.batching import batched_or_looped
from dpkernels.transforms.boundary import (
    Boundary,
    Owned,
    is_number,
    of_chosen,
    split_aux,
    zeros_like,
)
from dpkernels.transforms.checkpointing import recomputed
from dpkernels.transforms.tape import Call, Entry, Tape, Taped, calls_in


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
        gradient = hooks.sum_to_shape(gradient, wanted)
    return gradient if gradient.dtype == target.dtype else hooks.astype(gradient, target.dtype)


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
        found.append(None if gradient is None else _fitted(gradient, target, what))
    return found


def _accumulate(pending: dict[int, Array], slot: int, gradient: Array) -> None:
    pending[slot] = hooks.add(pending[slot], gradient) if slot in pending else gradient


def _pass_call(call: Call, pending: dict[int, Array]) -> None:
    cotangents = [pending.pop(slot, None) for slot in call.slots]
    gradients = pulled_back(call.op, call.recalled(), call.result, cotangents, call.sources)
    for (_, _, slot), gradient in zip(call.sources, gradients):
        if gradient is not None:
            _accumulate(pending, slot, gradient)


def _walk_back(entries: list[Entry], pending: dict[int, Array], overwritten: set[int]) -> None:
    """Empties the list, so that each call's saved arrays are freed as soon as it is passed."""
    while entries:
        entry = entries.pop()
        if not any(slot in pending for slot in entry.slots):
            continue
        if entry.slots[-1] in overwritten:
            names = " or ".join(dict.fromkeys(call.op.name for call in calls_in(entry)))
            raise RuntimeError(
                f"an array that {names} saved for its gradient was overwritten afterwards, "
                "through out=, a mutating op or a launch; write to a copy instead"
            )
        if isinstance(entry, Call):
            _pass_call(entry, pending)
        else:
            _walk_back(recomputed(entry), pending, set())


class Pullback:
    """One run of a function on traced arguments."""

    def __init__(
        self, function: Callable[..., Any], primals: tuple, boundary: Boundary, has_aux: bool
    ) -> None:
        self._tape, self._primals, self._boundary = Tape(), primals, boundary
        self._inputs = tree_map(self._enter, primals)
        self._tape.of_numbers = all(each.is_number for each in leaves(self._inputs))
        with self._tape.opened():
            result = function(*tree_map(lambda leaf: leaf, self._inputs))
        self._tape.refuse_if_superseded("the result", result)
        self.output, self._aux = split_aux(result, has_aux)

    def _enter(self, leaf: object) -> Taped:
        traced = self._tape.trace(self._boundary.real(leaf))
        traced.is_number = is_number(leaf)
        return traced

    def _leave(self, leaf: Any) -> Any:
        if not self._tape.owns(leaf):
            return self._boundary.returned(leaf)
        value = self._boundary.returned(leaf.primal)
        holds_bfloat16 = isinstance(value, np.ndarray) and value.dtype == np.uint16
        return arrays.asnumpy(value, "bfloat16") if holds_bfloat16 else value

    def value(self) -> Any:
        return substituted(self.output, self._leave)

    def aux(self) -> Any:
        return substituted(self._aux, self._leave)

    def pull(self, cotangent: Any, consume: bool = False) -> tuple:
        pending: dict[int, Array] = {}
        owned, tape = Owned(), self._tape

        def seed(output: Any, given: Any) -> None:
            if not tape.owns(output) or given is None:
                return
            if isinstance(example(given), (int, float)) and output.dtype.kind == "f":
                given = hooks.full((), given, output.dtype, arrays.device_of(output))
            if np.shape(given) != output.shape:
                raise ValueError(
                    f"a cotangent has shape {np.shape(given)}, and its output {output.shape}"
                )
            if output.dtype == np.uint16:
                given = _bfloat16_bits(given)
            elif not hasattr(given, "dtype"):
                given = np.asarray(given, output.dtype)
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
            _walk_back(tape.entries if consume else list(tape.entries), pending, tape.overwritten)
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

    return (run.value(), pullback, run.aux()) if has_aux else (run.value(), pullback)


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
