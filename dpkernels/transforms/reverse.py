"""`vjp`, `grad` and `value_and_grad`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dpkernels.core.placement import as_kind_of
from dpkernels.core.tracer import Tracer, innermost
from dpkernels.functions.elementwise.catalogue import copy, full
from dpkernels.plumbing.branches import fields_of
from dpkernels.plumbing.trees import Tree, leaves, substituted, tree_map
from dpkernels.runtime import arrays, writes
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import example
from dpkernels.transforms.backward import Pending, expect_intact, fitted, walk_back
from dpkernels.transforms.boundary import (
    Boundary,
    Owned,
    keeping_branches,
    of_chosen,
    split_aux,
    standing_for,
    zeros_like,
)
from dpkernels.transforms.ledger import run_followed
from dpkernels.transforms.seals import is_real
from dpkernels.transforms.tape import Tape, Taped


class Pullback:
    """One run of a function on traced arguments."""

    def __init__(
        self, function: Callable[..., object], primals: tuple, boundary: Boundary, has_aux: bool
    ) -> None:
        self._tape, self._primals, self._boundary = Tape(), primals, boundary
        self._inputs = tree_map(self._enter, primals)
        given = tree_map(lambda leaf: leaf, self._inputs)
        with boundary.hosts.copied_back(), keeping_branches("grad", given), self._tape.opened():
            result = run_followed(lambda: function(*given), self._tape)
        self.output, self._aux = split_aux(result, has_aux)

    def _enter(self, leaf: object) -> Taped:
        return standing_for(leaf, self._tape.input(self._boundary.inexact(leaf, for_the_user=True)))

    def _apart(self, leaf: Tree) -> Tree:
        """A result that the caller may change while the tape is still of use."""
        if self._tape.owns(leaf) and is_real(innermost(leaf)) and leaf.dtype.kind in "fc":
            return self._boundary.returned(copy(leaf.primal))
        return self._leave(leaf)

    def _leave(self, leaf: Tree) -> Tree:
        if not self._tape.owns(leaf):
            return self._boundary.returned(leaf)
        value = self._boundary.returned(leaf.primal)
        holds_bfloat16 = isinstance(value, np.ndarray) and value.dtype == np.uint16
        return arrays.asnumpy(value, "bfloat16") if holds_bfloat16 else value

    def value(self, apart: bool = False) -> Tree:
        return substituted(self.output, self._apart if apart else self._leave)

    def aux(self, apart: bool = False) -> Tree:
        return substituted(self._aux, self._apart if apart else self._leave)

    def pull(self, cotangent: Tree, consume: bool = False, zeros: bool = True) -> tuple:
        """Without `zeros`, an input that the outputs do not depend on gets None."""
        pending, owned, tape = Pending(), Owned(), self._tape

        def seed(output: Tree, given: Tree) -> None:
            if not tape.owns(output) or given is None:
                return
            if isinstance(example(given), (int, float, complex)) and output.dtype.kind in "fc":
                given = full((), given, output.dtype, arrays.device_of(output))
            if np.shape(given) != output.shape:
                raise ValueError(
                    f"a cotangent has shape {np.shape(given)}, and its output {output.shape}"
                )
            if output.dtype == np.uint16:
                given = _bfloat16_bits(given)
            elif not hasattr(given, "dtype"):
                given = np.asarray(given, output.dtype)
            owned.note(given)
            pending.add(output.slot, fitted(given, output, "a cotangent"))

        def collect(traced: Taped, original: object) -> Tree:
            gradient = found[traced.slot]
            levels = [original.level] if isinstance(original, Tracer) else []
            if gradient is None and not zeros:
                return None
            if gradient is None:
                gradient = zeros_like(traced)
                levels += siblings if arrays.is_device_array(original) else []
            elif isinstance(gradient := owned(gradient), Tracer):
                return gradient
            # Inside another transformation, a constant gradient is traced like its siblings.
            level = next((each for each in levels if each.open), None)
            return as_kind_of(original, gradient) if level is None else level.constant(gradient)

        cotangent = writes.current(cotangent)
        with writes.followed_by(None):
            tree_map(seed, self.output, cotangent)
            sealed = list(walk_back(tape.entries if consume else [*tape.entries], pending))
            found = {each.slot: pending.take(each.slot) for each in leaves(self._inputs)}
        siblings = list({each.level for each in found.values() if isinstance(each, Tracer)})
        gradients = tree_map(collect, self._inputs, self._primals)
        with writes.followed_by(None):
            expect_intact(tape, sealed)  # last, since it waits for the device
        if (follower := writes.follower.get()) is not None:
            follower.note_allocation(gradients)
        return gradients


def _bfloat16_bits(cotangent: Array) -> Array:
    import ml_dtypes

    if getattr(cotangent, "dtype", None) == np.uint16:
        return cotangent
    return arrays.asnumpy(cotangent).astype(ml_dtypes.bfloat16).view(np.uint16)


def vjp(function: Callable[..., object], *primals: object, has_aux: bool = False) -> tuple:
    """Call `function(*primals)`, and return `(output, pullback)`. With `has_aux`, the aux comes
    third.

    `pullback(cotangent)` takes a gradient of the output, and returns a tuple with the gradient of
    each primal. It may be called more than once.
    """
    run = Pullback(function, primals, Boundary(primals), has_aux)

    def pullback(cotangent: Any) -> tuple:
        return run.pull(cotangent)

    found = (run.value(apart=True), pullback, run.aux(apart=True))
    return found if has_aux else found[:2]


def _expect_scalar(output: Tree) -> None:
    real = isinstance(output, float) or getattr(getattr(output, "dtype", None), "kind", "") == "f"
    if not real or np.shape(output) != ():
        described = hasattr(output, "dtype")
        got = f"{output.dtype} of shape {output.shape}" if described else type(output).__name__
        cure = "return its real part or its abs, or see" if "complex" in got else "see"
        raise TypeError(
            f"grad needs a function with a real scalar result, got {got}; {cure} dk.vjp"
        )


def value_and_grad(
    function: Callable[..., object], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable:
    """As `grad`, but the new function returns `(value, gradient)`, or with `has_aux` `((value,
    aux), gradient)`."""

    @functools.wraps(function)
    def differentiated(*arguments: object, **keywords: object) -> Tree:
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
    function: Callable[..., object], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable:
    """Make a function that returns the gradient of `function`, whose result must be a real scalar.

    `argnums` names the argument, or the tuple of arguments, to differentiate by. Each may be a tree
    of arrays. With `has_aux`, `function` returns `(value, aux)`, and the new function `(gradient,
    aux)`.
    """
    both = value_and_grad(function, argnums, has_aux)

    @functools.wraps(function)
    def gradient_only(*arguments: object, **keywords: object) -> Tree:
        value, gradient = both(*arguments, **keywords)
        return (gradient, value[1]) if has_aux else gradient

    return gradient_only
