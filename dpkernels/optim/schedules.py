"""Learning rates as functions of the number of earlier steps. The calls are Optax's."""

import functools
import math
from collections.abc import Callable

from dpkernels.functions.elementwise.catalogue import (
    Operand,
    clip,
    cos,
    floor,
    maximum,
    minimum,
    where,
)
from dpkernels.functions.elementwise.op import parametrised
from dpkernels.language.expression import Expression, Symbol
from dpkernels.runtime.geometry import Array

Schedule = Callable[[Array], Operand]


def _evaluated(op: Callable[..., Operand], numbers: tuple, count: Array) -> Operand:
    return op(count, *numbers)


def _fused(function: Callable[[Symbol], Symbol]) -> Schedule:
    expression = Expression.trace(lambda count: function(count.astype("float32")), 1)
    return functools.partial(_evaluated, *parametrised("schedule", expression, ["count"]))


def constant_schedule(value: float) -> Schedule:
    """The same rate at every step."""
    return lambda count: value


def _line(count: Symbol, first: float, last: float, steps: int) -> Symbol:
    return last + (first - last) * (1 - clip(count, 0, steps) / steps)


def linear_schedule(
    init_value: float, end_value: float, transition_steps: int, transition_begin: int = 0
) -> Schedule:
    """A line from one rate to the other, and flat before and after it."""
    if transition_steps <= 0:
        return constant_schedule(init_value)
    begin = max(transition_begin, 0)
    return _fused(lambda count: _line(count - begin, init_value, end_value, transition_steps))


def _cosine(count: Symbol, first: float, last: float, steps: int, exponent: float) -> Symbol:
    if steps <= 0:
        raise ValueError(f"a cosine decay needs a positive number of steps, got {steps}")
    return (
        last
        + (first - last) * (0.5 + 0.5 * cos(math.pi * (minimum(count, steps) / steps))) ** exponent
    )


def cosine_decay_schedule(
    init_value: float, decay_steps: int, alpha: float = 0.0, exponent: float = 1.0
) -> Schedule:
    """Half a cosine, from `init_value` down to `alpha` times that."""
    return _fused(lambda n: _cosine(n, init_value, alpha * init_value, decay_steps, exponent))


def warmup_cosine_decay_schedule(
    init_value: float,
    peak_value: float,
    warmup_steps: int,
    decay_steps: int,
    end_value: float = 0.0,
    exponent: float = 1.0,
) -> Schedule:
    """A linear warm-up, and then half a cosine. `decay_steps` includes the warm-up."""

    def rate(count: Symbol) -> Symbol:
        falling = _cosine(
            count - warmup_steps, peak_value, end_value, decay_steps - warmup_steps, exponent
        )
        rising = _line(count, init_value, peak_value, max(warmup_steps, 1))
        return where(count < warmup_steps, rising, falling)

    return _fused(rate)


def exponential_decay(
    init_value: float,
    transition_steps: int,
    decay_rate: float,
    transition_begin: int = 0,
    staircase: bool = False,
    end_value: float | None = None,
) -> Schedule:
    """Multiplies by `decay_rate` every `transition_steps`, until it reaches `end_value`."""
    if transition_steps <= 0 or not decay_rate:
        return constant_schedule(init_value)

    def rate(count: Symbol) -> Symbol:
        periods = maximum(count - max(transition_begin, 0), 0) / transition_steps
        decayed = init_value * decay_rate ** (floor(periods) if staircase else periods)
        bounded = maximum if decay_rate < 1 else minimum
        return decayed if end_value is None else bounded(decayed, end_value)

    return _fused(rate)
