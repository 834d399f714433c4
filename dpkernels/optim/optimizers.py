"""Optimizers as pairs of pure functions over trees. The calls and the defaults are Optax's."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dpkernels.core.tracer import is_array
from dpkernels.functions import creation, reductions, statistics
from dpkernels.functions.elementwise.catalogue import (
    Operand,
    add,
    astype,
    expm1,
    log,
    muladd,
    multiply,
    sqrt,
    where,
)
from dpkernels.functions.elementwise.op import fixed
from dpkernels.language import promotion
from dpkernels.language.expression import Symbol
from dpkernels.optim.rounding import added_without_bias, marked
from dpkernels.optim.schedules import Schedule
from dpkernels.plumbing.trees import Tree, leaves, spread, tree_leaves, tree_map, with_leaves
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import derive

Rate = Operand | Schedule


class GradientTransformation(NamedTuple):
    """An optimizer, as a pair of functions.

    `init(params)` returns the first state. `update(gradients, state, params)` returns the updates
    and the next state.
    """

    init: Callable[[Tree], Tree]
    update: Callable[..., tuple[Tree, Tree]]


class SGDState(NamedTuple):
    """The number of steps so far, and the momentum."""

    count: Array  # type: ignore[assignment]
    trace: Tree


class AdamState(NamedTuple):
    """The number of steps so far, and the running means of the gradients and of their squares."""

    count: Array  # type: ignore[assignment]
    mu: Tree
    nu: Tree


def _no_steps(params: Tree) -> Array:
    first = next(filter(is_array, leaves(params)), None)
    return arrays.zeros((), np.int32, None if first is None else arrays.device_of(first))


def _zeros(params: Tree) -> Tree:
    """float16 would lose a small gradient's square."""

    def beside(leaf: Array) -> Array:
        leaf = arrays.asarray(leaf)
        if leaf.dtype.kind != "f":
            raise TypeError(f"an optimizer's parameters are real floats, got {leaf.dtype}")
        return creation.zeros_like(leaf, promotion.working(leaf.dtype))

    return tree_map(beside, params)


def _each(function: Callable[..., tuple], count: int, *trees: Tree) -> list[Tree]:
    """`tree_map` for a function with several results."""
    found: list[tuple] = []

    def call(*given: Array) -> None:
        if len(shapes := {getattr(x, "shape", ()) for x in given if not isinstance(x, bool)}) > 1:
            raise ValueError(f"gradients, state and parameters differ in shape: {sorted(shapes)}")
        found.append(function(*given))

    tree_map(call, *trees)
    return [with_leaves(trees[0], (each[n] for each in found)) for n in range(count)]


def _like(number: Operand, model: Array) -> Operand:
    """So that a rate never widens an update."""
    return astype(number, model.dtype) if is_array(number) else derive(float, number)  # type: ignore[arg-type]


def _is_half(x: object) -> bool:
    return getattr(x, "dtype", None) == np.float16


def _widened(x: Array) -> Array:
    return astype(x, np.float32) if _is_half(x) else x


def _with_marks(updates: Tree, count: Array, gradients: Tree, params: Tree) -> Tree:
    """On the updates of float16 parameters, which their gradients show if they are not given."""
    models = params if any(map(_is_half, leaves(params))) else gradients
    return tree_map(lambda x, model: marked(x, count) if _is_half(model) else x, updates, models)


def _now(rate: Rate, count: Array) -> Operand:
    return rate(count) if callable(rate) else rate


_following = fixed(lambda count: where(count < 2**31 - 1, count + 1, count), "count")
_descent = fixed(lambda direction, rate: -rate * direction, "sgd")


def sgd(
    learning_rate: Rate, momentum: float | None = None, nesterov: bool = False
) -> GradientTransformation:
    """Gradient descent, with or without momentum, as in Optax."""

    def init(params: Tree) -> SGDState:
        return SGDState(_no_steps(params), None if momentum is None else _zeros(params))

    def update(gradients: Tree, state: SGDState, params: Tree = None) -> tuple[Tree, SGDState]:
        rate, directions, trace = _now(learning_rate, state.count), gradients, None
        if momentum is not None:
            (trace,) = _each(lambda g, t: (muladd(t, momentum, g),), 1, gradients, state.trace)
            ahead = lambda g, t: muladd(t, momentum, g) if nesterov else t  # noqa: E731
            directions = tree_map(ahead, gradients, trace)
        updates = tree_map(lambda x: _descent(x, _like(rate, x)), tree_map(_widened, directions))
        updates = _with_marks(updates, state.count, gradients, params)
        return updates, SGDState(_following(state.count), trace)

    return GradientTransformation(init, update)


# 1 / (1 - decay**count), without the cancellation of the first steps.
_unbiasing = fixed(lambda count, decay: -1 / expm1(count * log(decay)), "adam")


@fixed
def _adam(
    g: Symbol, mu: Symbol, nu: Symbol, b1: Symbol, b2: Symbol, first: Symbol, second: Symbol,
    eps: Symbol, eps_root: Symbol, rate: Symbol,
) -> tuple[Symbol, Symbol, Symbol]:  # fmt: skip
    mu, nu = b1 * mu + (1 - b1) * g, b2 * nu + (1 - b2) * (g * g)
    return -rate * (mu * first / (sqrt(nu * second + eps_root) + eps)), mu, nu


_decayed = fixed(lambda step, value, rate, decay: step - rate * decay * value, "adamw")


def _expect_decay(name: str, decay: float) -> None:
    if not 0 <= decay < 1:
        raise ValueError(f"adam: {name} must be at least 0 and below 1, got {decay}")


def adam(
    learning_rate: Rate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
) -> GradientTransformation:
    """Adam, as in Optax. Moments of float16 parameters are float32."""
    derive(_expect_decay, "b1", b1)
    derive(_expect_decay, "b2", b2)
    b1, b2, eps, eps_root = (derive(float, each) for each in (b1, b2, eps, eps_root))

    def init(params: Tree) -> AdamState:
        return AdamState(_no_steps(params), _zeros(params), _zeros(params))

    def update(gradients: Tree, state: AdamState, params: Tree = None) -> tuple[Tree, AdamState]:
        rate, count = _now(learning_rate, state.count), _following(state.count)

        @functools.cache
        def corrections(dtype: np.dtype) -> list[Array]:
            return [_unbiasing(astype(count, dtype), decay) for decay in (b1, b2)]

        def step(g: Array, mu: Array, nu: Array) -> tuple:
            g = arrays.asarray(g, mu.dtype, arrays.device_of(mu))
            return _adam(g, mu, nu, b1, b2, *corrections(mu.dtype), eps, eps_root, _like(rate, mu))

        updates, mu, nu = _each(step, 3, gradients, state.mu, state.nu)
        updates = _with_marks(updates, count, gradients, params)
        return updates, AdamState(count, mu, nu)

    return GradientTransformation(init, update)


def adamw(
    learning_rate: Rate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    *,
    weight_decay: Rate = 1e-4,
    mask: Tree | Callable[[Tree], Tree] = None,
) -> GradientTransformation:
    """Adam with decoupled weight decay, as in Optax.

    `mask` says which parameters decay. It is a tree with a flag for each parameter or group of
    them, or a function of the parameters that returns such a tree.
    """
    plain = adam(learning_rate, b1, b2, eps, eps_root)

    def update(gradients: Tree, state: AdamState, params: Tree = None) -> tuple[Tree, AdamState]:
        if params is None:
            raise ValueError("adamw: update needs the parameters, as its third argument")
        flags = True if mask is None else mask(params) if callable(mask) else mask
        rate, decay = (_now(each, state.count) for each in (learning_rate, weight_decay))

        def decayed(step: Array, value: Array, flag: bool) -> tuple[Array]:
            return (_decayed(step, value, _like(rate, step), _like(decay, step)) if flag else step,)

        steps, state = plain.update(gradients, state)
        chosen = with_leaves(params, map(bool, spread(flags, params)))
        (steps,) = _each(decayed, 1, steps, params, chosen)
        return _with_marks(steps, state.count, gradients, params), state

    return GradientTransformation(plain.init, update)


def global_norm(tree: Tree) -> Operand:
    """The length of all leaves as one vector."""
    parts = [arrays.asarray(x) for x in tree_leaves(tree)]
    parts = [astype(x, reductions.inexact_type(x)) for x in parts]
    return statistics.length(parts) if parts else sqrt(0.0)


_shrinking = fixed(lambda norm, most: where(norm <= most, 1, most / norm), "clip_by_global_norm")


def clip_by_global_norm(max_norm: float) -> GradientTransformation:
    """Scales all gradients alike, so that their joint norm is at most `max_norm`."""

    def update(gradients: Tree, state: tuple, params: Tree = None) -> tuple[Tree, tuple]:
        factor = _shrinking(global_norm(gradients), max_norm)
        return tree_map(lambda g: astype(multiply(g, factor), g.dtype), gradients), state

    return GradientTransformation(lambda params: (), update)


def chain(*transformations: GradientTransformation) -> GradientTransformation:
    """Combine optimizers, so that each one transforms the updates of the one before it."""

    def update(gradients: Tree, state: tuple, params: Tree = None) -> tuple[Tree, tuple]:
        if type(state) not in (tuple, list) or len(state) != len(transformations):
            raise ValueError(f"chain: the state is not that of these {len(transformations)} steps")
        states = []
        for each, own in zip(transformations, state):
            gradients, own = each.update(gradients, own, params)
            states.append(own)
        return gradients, tuple(states)

    return GradientTransformation(lambda x: tuple(each.init(x) for each in transformations), update)


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """Add the updates to the parameters. Sums in float16 are rounded at random, without bias."""

    def moved(value: Array, step: Array) -> tuple[Array]:
        if _is_half(value) and is_array(step):
            return (added_without_bias(value, step),)
        found = add(value, step)
        return (astype(found, getattr(value, "dtype", found.dtype)),)

    return _each(moved, 1, params, updates)[0]
