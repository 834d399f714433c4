"""The running results of a loop's reductions, and how lanes and teams combine theirs."""

import functools
from collections.abc import Callable

import numpy as np

from dpkernels import language as dl
from dpkernels.functions.elementwise.statements import dtype_name, literal
from dpkernels.functions.ordering.keys import key_type, keyer
from dpkernels.functions.reducers.kernels import neutral, plus
from dpkernels.language import promotion
from dpkernels.language.types import Item, Lanes
from dpkernels.transforms.fusion.nodes import Reduce
from dpkernels.transforms.fusion.scopes import Scopes

GROUP = 256  # work-items, on a GPU
_COMBINERS: dict[str, Callable[..., Lanes]] = {"sum": plus, "max": max, "min": min}
_INT64 = np.dtype(np.int64)


@functools.cache
def _across_team(operation: str, dtype: np.dtype) -> Callable[..., Lanes]:
    combine = _COMBINERS[operation]

    def across_team(item: Item, team: int, value: Lanes) -> Lanes:
        """A team is a power of two of neighbours. Each of them gets the same result."""
        width, distance = min(team, dl.sub_group_size(item)), 1
        while distance < width:
            other = dl.sub_group_shuffle(item, value, dl.sub_group_local_id(item) ^ distance)
            value, distance = dl.cast(combine(value, other), dtype), 2 * distance
        if team > width:
            shared, member = dl.local_array(GROUP, dtype), item.get_local_id(0)
            dl.barrier(item)
            dl.store(shared, member, value)
            dl.barrier(item)
            first = member & -team
            value = dl.load(shared, first, 1)
            while distance < team:
                value = dl.cast(combine(value, dl.load(shared, first + distance, 1)), dtype)
                distance += width
        return value

    return across_team


def combination(operation: str, dtype: np.dtype, first: str, second: str) -> str:
    text = f"{first} + {second}" if operation == "sum" else f"{operation}({first}, {second})"
    return text if dtype.kind == "f" else f"dl.cast({text}, {dtype_name(dtype)})"


class Total:
    """A sum, a maximum or a minimum. Sums of floats are taken in blocks."""

    def __init__(self, scopes: Scopes, node: Reduce, is_vector: bool) -> None:
        self._scopes, self._operation, self._is_vector = scopes, node.operation, is_vector
        self.dtypes = [node.dtype]  # of what it gives
        self.has_blocks = node.operation == "sum" and node.dtype.kind == "f"
        self._start(node)

    def _begin(self, wish: str, value: np.generic) -> str:
        text = literal(self._scopes.source, value)
        spread = f"dl.full(LANES, {text})" if self._is_vector else text
        return self._scopes.variable(wish, spread, self._is_vector)

    def _start(self, node: Reduce) -> None:
        self._neutral = neutral(node.operation, node.dtype)
        self._total = self._part = self._begin(f"running_{node.operation}", self._neutral)

    def _padded(self, value: str, inside: str | None) -> str:
        fill = literal(self._scopes.source, self._neutral)
        return f"dl.where({inside}, {value}, {fill})" if inside else value

    def _merge(self, name: str, value: str) -> None:
        self._scopes.line(f"{name} = {combination(self._operation, self.dtypes[0], name, value)}")

    def open_block(self) -> None:
        self._part = self._begin("block_sum", self._neutral) if self.has_blocks else self._total

    def add(self, value: str, inside: str | None, offset: str) -> None:
        """`inside` marks the lanes before the axis's end, and `offset` is the first one's place."""
        self._merge(self._part, self._padded(value, inside))

    def close_block(self) -> None:
        if self.has_blocks:
            self._merge(self._total, self._part)

    def _over(self, operation: str, dtype: np.dtype, text: str, lanes: bool, team: bool) -> str:
        text = f"dl.lane_{operation}({text})" if lanes else text
        if team:
            helper = self._scopes.source.constant(
                f"team_{operation}", _across_team(operation, dtype)
            )
            text = f"{helper}(item, team, dl.cast({text}, {dtype_name(dtype)}))"
        return text

    def results(self, first: str, lanes: bool, team: bool) -> list[str]:
        """Combined over its lanes and its team, if those shared the loop. The last is its value."""
        return [self._over(self._operation, self.dtypes[0], self._total, lanes, team)]


class Place(Total):
    """Where the first extreme value or the first NaN is. It also gives a key that ranks them."""

    def _start(self, node: Reduce) -> None:
        dtype, self._is_least = promotion.working(node.body.dtype), node.operation == "argmin"
        self.dtypes, self._is_float = [np.dtype(key_type(dtype)), _INT64], dtype.kind == "f"
        self._key_of = self._scopes.source.constant("key_of", keyer(dtype))
        self._neutral = neutral(node.operation[3:], dtype if self._is_float else self.dtypes[0])
        self._total, self._place = (
            self._begin("best", self._neutral),
            self._begin("place", np.int32(0)),
        )

    def add(self, value: str, inside: str | None, offset: str) -> None:
        scopes, best, place = self._scopes, self._total, self._place
        value = self._padded(value if self._is_float else f"{self._key_of}({value})", inside)
        value = scopes.variable("candidate", value)
        test = f"({value} {'>=' if self._is_least else '<='} {best})"
        stays = scopes.variable("stays", test + f" | ({best} != {best})" * self._is_float)
        scopes.line(f"{best} = dl.where({stays}, {best}, {value})")
        scopes.line(f"{place} = dl.where({stays}, {place}, np.int32({offset}))")

    def results(self, first: str, lanes: bool, team: bool) -> list[str]:
        best, place, kind = self._total, self._place, self.dtypes[0]
        key = f"{self._key_of}({best})" if self._is_float else best
        if self._is_least:  # a NaN's key is the greatest either way
            key = self._scopes.variable("key", key)
            key = f"dl.where({best} == {best}, dl.cast(~{key}, {dtype_name(kind)}), {key})"
        key = top = self._scopes.variable("key", key)
        if lanes or team:
            top = self._scopes.variable("top", self._over("max", kind, key, lanes, team))
            place += " + dl.lane_numbers(LANES)" * lanes
            place = f"dl.where({key} == {top}, {place}, np.int32({2**31 - 1}))"
            place = self._over("min", np.dtype(np.int32), place, lanes, team)
        return [top, f"dl.cast({place}, np.int64) + {first}"]


def accumulator(scopes: Scopes, node: Reduce, is_vector: bool) -> Total:
    return (Place if node.operation.startswith("arg") else Total)(scopes, node, is_vector)
