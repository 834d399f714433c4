"""The trees that a loop carries and a branch returns, as flat arrays of fixed types."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dpkernels.core.tracer import is_array
from dpkernels.functions.elementwise.catalogue import astype, copy
from dpkernels.language import promotion
from dpkernels.language.expression import NUMBERS
from dpkernels.plumbing import trees
from dpkernels.plumbing.trees import Tree
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import example
from dpkernels.runtime.programs.virtual import Virtual
from dpkernels.transforms.boundary import Boundary


def is_weak(leaf: object) -> bool:
    """Whether it is Python's number, or stands for one, and so has no type of its own yet."""
    return type(example(leaf)) in (int, float, complex) or getattr(leaf, "is_weak", False)


def as_weak(x: Array, weak: bool) -> Array:
    if weak and type(x) is Virtual:
        x = x.twin(x.on_host)
        x.is_weak = True
    return x


def flat_arrays(what: str, tree: object, boundary: Boundary) -> list[Array]:
    """`what` names the tree in an error."""
    for path, leaf in zip(trees.paths(tree), found := list(trees.leaves(tree))):
        if not is_array(leaf) and not isinstance(example(leaf), NUMBERS):
            raise TypeError(f"{what}{path} is a {type(leaf).__name__}, not an array or a number")
    return list(map(boundary.placed, found))


def in_order_of(model: object, tree: object, problem: str) -> object:
    """`tree`, with its leaves in the order of those of `model`, which it must be like."""
    if (difference := trees.difference(model, tree)) is not None:
        raise TypeError(f"{problem}{difference}")
    return trees.tree_map(lambda _, leaf: leaf, model, tree)


def described(x: Array) -> str:
    return f"{x.dtype}{list(x.shape)}"


def takes(dtype: np.dtype, weak: Array) -> bool:
    """Whether Python's number beside an array of this type would leave it that type."""
    python = {"i": int, "f": float, "c": complex}[weak.dtype.kind]
    return promotion.promote([dtype, python]) == dtype


class Carry:
    """A Python number in it takes the type that the body gives it."""

    def __init__(self, caller: str, init: object, boundary: Boundary) -> None:
        self._caller, self._init, self._boundary = caller, init, boundary
        self.arrays = flat_arrays(f"{caller}: init", init, boundary)
        self._weak = list(map(is_weak, trees.leaves(init)))
        self._promotions: dict[int, tuple[np.dtype, bool]] = {}

    def inside(self, values: Sequence[Array]) -> Tree:
        """The function may write to its carry. Where it does not, the copies are dropped."""
        return trees.with_leaves(self._init, map(as_weak, map(copy, values), self._weak))

    def following(self, result: object) -> list[Array]:
        problem = (
            f"{self._caller}: the body must return a carry like the one it is given, but carry"
        )
        result = in_order_of(self._init, result, problem)
        found = flat_arrays(f"{self._caller}: the new carry", result, self._boundary)
        listed = zip(self.arrays, found, trees.leaves(result), trees.paths(self._init))
        for n, (old, new, leaf, path) in enumerate(listed):
            fits = new.dtype == old.dtype or (is_weak(leaf) and takes(old.dtype, new))
            may_change = new.shape == old.shape and self._weak[n] and takes(new.dtype, old)
            if may_change and not (is_weak(leaf) and fits):
                self._promotions[n] = new.dtype, is_weak(leaf)
                continue
            if new.shape != old.shape or not fits:
                raise TypeError(
                    f"{problem}{path} comes in as {described(old)} and goes out as "
                    f"{described(new)}; give init that shape and type, or convert the result"
                )
            found[n] = astype(new, old.dtype)
        return found

    def promote(self) -> bool:
        """Whether a type has changed, so that the body must be staged again."""
        promotions, self._promotions = self._promotions, {}
        for n, (dtype, weak) in promotions.items():
            self.arrays[n], self._weak[n] = astype(self.arrays[n], dtype), weak
        return bool(promotions)

    def result(self, values: Sequence[Array], boundary: Boundary) -> Tree:
        return trees.with_leaves(
            self._init, map(boundary.returned, map(as_weak, values, self._weak))
        )
