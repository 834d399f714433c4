"""One set of arguments for `opcheck`, kept on the host and copied for every call."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from dpkernels.core.op import CompositeOp, Op
from dpkernels.core.schema import Place
from dpkernels.plumbing.trees import leaves
from dpkernels.runtime import arrays, devices
from dpkernels.runtime.geometry import Array

Results = dict[str, np.ndarray]
TOLERANCES = {2: 4e-3, 4: 1e-4, 8: 1e-10}  # by bytes per real number, against the largest value


def tolerance(dtype: np.dtype) -> float:
    return TOLERANCES[np.finfo(dtype).dtype.itemsize] if dtype.kind in "fc" else 0.0


def widened(x: Array) -> np.ndarray:
    """On the host, in double precision."""
    host = arrays.asnumpy(x)
    return host.astype(np.result_type(host.dtype, np.float64))


def named_results(result: object) -> dict[str, Array]:
    return {f"result {n}": each for n, each in enumerate(leaves(result)) if each is not None}


class Trial:
    def __init__(self, op: Op, values: list[Any]) -> None:
        self.op, self.rng = op, np.random.default_rng(0)
        candidates: list[Place] = []
        for position in op.schema.array_positions:
            members = values[position]
            is_list = isinstance(members, (list, tuple))
            candidates += [(position, n) for n in (range(len(members)) if is_list else [None])]
        self.places = [place for place in candidates if arrays.is_array(self.get(values, place))]
        given = {place: self.get(values, place) for place in self.places}
        found = [place for place in map(arrays.place_of, given.values()) if place]
        self.device = found[0] if found else devices.default_device()
        copies = {
            place: np.array(arrays.asnumpy(array), self.device.narrowed(array.dtype))
            for place, array in given.items()
        }
        self.values = self.replaced(values, copies)
        self.inexact_places = [place for place, host in copies.items() if host.dtype.kind in "fc"]

    @staticmethod
    def get(values: list[Any], place: Place) -> Any:
        return values[place[0]] if place[1] is None else values[place[0]][place[1]]

    @staticmethod
    def replaced(values: list[Any], changes: dict[Place, Any]) -> list[Any]:
        values = list(values)
        for (position, member), value in changes.items():
            if member is not None:
                value = [value if n == member else old for n, old in enumerate(values[position])]
            values[position] = value
        return values

    def name_of(self, place: Place) -> str:
        return self.op.schema.parameters[place[0]].name + (
            "" if place[1] is None else f"[{place[1]}]"
        )

    def on_device(self, copy: Callable[..., Any] | None = None, values: Any = None) -> list[Any]:
        values, copy = values or self.values, copy or arrays.upload
        return self.replaced(
            values, {p: copy(self.get(values, p), self.device) for p in self.places}
        )

    def collect(self, result: object, values: list[Any]) -> Results:
        named = named_results(result)
        mutated = [place for place in self.places if place[0] in self.op.schema.mutated]
        named.update({self.name_of(place): self.get(values, place) for place in mutated})
        return {name: np.array(arrays.asnumpy(each)) for name, each in named.items()}

    def call(self, values: list[Any]) -> Results:
        return self.collect(self.op.schema.invoke(self.op, values), values)

    def run(self) -> Results:
        return self.call(self.on_device())

    def run_reference(self, values: list[Any]) -> Results:
        assert self.op.reference is not None
        values = self.replaced(values, {p: self.get(values, p).copy() for p in self.places})
        with np.errstate(all="ignore"):
            return self.collect(self.op.schema.invoke(self.op.reference, values), values)

    @functools.cached_property
    def inexact_results(self) -> Results:
        return {name: host for name, host in self.run().items() if host.dtype.kind in "fc"}

    @property
    def has_derivatives(self) -> bool:
        mutates = any(place[0] in self.op.schema.mutated for place in self.places)
        return bool(self.inexact_places and not mutates and self.inexact_results)

    def has_rule(self, name: str) -> bool:
        return getattr(self.op.rules, name) is not None or isinstance(self.op, CompositeOp)

    @property
    def differentiable(self) -> bool:
        return self.has_rule("vjp") and self.has_derivatives

    def random_like(self, models: dict[Any, np.ndarray]) -> dict[Any, np.ndarray]:
        def drawn(model: np.ndarray) -> np.ndarray:
            values = self.rng.standard_normal(model.shape)
            if model.dtype.kind == "c":
                return np.asarray(values + 1j * self.rng.standard_normal(model.shape), model.dtype)
            return np.asarray(values, model.dtype)

        return {key: drawn(model) for key, model in models.items()}


def _first(mask: np.ndarray) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(np.argmax(mask), mask.shape)))


def expect_identical(what: str, first: np.ndarray, second: np.ndarray) -> None:
    if first.shape != second.shape:
        raise AssertionError(f"{what}: the shapes are {first.shape} and {second.shape}")
    differ = (first != second) & ((first == first) | (second == second))
    if differ.any():
        at = _first(differ)
        raise AssertionError(f"{what}: element {at} is {first[at]}, then {second[at]}")


def expect_close(source: str, got: Results, wanted: Results) -> None:
    if got.keys() != wanted.keys():
        raise AssertionError(f"the op gives {list(got)}, and {source} {list(wanted)}")
    for name, values in got.items():
        expected = wanted[name]
        if values.shape != expected.shape:
            raise AssertionError(f"{name} has shape {values.shape}, and {source} {expected.shape}")
        scale = np.abs(expected[np.isfinite(expected)].astype(complex)).max(initial=0)
        allowed = tolerance(values.dtype)
        close = values == expected
        if allowed:
            close = np.isclose(values, expected, allowed, allowed * scale, equal_nan=True)
        if not close.all():
            at = _first(~np.asarray(close))
            raise AssertionError(
                f"{name} is {values[at]} at {at}, and {source} is {expected[at]} "
                f"({np.size(close) - np.sum(close)} of {np.size(close)} elements differ)"
            )
