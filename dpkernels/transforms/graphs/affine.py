"""The length of `x[i : i + 3]`, from the equations that made its ends."""

import collections
from collections.abc import Callable, Hashable, Mapping

import numpy as np

from dpkernels.core.definition import Definition
from dpkernels.plumbing.trees import leaves
from dpkernels.transforms.graphs.equations import Equation, Variable

Sum = collections.Counter[Hashable]  # each term's factor; None is the term 1
_SAME_VALUE = {"dk::astype", "dk::copy", "dk::positive", "dk::reshape", "stop_gradient", "_holding"}


class Affine:
    """`origin` gives a variable's equation or an outer graph's variable, if it has kept its value.
    Each of `numbers` gives its value, for which alone the graph then holds."""

    def __init__(
        self,
        origin: Callable[[Variable], Equation | Variable | None],
        numbers: Mapping[Variable, Callable[[], object]],
    ) -> None:
        self._origin, self._numbers = origin, numbers

    def _constant(self, terms: Sum) -> int | None:
        left = {term: factor for term, factor in terms.items() if factor and term is not None}
        if not all(term in self._numbers for term in left):
            return None
        values = (self._numbers[term]() * factor for term, factor in left.items())  # type: ignore[index, operator]
        return terms[None] + sum(values)

    def _term(self, value: object) -> Hashable:
        """Equal for what one op has computed twice, such as `starts[i]`."""
        if type(value) is not Variable:
            return repr(value)
        origin = self._origin(value)
        if isinstance(origin, Variable):
            return self._term(origin)
        if origin is None or not getattr(origin.function, "built_in", False):
            return value
        given = leaves([recall() for recall in origin.arguments])
        return origin.function, list(origin.results).index(value), *map(self._term, given)

    def _sum(self, value: object) -> Sum:
        if type(value) is not Variable:
            whole = isinstance(value, (int, np.integer, np.ndarray)) and not np.ndim(value)
            return Sum({None: int(value)} if whole else {id(value): 1})  # type: ignore[call-overload]
        origin = self._origin(value)
        if isinstance(origin, Variable):
            return self._sum(origin)
        if origin is None or np.dtype(value.dtype).kind not in "iu":
            return Sum({self._term(value): 1})
        function, given = origin.function, [recall() for recall in origin.arguments]
        name = (
            function.name if isinstance(function, Definition) else getattr(function, "__name__", "")
        )
        if name in _SAME_VALUE or name == "upload":
            return self._sum(given[0])
        if name == "dk::_full":
            return self._sum(given[1])
        if name in ("dk::add", "dk::subtract"):
            return self._combined(given[0], given[1], 1 if name == "dk::add" else -1)
        for factor, other in (given[:2], given[1::-1]) if name == "dk::multiply" else ():
            if (scale := self._constant(self._sum(factor))) is not None:
                return Sum({term: scale * each for term, each in self._sum(other).items()})
        return Sum({self._term(value): 1})

    def _combined(self, first: object, second: object, sign: int) -> Sum:
        total = self._sum(first)
        total.update({term: sign * each for term, each in self._sum(second).items()})
        return total

    def difference(self, first: object, second: object) -> int | None:
        return self._constant(self._combined(first, second, -1))
