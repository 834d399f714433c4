"""A scalar with Python's operators, each of which emits its instruction."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dpkernels.compiler.lowering import arithmetic
from dpkernels.compiler.lowering.emitter import Emitter, Value

_OF_REALS: dict[str, Callable[..., Value]] = {
    "maximum": functools.partial(arithmetic.extreme, ">"),
    "minimum": functools.partial(arithmetic.extreme, "<"),
    **{each.__name__: each for each in (arithmetic.isnan, arithmetic.isinf, arithmetic.isfinite)},
    **{name: functools.partial(arithmetic.math_function, name) for name in arithmetic.OPENCL_MATH},
}


class Limits(NamedTuple):
    bits: int
    tiny: float
    max: float


def _operator(rule: Callable[..., Value], name: str, swaps: bool = False) -> Callable[..., Real]:
    def apply(x: Real, other: Real | float) -> Real:
        pair = x.value, x.lifted(other)
        return Real(x.e, rule(name, x.e, *(pair[::-1] if swaps else pair)))

    return apply


class Real:
    """Or a truth value. `x.exp()` and `y.atan2(x)` are math's functions."""

    def __init__(self, e: Emitter, value: Value) -> None:
        self.e, self.value = e, value

    @property
    def limits(self) -> Limits:
        found = np.finfo(f"f{self.value.dtype.bitwidth // 8}")
        return Limits(found.bits, float(found.tiny), float(found.max))

    def constant(self, number: float) -> Real:
        return Real(self.e, self.e.constant(float(number), self.value.dtype))

    def lifted(self, other: Real | float) -> Value:
        return (other if isinstance(other, Real) else self.constant(other)).value

    def __getattr__(self, name: str) -> Callable[..., Real]:
        return lambda *more: Real(
            self.e, _OF_REALS[name](self.e, *(x.value for x in (self, *more)))
        )

    def __neg__(self) -> Real:
        return Real(self.e, arithmetic.neg(self.e, self.value))

    def __invert__(self) -> Real:
        return Real(self.e, arithmetic.invert(self.e, self.value))

    def __abs__(self) -> Real:
        return self.fabs()

    __add__ = __radd__ = _operator(arithmetic.binary, "add")
    __mul__ = __rmul__ = _operator(arithmetic.binary, "mul")
    __sub__, __rsub__ = (_operator(arithmetic.binary, "sub", swaps) for swaps in (False, True))
    __truediv__ = _operator(arithmetic.binary, "truediv")
    __and__, __or__, __xor__ = (_operator(arithmetic.binary, x) for x in ("and", "or", "xor"))
    __lt__, __gt__ = (_operator(arithmetic.compare, sign) for sign in "<>")
    __eq__: Callable[..., Real] = _operator(arithmetic.compare, "==")  # type: ignore[assignment]
    __ne__: Callable[..., Real] = _operator(arithmetic.compare, "!=")  # type: ignore[assignment]


def where(condition: Real, a: Real | float, b: Real | float) -> Real:
    model = a if isinstance(a, Real) else b
    assert isinstance(model, Real)
    e = condition.e
    return Real(e, arithmetic.where(e, condition.value, model.lifted(a), model.lifted(b)))
