"""The loop of a fit. Each step follows from the state before it and from its number alone."""

import functools
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

import dpkernels as dk
from dpkernels import Array
from dpkernels.atomistic.potential import Params, Potential
from dpkernels.atomistic.training.objective import Objective
from dpkernels.atomistic.training.state import State
from dpkernels.extending import compiled

_LONGEST_GRADIENT = 10.0
_SECONDS_BETWEEN_SAVES = 60


class DivergenceError(FloatingPointError):
    """A fit's loss is not finite. `model` has the last weights whose loss was."""

    model: Potential


class Schedule(NamedTuple):
    steps: int
    batch_size: int
    seed: int
    rate: Callable[[int], float]
    ema_decay: float
    report_every: int


@functools.lru_cache(2)
def _epoch(seed: int, number: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, number]).permutation(count)


def _optimizer(rate: float) -> dk.optim.GradientTransformation:
    return dk.optim.chain(dk.optim.clip_by_global_norm(_LONGEST_GRADIENT), dk.optim.adam(rate))


def _updated(
    params: Params, state: object, average: Params, loss: Array, gradient: Params, rate: float,
    decay: float,
) -> tuple[Params, object, Params, Array]:  # fmt: skip
    """And the loss, which is NaN unless the gradient is finite too."""
    updates, state = _optimizer(rate).update(gradient, state, params)
    params = dk.optim.apply_updates(params, updates)
    average = dk.tree_map(lambda old, new: new + decay * (old - new), average, params)
    return (
        params,
        state,
        average,
        dk.where(dk.isfinite(dk.optim.global_norm(gradient)), loss, np.nan),
    )


class Run:
    def __init__(
        self,
        objective: Objective,
        frozen: Params,
        schedule: Schedule,
        keep: Callable[[State], None],
    ) -> None:
        """`keep` writes the checkpoint and the plot."""
        self._objective, self._frozen, self._schedule, self._keep = (
            objective,
            frozen,
            schedule,
            keep,
        )
        self._updated = compiled(_updated, ())

    def _chosen(self, step: int) -> list[int]:
        size, count = self._schedule.batch_size, len(self._objective.training)
        turns = range(step * size, (step + 1) * size)
        return [_epoch(self._schedule.seed, n // count, count)[n % count] for n in turns]

    def _reported(self, state: State, row: dict[str, float]) -> State:
        """The average is what is validated, and kept if it is the best so far."""
        best, objective = state.average, self._objective
        if objective.validation:
            row |= objective.errors({**self._frozen, **best}, objective.validation)._asdict()
            losses = [each["loss"] for each in state.history if math.isfinite(each["loss"])]
            best = best if row["loss"] < min(losses, default=math.inf) else state.best
        return state._replace(best=best, history=(*state.history, {"step": state.done, **row}))

    def first_state(self, trained: Params) -> State:
        return self._reported(
            State(0, trained, _optimizer(0).init(trained), trained, trained, (), 0), {}
        )

    def model_of(self, state: State) -> Potential:
        params = state.best if self._objective.validation else state.average
        model = self._objective.model_with({**self._frozen, **params})
        model.history = list(state.history)
        return model

    def _diverged(self, good: State, step: int) -> DivergenceError:
        self._keep(good)
        origins = [self._objective.training[n].example.origin for n in self._chosen(step)]
        error = DivergenceError(
            f"fit: the loss is not finite at step {step + 1}. Lower the learning rate, or check "
            f"that step's examples: {'; '.join(origins[:8])}. The error's `model`, and any "
            f"checkpoint, hold the state after step {good.done}"
        )
        error.model = self.model_of(good)
        return error

    def until(self, state: State, end: int, bar: tqdm) -> State:
        objective, schedule, good, saved = self._objective, self._schedule, state, time.monotonic()
        packs = objective.packs_for(self._chosen(state.done))
        try:
            while (step := state.done) < end:
                found = objective.gradient(state.params, self._frozen, packs)
                decay = min(schedule.ema_decay, (1 + step) / (10 + step))
                params, moments, average, checked = self._updated(
                    *state[1:4], *found, schedule.rate(step), decay
                )
                packs = objective.packs_for(self._chosen(step + 1))  # while the device is at work
                if not math.isfinite(loss := float(dk.asnumpy(checked))):
                    raise self._diverged(good, step)
                after = State(step + 1, params, moments, average, *state[4:6], state.recent + loss)
                since = after.done - int(after.history[-1]["step"])
                if reports := since == schedule.report_every or after.done == schedule.steps:
                    row = {"training loss": after.recent / since}
                    after = self._reported(after._replace(recent=0), row)
                    bar.set_postfix({x: y for x, y in after.history[-1].items() if "loss" in x})
                good, state = state, after
                bar.update()
                if reports or time.monotonic() > saved + _SECONDS_BETWEEN_SAVES:
                    self._keep(state)
                    saved = time.monotonic()
        except KeyboardInterrupt:
            self._keep(state)
            raise
        if not math.isfinite(
            float(dk.asnumpy(objective.gradient(state.params, self._frozen, packs)[0]))
        ):
            raise self._diverged(good, state.done)
        self._keep(state)
        return state
