"""`jvp`: each traced array carries its derivative along one direction."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dpkernels.core.definition import Definition
from dpkernels.core.placement import put, shares_memory
from dpkernels.core.rules import Part, Terms
from dpkernels.core.schema import Place
from dpkernels.core.tracer import (
    Level,
    Tracer,
    device_arrays,
    is_array,
    is_inexact_array,
    members_of,
)
from dpkernels.errors import NoRuleError, UntraceableError
from dpkernels.functions.elementwise.catalogue import add, astype, copy, full, total
from dpkernels.functions.products.matmul import matmul
from dpkernels.functions.shapes import basic_index, unslice
from dpkernels.functions.views import broadcast_to, reshape
from dpkernels.language.expression import NUMBERS
from dpkernels.plumbing import branches, trees
from dpkernels.plumbing.trees import Tree
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import example
from dpkernels.runtime.regions import Regions
from dpkernels.runtime.strided import Strided
from dpkernels.transforms.backward import projected, pulled_back
from dpkernels.transforms.batching import by_rule, over_first_axis
from dpkernels.transforms.boundary import (
    Boundary,
    Owned,
    is_number,
    keeping_branches,
    split_aux,
    standing_for,
    zeros_like,
)
from dpkernels.transforms.ledger import run_followed
from dpkernels.transforms.reverse import vjp

# Of a Jacobian that is built whole, for an op whose gradient rule cannot be differentiated.
_MOST_ROWS, _MOST_ENTRIES = 4096, 2**26


class Dual(Tracer):
    __slots__ = ("tangent",)

    def __init__(self, primal: Array, level: Level, tangent: Array | None) -> None:
        """A tangent of None is zero."""
        super().__init__(primal, level)
        self.tangent = tangent


def unit_vectors(models: Sequence[Array]) -> list[Array]:
    """The rows of an identity matrix as wide as all the models, cut into their shapes."""
    whole, start, found = sum(model.size for model in models), 0, []
    for model in models:
        size, ones = model.size, full((model.size,), 1, model.dtype, arrays.device_of(model))
        diagonal = slice(start * size, (start + size) * size, size + 1)
        flat = unslice(ones, (diagonal,), (whole * size,))
        found.append(reshape(flat, (whole, *model.shape)))
        start += size
    return found


def _by_rows(pull: Callable[..., list], results: list[Array], tangents: list[Array]) -> list[Array]:
    """The Jacobian, a row from each call of `pull`, times the tangents."""
    count = sum(result.size for result in results)
    rows = over_first_axis(pull, count, [True] * len(results), unit_vectors(results))
    terms = [
        matmul(reshape(each, (count, along.size)), reshape(along, (along.size,)))
        for each, along in zip(rows, tangents)
        if each is not None
    ]
    if not terms:
        return [zeros_like(result) for result in results]
    whole, start, found = functools.reduce(add, terms), 0, []
    for result in results:
        piece = basic_index(whole, (slice(start, start := start + result.size),))
        found.append(reshape(piece, result.shape))
    return found


def _from_gradient(
    op: Definition, arguments: list, result: object, tangents: dict[Place, Array]
) -> list[Array | None]:
    """A gradient rule is linear in its cotangent: u -> J^T u, whose own gradient applies J."""
    members, along = members_of(result), list(tangents.values())
    reals = [each for each in members if is_inexact_array(each)]

    def spread(found: Sequence[Array]) -> list[Array | None]:
        remaining = iter(found)
        return [next(remaining) if is_inexact_array(each) else None for each in members]

    def pull(*cotangents: Array) -> list[Array | None]:
        found = pulled_back(op, arguments, result, spread(cotangents), list(tangents))
        return [each.alone() if isinstance(each, Part) else each for each in found]

    try:
        return spread(vjp(pull, *map(zeros_like, reals))[1](along))
    except UntraceableError as error:
        rows = sum(each.size for each in reals)
        if any(each.dtype.kind == "c" for each in (*reals, *along)):
            raise NoRuleError(
                f"{op.name} of complex arrays needs a rule from register_jvp"
            ) from error
        if rows > _MOST_ROWS or rows * sum(each.size for each in along) > _MOST_ENTRIES:
            raise NoRuleError(
                f"{op.name} has no jvp rule, its gradient rule cannot be differentiated ({error}), "
                f"and its {rows:,} results are too many to take one at a time; add a rule with "
                "register_jvp"
            ) from error
    return spread(_by_rows(pull, reals, along))


def _from_rule(
    op: Definition, arguments: list, result: object, tangents: dict[Place, Array]
) -> Tree:
    def absent(value: object) -> object:
        if op.rules.jvp_takes_needs or not (is_array(value) or isinstance(example(value), NUMBERS)):
            return None
        return zeros_like(value) if is_array(value) else 0.0  # type: ignore[arg-type]

    given: list = [None] * len(arguments)
    for n in op.schema.array_positions:
        if type(value := arguments[n]) is list:
            given[n] = [
                tangents[n, k] if (n, k) in tangents else absent(x) for k, x in enumerate(value)
            ]
        else:
            given[n] = tangents[n, None] if (n, None) in tangents else absent(value)
    more = {"needs": op.schema.flags(arguments, tangents)} if op.rules.jvp_takes_needs else {}
    return by_rule(
        op,
        lambda values, *first: op.schema.invoke(op.rules.jvp, values, *first, **more),  # type: ignore[arg-type]
        [arguments, tuple(given), result],
    )


def _fitted(name: str, tangent: Array, result: Array) -> Array:
    what = f"the jvp rule of {name} gave"
    tangent = total(tangent) if type(tangent) is Terms else tangent
    if not hasattr(tangent, "shape"):
        raise TypeError(f"{what} a {type(tangent).__name__}, expected an array or None")
    tangent, extra = put(tangent, arrays.device_of(result)), result.ndim - len(tangent.shape)
    if extra < 0 or any(n not in (1, m) for n, m in zip(tangent.shape, result.shape[extra:])):
        raise ValueError(f"{what} the shape {tangent.shape}, expected {result.shape}")
    tangent = projected(tangent, result.dtype)
    return tangent if tangent.shape == result.shape else broadcast_to(tangent, result.shape)


class Forward(Level):
    leak = "its dk.jvp call; return it with has_aux=True, or keep dk.stop_gradient(x)"

    def __init__(self) -> None:
        super().__init__()
        self._tangents_given: Regions[None] = Regions()

    def input(self, primal: Array, tangent: Array | None) -> Dual:
        self.expose(primal)
        for array in device_arrays(tangent):
            self._tangents_given.add(array, None)
        return Dual(primal, self, tangent)

    def preserve(self, array: Strided) -> None:
        if self.open and self._tangents_given.sharing(array):
            raise TypeError("jvp: the function writes to an array that is a tangent; pass a copy")

    def constant(self, value: Array) -> Array:
        return Dual(value, self, None)

    def apply(self, op: Definition, arguments: list) -> object:
        tangents: dict[Place, Array] = {}

        def primal(place: Place, value: Array) -> Array:
            if type(value) is not Dual or value.level is not self:
                return value
            if value.tangent is not None:
                tangents[place] = value.tangent
            return value.primal

        for n in op.schema.array_positions:
            if type(value := arguments[n]) is list:
                arguments[n] = [primal((n, k), each) for k, each in enumerate(value)]
            else:
                arguments[n] = primal((n, None), value)
        result = op.schema.invoke(op, arguments)
        self.expect_traceable(op.name, members := members_of(result))
        kinds = {each.dtype.kind for each in members if is_array(each)}
        if op.rules.returns_bfloat16 and "u" in kinds:
            raise TypeError(f"{op.name}: dk.jvp does not support bfloat16 results")
        found = self._tangents(op, arguments, result, tangents if kinds & {"f", "c"} else {})
        duals = [
            Dual(each, self, None if tangent is None else _fitted(op.name, tangent, each))
            if is_inexact_array(each)
            else each
            for each, tangent in zip(members, found)
        ]
        return branches.rebuilt(result, duals) if members is result else duals[0]

    @staticmethod
    def _tangents(
        op: Definition, arguments: list, result: object, tangents: dict[Place, Array]
    ) -> Sequence[Any]:
        count = len(members_of(result))
        if not tangents:
            return [None] * count
        if op.rules.jvp is None and op.rules.vjp is None:
            raise NoRuleError(
                f"{op.name} has no gradient rule; add one with register_jvp or register_vjp, "
                "or pass its arguments through dk.stop_gradient"
            )
        derive = _from_gradient if op.rules.jvp is None else _from_rule
        if len(found := members_of(derive(op, arguments, result, tangents))) != count:
            raise ValueError(
                f"the jvp rule of {op.name} must return a tangent for each of its {count} "
                f"results, got {len(found)}"
            )
        return found


def _entered(
    level: Forward, boundary: Boundary, primals: object, leaf: object, tangent: Tree
) -> object:
    if tangent is None and not is_inexact_array(leaf):
        return leaf
    primal = boundary.inexact(leaf, for_the_user=True)
    if isinstance(example(tangent), (int, float, complex)) and not isinstance(tangent, np.generic):
        tangent = full((), tangent, primal.dtype, arrays.device_of(primal))
    elif tangent is not None:
        if not hasattr(example(tangent), "dtype"):
            raise TypeError(f"jvp: a tangent must be an array, got {type(tangent).__name__}")
        tangent = boundary.placed(tangent)
        if tangent.dtype != primal.dtype and not (
            is_number(leaf) and tangent.dtype.kind == primal.dtype.kind
        ):
            raise TypeError(f"jvp: a tangent is {tangent.dtype}, and its primal {primal.dtype}")
        tangent = astype(tangent, primal.dtype)
        tangent = copy(tangent) if shares_memory(tangent, primals) else tangent
    if tangent is not None and tangent.shape != primal.shape:
        raise ValueError(f"jvp: a tangent has shape {tangent.shape}, and its primal {primal.shape}")
    return standing_for(leaf, level.input(primal, tangent))


def jvp(
    function: Callable[..., object],
    primals: Sequence[object],
    tangents: Sequence[object],
    has_aux: bool = False,
) -> tuple:
    """Call `function(*primals)`, and return its output and the derivative along `tangents`.

    `tangents` is a tree like `primals`, in which None stands for zeros. With `has_aux`, the aux
    comes third.
    """
    if not isinstance(primals, (tuple, list)) or not isinstance(tangents, (tuple, list)):
        raise TypeError(
            "jvp: primals and tangents must be tuples, with a member for each argument; "
            f"got {type(primals).__name__} and {type(tangents).__name__}"
        )
    try:
        pairs: list[tuple] = []
        trees.tree_map(lambda *pair: pairs.append(pair), primals, tangents)
    except ValueError as error:
        raise TypeError(f"jvp: the tangents must be a tree like the primals: {error}") from None
    level, boundary, owned = Forward(), Boundary((primals, tangents)), Owned()
    inputs = [_entered(level, boundary, primals, *pair) for pair in pairs]
    given = trees.with_leaves(primals, inputs)
    with boundary.hosts.copied_back(), keeping_branches("jvp", given), level.opened():
        result = run_followed(lambda: function(*given), level)
    output, aux = split_aux(result, has_aux)

    def value_of(leaf: Tree) -> Tree:
        return boundary.returned(leaf.primal if level.owns(leaf) else leaf)

    def tangent_of(leaf: Tree) -> Tree:
        if level.owns(leaf) and leaf.tangent is not None:
            return boundary.returned(owned(leaf.tangent))
        if not is_array(leaf) and not isinstance(example(leaf), NUMBERS):
            raise TypeError(
                f"jvp: a result is a {type(leaf).__name__}; return it with has_aux=True"
            )
        return boundary.returned(zeros_like(boundary.placed(leaf)))

    for each in trees.leaves((primals, tangents, output)):
        owned.note(each)
    found = trees.substituted(output, value_of), trees.tree_map(tangent_of, output)
    return (*found, trees.substituted(aux, value_of)) if has_aux else found
