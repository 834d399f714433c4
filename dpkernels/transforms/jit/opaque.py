"""An op that needs real arrays, as one step that runs its Python at each call."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from dpkernels.core import statics
from dpkernels.functions.elementwise.catalogue import copy
from dpkernels.plumbing import trees
from dpkernels.plumbing.trees import substituted
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import Number
from dpkernels.runtime.programs.virtual import Virtual
from dpkernels.runtime.strided import Strided

T = TypeVar("T")


class _Slot(int):
    """The place of an array, or of a number after them, among what the step is given."""


class OpaqueCall:
    """Its step takes `inputs`, then an array for each new result, and then `numbers`."""

    def __init__(self, name: str, body: Callable[[list], object], values: list) -> None:
        self._name, self._body = name, body
        found = list(trees.leaves(values))
        self.inputs = list({id(each): each for each in found if type(each) is Virtual}.values())
        self.numbers = [each for each in found if type(each) is Number]
        slots = {id(each): _Slot(n) for n, each in enumerate([*self.inputs, *self.numbers])}
        template = substituted(values, lambda leaf: slots.get(id(leaf), leaf))
        self._recalls = [statics.remembered(value) for value in template]
        self._count = len(self.inputs)
        self._outline: list[tuple] | None = None

    def results(self, inputs: Sequence[Array], numbers: Sequence[object]) -> object:
        given = [*inputs, *numbers]
        values = [recall() for recall in self._recalls]
        result = self._body(substituted(values, lambda x: given[x] if type(x) is _Slot else x))
        return self.expecting(result, inputs)

    def expecting(self, result: T, inputs: Sequence[Array]) -> T:
        outline = [self.placed(leaf, inputs) for leaf in trees.leaves(result)]
        if self._outline not in (None, outline):
            raise TypeError(
                f"{self._name} gave {outline} where it gave {self._outline} when dk.jit traced it, "
                "but a compiled function needs the same shapes and Python values at each call; pad "
                "the result, name the argument that decides it in static_argnums, or call the op "
                "outside"
            )
        self._outline = outline
        return result

    @staticmethod
    def placed(leaf: Any, inputs: Sequence[Array]) -> tuple:
        """What a result is: a Python value, a new array, or a view of an input."""
        if not arrays.is_array(leaf):
            return "value", repr(leaf)
        if arrays.is_device_array(leaf):
            made = arrays.describe(leaf)
            for number, given in enumerate(map(arrays.describe, inputs)):
                if made.overlaps(given):
                    return (
                        "view",
                        made.shape,
                        made.dtype,
                        made.strides,
                        number,
                        made.pointer - given.pointer,
                    )
        return "array", leaf.shape, leaf.dtype

    def run(self, *given: Any) -> None:
        assert self._outline is not None
        fresh = [kind == "array" for kind, *_ in self._outline]
        end = self._count + sum(fresh)
        result = self.results(given[: self._count], given[end:])
        made = (leaf for leaf, is_new in zip(trees.leaves(result), fresh) if is_new)
        for target, leaf in zip(given[self._count : end], made):
            arrays.copy_bytes(arrays.describe(target), dense(leaf, target))


def dense(leaf: Array, beside: Array) -> Strided:
    placed = arrays.asarray(leaf, device=arrays.device_of(beside))
    found = arrays.describe(placed)
    return found if found.contiguous else arrays.describe(copy(placed))
