"""Gradient rules against finite differences, along random directions with random cotangents.

The differences are taken of the reference in float64, or of the op itself if it has none.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dpkernels.runtime import arrays
from dpkernels.testing.trial import Place, Results, Trial, named_results, tolerance, widened
from dpkernels.transforms.reverse import vjp

Direction = dict[Place, np.ndarray]
# A step that straddles a kink, or drowns in rounding, proves nothing: one agreeing step suffices.
_STEPS = (1e-4, 1e-2, 1e-3, 1e-5, 1e-6, 5e-2)


def _pullback(trial: Trial) -> tuple[Callable[..., Any], list[Any]]:
    """A function from (real arguments, cotangents) to gradients, and those arguments."""
    values = trial.on_device()

    def forward(*reals: Any) -> dict[str, Any]:
        result = trial.op.schema.invoke(
            trial.op, trial.replaced(values, dict(zip(trial.inexact_places, reals)))
        )
        return {
            name: x for name, x in named_results(result).items() if name in trial.inexact_results
        }

    def backward(reals: list[Any], cotangents: dict[str, Any]) -> tuple:
        return vjp(forward, *reals)[1](cotangents)

    return backward, [trial.get(values, place) for place in trial.inexact_places]


def _uploaded(trial: Trial, hosts: Results) -> dict[str, Any]:
    return {name: arrays.upload(host, trial.device) for name, host in hosts.items()}


def gradients(trial: Trial, cotangents: Results) -> tuple:
    backward, reals = _pullback(trial)
    return backward(reals, _uploaded(trial, cotangents))


def _difference(
    trial: Trial, cotangents: Results, directions: Sequence[Direction], step: float
) -> tuple[float, float]:
    """The mixed central difference of sum(cotangent * result), once along each direction, and how
    far the rounding of the results may have moved it."""
    totals: dict[str, Any] = dict.fromkeys(cotangents, 0.0)
    noise = 0.0
    for signs in itertools.product((1, -1), repeat=len(directions)):
        moved = {p: widened(trial.get(trial.values, p)) for p in trial.inexact_places}
        for sign, direction in zip(signs, directions):
            for place, along in direction.items():
                moved[place] += sign * step * widened(along)
        if trial.op.reference is not None:
            results = trial.run_reference(trial.replaced(trial.values, moved))
        else:
            narrowed = {
                p: host.astype(trial.get(trial.values, p).dtype) for p, host in moved.items()
            }
            results = trial.call(trial.on_device(values=trial.replaced(trial.values, narrowed)))
        for name in totals:
            finite = np.where(np.isfinite(trial.inexact_results[name]), results[name], 0)
            totals[name] = totals[name] + math.prod(signs) * widened(finite)
            if finite.dtype.kind in "fc":
                noise += float(np.finfo(finite.dtype).eps) * _size(finite)
    weighted = sum(float(np.sum(totals[name] * cotangents[name]).real) for name in totals)
    return weighted / (2 * step) ** len(directions), noise / (2 * step) ** len(directions)


def _size(values: np.ndarray) -> float:
    return float(np.linalg.norm(np.nan_to_num(widened(values), posinf=0, neginf=0).ravel()))


def compare(
    trial: Trial,
    what: str,
    got: Any,
    along: np.ndarray,
    cotangents: Results,
    path: list[Direction],
    slopes: float = 0.0,
) -> None:
    """`slopes` is the size of the terms that make up the results, which may cancel in them."""
    terms = (widened(got) * along).real
    involved = [*cotangents.values(), *(trial.get(trial.values, p) for p in trial.inexact_places)]
    rounding = max(tolerance(host.dtype) for host in involved)
    relative = max(10 * rounding, 1e-4) * (1 if trial.op.reference else 10)
    size = math.hypot(*map(_size, trial.inexact_results.values()))
    allowed = relative * (_size(terms) + 1e-3 * (size + slopes))
    coarsest = 0.0 if trial.op.reference else max(np.finfo(host.dtype).eps for host in involved)
    estimates = []
    for step in _STEPS:
        estimate, noise = _difference(trial, cotangents, path, step)
        noise += float(coarsest) * slopes / step ** len(path)
        estimates.append(estimate)
        # Only the longest step is allowed its noise: at a shorter one, that would excuse anything.
        if abs(estimate - terms.sum()) <= allowed + 2 * noise * (step == max(_STEPS)):
            return
    raise AssertionError(
        f"{what} is {terms.sum():.6g} along a random direction, and finite differences give "
        f"{np.median(estimates):.6g}"
    )


def _directions(trial: Trial) -> Direction:
    return trial.random_like(
        {place: trial.get(trial.values, place) for place in trial.inexact_places}
    )


def _slopes(trial: Trial, found: Sequence[Any]) -> float:
    moved = (np.abs(trial.get(trial.values, place)) + max(_STEPS) for place in trial.inexact_places)
    return math.hypot(*(_size(widened(each) * x) for each, x in zip(found, moved)))


def first_derivative(trial: Trial) -> None:
    if not trial.differentiable:
        return
    cotangents = trial.random_like(trial.inexact_results)
    found = gradients(trial, cotangents)
    for (place, along), gradient in zip(_directions(trial).items(), found):
        what = f"the derivative with respect to {trial.name_of(place)}"
        compare(trial, what, gradient, along, cotangents, [{place: along}], _slopes(trial, found))


def second_derivative(trial: Trial) -> None:
    if not trial.differentiable or trial.op.rules.updates:
        return
    cotangents, first = trial.random_like(trial.inexact_results), _directions(trial)
    backward, reals = _pullback(trial)
    found, pullback = vjp(backward, reals, _uploaded(trial, cotangents))
    (by_argument, by_cotangent), slopes = pullback(tuple(first.values())), _slopes(trial, found)
    for (place, along), gradient in zip(_directions(trial).items(), by_argument):
        what = f"the second derivative with respect to {trial.name_of(place)}"
        compare(trial, what, gradient, along, cotangents, [first, {place: along}], slopes)
    for name, along in trial.random_like(cotangents).items():
        what = f"the gradient's derivative with respect to the cotangent of {name}"
        compare(trial, what, by_cotangent[name], along, {name: along}, [first], slopes)
