"""An op's optional rules against what they stand in for: a gradient rule, and a loop."""

from typing import Any

import numpy as np

from dpkernels.runtime import arrays
from dpkernels.testing import derivative_checks
from dpkernels.testing.trial import (
    Place,
    Results,
    Trial,
    expect_close,
    named_results,
    tolerance,
    widened,
)
from dpkernels.transforms.batching import vmap
from dpkernels.transforms.forward import jvp

_EXAMPLES = 3


def _alone_and_together(places: list[Place]) -> list[list[Place]]:
    return [[place] for place in places] + [places] * (len(places) > 1)


def _tangents(trial: Trial, along: dict[Place, np.ndarray]) -> Results:
    values = trial.on_device()

    def call(*moving: object) -> dict[str, object]:
        result = trial.op.schema.invoke(trial.op, trial.replaced(values, dict(zip(along, moving))))
        named = named_results(result)
        return {name: named[name] for name in trial.inexact_results}

    directions = [arrays.upload(each, trial.device) for each in along.values()]
    found = jvp(call, [trial.get(values, place) for place in along], directions)[1]
    return {name: widened(each) for name, each in found.items()}


def forward_rule(trial: Trial) -> None:
    """u . (J t) = (J^T u) . t; or finite differences, if there is no gradient rule."""
    if not trial.has_rule("jvp") or not trial.has_derivatives:
        return
    cotangents = trial.random_like(trial.inexact_results)
    pulled = derivative_checks.gradients(trial, cotangents) if trial.differentiable else ()
    gradients = dict(zip(trial.inexact_places, pulled))
    for places in _alone_and_together(trial.inexact_places):
        along = trial.random_like({place: trial.get(trial.values, place) for place in places})
        what = f"the tangent from {' and '.join(map(trial.name_of, places))}"
        tangents = _tangents(trial, along)
        ahead = np.concatenate([(tangents[n] * u).real.ravel() for n, u in cotangents.items()])
        if not gradients:
            derivative_checks.compare(trial, what, ahead, np.ones(()), cotangents, [along])
            continue
        back = np.concatenate([(widened(gradients[p]) * along[p]).real.ravel() for p in along])
        rounding = max(tolerance(each.dtype) for each in (*along.values(), *cotangents.values()))
        scale = sum(float(np.linalg.norm(each)) for each in (ahead, back, *cotangents.values()))
        if abs(ahead.sum() - back.sum()) > rounding * scale:
            raise AssertionError(
                f"{what} is {ahead.sum():.6g} along a random direction, and the gradient rule "
                f"gives {back.sum():.6g}"
            )


def _examples(trial: Trial, place: Place) -> np.ndarray:
    """Real values are shuffled, which keeps them in their domain. Indices must stay as they are."""
    host = trial.get(trial.values, place)
    if host.dtype.kind not in "fc":
        return np.stack([host] * _EXAMPLES)
    shuffled = (
        trial.rng.permutation(host.ravel()).reshape(host.shape) for _ in range(1, _EXAMPLES)
    )
    return np.stack([host, *(each * host.dtype.type(0.9) for each in shuffled)])


def _looped(trial: Trial, batch: dict[Place, np.ndarray]) -> Results:
    examples = [{place: x[n, ...] for place, x in batch.items()} for n in range(_EXAMPLES)]
    runs = [trial.call(trial.on_device(values=trial.replaced(trial.values, x))) for x in examples]
    return {name: np.stack([run[name] for run in runs]) for name in runs[0]}


def _mapped(trial: Trial, batch: dict[Place, np.ndarray]) -> Results:
    values = trial.on_device(values=trial.replaced(trial.values, batch))

    def call(*examples: object) -> Any:
        return trial.op.schema.invoke(trial.op, trial.replaced(values, dict(zip(batch, examples))))

    return trial.collect(vmap(call)(*(trial.get(values, place) for place in batch)), values)


def batch_rule(trial: Trial) -> None:
    if not trial.has_rule("batch"):
        return
    written = [place for place in trial.places if place[0] in trial.op.schema.mutated]
    for places in _alone_and_together(trial.places):
        batch = {place: _examples(trial, place) for place in [*places, *written]}
        try:
            wanted = _looped(trial, batch)
        except ValueError:  # the op refuses other values
            batch = {place: np.stack([each[0]] * _EXAMPLES) for place, each in batch.items()}
            wanted = _looped(trial, batch)
        names = " and ".join(map(trial.name_of, places))
        expect_close(f"a loop over {names}", _mapped(trial, batch), wanted)
