"""`vjp`, `grad` and `value_and_grad`: the walk back along a tape."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dpkernels.core import hooks
from dpkernels.core.deferral import make_dpnp_defer
from dpkernels.core.placement import as_kind_of, put
from dpkernels.core.tape import Call, Tape, Tracer, differentiating, untraced
from dpkernels.plumbing.trees import leaves, rebuilt, tree_map
from dpkernels.runtime import arrays, devices, writes
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import example


def stop_gradient(x: Any) -> Any:
    """The same values, as constants of every differentiation."""
    return tree_map(untraced, x)


def zeros_like(x: Array) -> Array:
    """New zeros with the shape, type and device of `x`."""
    host = isinstance(x, (np.ndarray, np.generic))
    return np.zeros_like(x) if host else arrays.zeros(x.shape, x.dtype, arrays.device_of(x))


def _fitted(gradient: Any, target: Any, what: str) -> Array:
    """Sum a gradient over the axes along which its argument was broadcast, in the right type."""
    if not hasattr(gradient, "shape"):
        raise TypeError(f"{what} must be an array or None, got {type(gradient).__name__}")
    if type(gradient) is not Tracer:
        gradient = put(gradient, arrays.device_of(target))
    shape, wanted = gradient.shape, target.shape
    if shape != wanted:
        extra = len(shape) - len(wanted)
        if extra < 0 or any(size not in (1, got) for size, got in zip(wanted, shape[extra:])):
            raise ValueError(f"{what} has shape {shape}, expected {wanted}")
        gradient = hooks.sum_to_shape(gradient, wanted)
    return gradient if gradient.dtype == target.dtype else hooks.astype(gradient, target.dtype)


def _argument_gradients(call: Call, cotangents: list[Any]) -> Sequence[Any]:
    op = call.op
    if op.rules.vjp is None:
        raise NotImplementedError(
            f"{op.name} has no gradient rule; add one with register_vjp, "
            "or pass its arguments through dk.stop_gradient"
        )
    grad: Any = cotangents[0]
    if isinstance(call.result, (tuple, list)):
        fill = not op.rules.takes_absent_cotangents
        grad = [
            zeros_like(result) if fill and given is None and hasattr(result, "shape") else given
            for given, result in zip(cotangents, call.result)
        ]
        grad = rebuilt(call.result, grad) if hasattr(call.result, "_make") else tuple(grad)
    arguments = list(call.arguments)
    for position, recall in call.statics:
        arguments[position] = recall()
    more = {}
    if op.rules.takes_needs:
        needs: list[Any] = [False] * len(call.arguments)
        for position, member, _ in call.sources:
            if member is None:
                needs[position] = True
            else:
                needs[position] = needs[position] or [False] * len(call.arguments[position])
                needs[position][member] = True
        more["needs"] = tuple(needs)
    gradients = op.schema.invoke(op.rules.vjp, arguments, grad, call.result, **more)
    gradients = gradients if isinstance(gradients, (tuple, list)) else (gradients,)
    if len(gradients) != len(call.arguments):
        raise ValueError(
            f"the gradient rule of {op.name} must return one result for each of its "
            f"{len(call.arguments)} arguments, got {len(gradients)}"
        )
    return gradients


def _accumulate(pending: dict[int, Any], slot: int, gradient: Array) -> None:
    pending[slot] = hooks.add(pending[slot], gradient) if slot in pending else gradient


def _walk_back(tape: Tape, pending: dict[int, Any], consume: bool) -> None:
    """`consume` frees each call's saved arrays as soon as it is passed."""
    for number in reversed(range(len(tape.calls))):
        call = tape.calls.pop() if consume else tape.calls[number]
        count = len(call.result) if isinstance(call.result, (tuple, list)) else 1
        cotangents = [pending.pop(call.first_slot + n, None) for n in range(count)]
        if all(cotangent is None for cotangent in cotangents):
            continue
        if number in tape.overwritten:
            raise RuntimeError(
                f"an array that {call.op.name} saved for its gradient was overwritten afterwards, "
                "through out=, a mutating op or a launch; write to a copy instead"
            )
        gradients = _argument_gradients(call, cotangents)
        for position, member, slot in call.sources:
            gradient, target = gradients[position], call.arguments[position]
            if member is not None and gradient is not None:
                gradient, target = gradient[member], target[member]
            if gradient is not None:
                what = (
                    f"the gradient of {call.op.name} for {call.op.schema.parameters[position].name}"
                )
                _accumulate(pending, slot, _fitted(gradient, target, what))


class _Recording:
    """One run of a function on traced arguments."""

    def __init__(
        self, function: Callable[..., Any], primals: tuple, beside: Any, has_aux: bool
    ) -> None:
        found = [leaf for leaf in leaves([primals, beside]) if arrays.place_of(untraced(leaf))]
        self._model = found[0] if found else None
        device = arrays.device_of(found[0]) if found else devices.default_device()
        make_dpnp_defer()
        self._tape, self._primals = Tape(), primals
        self._inputs = tree_map(functools.partial(self._enter, device), primals)
        self._tape.of_numbers = len(self._tape.number_slots) == self._tape.slots
        token = differentiating.set(True)
        try:
            result = function(*tree_map(lambda leaf: leaf, self._inputs))
        finally:
            differentiating.reset(token)
            self._tape.open = False
        self._tape.refuse_if_superseded("the result", result)
        if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
            raise TypeError("with has_aux=True the function must return a pair (output, aux)")
        self.output, aux = result if has_aux else (result, None)
        self.value, self.aux = tree_map(self._leave, (self.output, aux))

    def _enter(self, device: Device, leaf: object) -> Tracer:
        outer = type(leaf) is Tracer and leaf.slot in leaf.tape.number_slots
        is_number = isinstance(example(leaf), (float, np.generic))
        if outer or is_number:
            self._tape.number_slots.add(self._tape.slots)
        if is_number:
            widest = np.float64 if device.limits.float64 else np.float32
            leaf = hooks.full((), leaf, getattr(example(leaf), "dtype", widest), device)
        if getattr(getattr(leaf, "dtype", None), "kind", None) != "f":
            got = getattr(leaf, "dtype", type(example(leaf)).__name__)
            raise TypeError(
                f"gradients are taken with respect to real floating-point arrays, got {got}"
            )
        return self._tape.trace(put(leaf, None if arrays.is_device_array(leaf) else device))

    def _is_mine(self, leaf: object) -> bool:
        return type(leaf) is Tracer and leaf.tape is self._tape

    def _leave(self, leaf: Any) -> Any:
        if not self._is_mine(leaf):
            return as_kind_of(self._model, leaf)
        value = as_kind_of(self._model, leaf.primal)
        holds_bfloat16 = isinstance(value, np.ndarray) and value.dtype == np.uint16
        return arrays.asnumpy(value, "bfloat16") if holds_bfloat16 else value

    def pull(self, cotangent: Any, consume: bool = False) -> tuple:
        pending: dict[int, Any] = {}
        taken: writes.Regions[bool] = writes.Regions()

        def seed(output: Any, given: Any) -> None:
            if not self._is_mine(output) or given is None:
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
            if arrays.is_device_array(given):
                taken.add(arrays.describe(given), True)
            _accumulate(pending, output.slot, _fitted(given, output, "a cotangent"))

        def collect(traced: Tracer, original: object) -> Any:
            gradient = pending.get(traced.slot)
            tapes = [original.tape] if type(original) is Tracer else []
            if gradient is None:
                gradient = zeros_like(traced)
                tapes += sibling_tapes if arrays.is_device_array(original) else []
            elif type(gradient) is Tracer:
                return gradient
            else:
                # The caller may update a gradient in place, so it shares memory with no other.
                found = arrays.describe(gradient)
                if taken.sharing(found) or not found.contiguous:
                    gradient = hooks.copy(gradient)
                taken.add(found, True)
            # Inside another differentiation, a constant gradient is traced like its siblings.
            tape = next((each for each in tapes if each.open), None)
            return as_kind_of(original, gradient) if tape is None else tape.trace(gradient)

        tree_map(seed, self.output, cotangent)
        _walk_back(self._tape, pending, consume)
        sibling_tapes = list({each.tape for each in pending.values() if type(each) is Tracer})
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
    recording = _Recording(function, primals, (), has_aux)

    def pullback(cotangent: Any) -> tuple:
        return recording.pull(cotangent)

    return (recording.value, pullback, recording.aux) if has_aux else (recording.value, pullback)


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that returns `(value, gradient)`, or `((value, aux), gradient)`."""
    chosen = tuple(argnums) if isinstance(argnums, Sequence) else (argnums,)

    @functools.wraps(function)
    def differentiated(*arguments: object, **keywords: object) -> Any:
        count = len(arguments)
        if any(not -count <= n < count for n in chosen) or len({n % count for n in chosen}) < len(
            chosen
        ):
            raise ValueError(
                f"argnums={argnums} must name distinct ones of {count} positional arguments"
            )

        def of_chosen(*traced: Any) -> Any:
            merged = list(arguments)
            for position, value in zip(chosen, traced):
                merged[position] = value
            return function(*merged, **keywords)

        recording = _Recording(of_chosen, tuple(arguments[n] for n in chosen), arguments, has_aux)
        output = recording.output
        output = example(output)
        real = (
            isinstance(output, float) or getattr(getattr(output, "dtype", None), "kind", "") == "f"
        )
        if not real or np.shape(output) != ():
            got = (
                f"{output.dtype} of shape {output.shape}"
                if hasattr(output, "dtype")
                else type(output).__name__
            )
            raise TypeError(
                f"grad needs a function with a real scalar result, got {got}; see dk.vjp"
            )
        gradients = recording.pull(1.0, consume=True)
        value = (recording.value, recording.aux) if has_aux else recording.value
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
