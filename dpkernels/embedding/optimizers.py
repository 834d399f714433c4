"""The fused optimizers. Each sums a row's gradient over the whole batch, then updates it once."""

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import SupportsFloat

import numpy as np

from dpkernels.embedding.lookup.updates import Update
from dpkernels.plumbing.choices import choice
from dpkernels.runtime import modes
from dpkernels.runtime.programs.numbers import derive, fresh
from dpkernels.runtime.programs.recording import current_recording

_DECAY_MODES = ("none", "l2", "decoupled")  # FBGEMM's 0, 1 and 2


def _checked(label: str, given: SupportsFloat) -> float:
    if not 0 <= (value := float(given)) < math.inf:
        raise ValueError(f"{label} must be finite and not negative, got {value}")
    return value


def _non_negative(owner: object, name: str) -> float:
    return derive(_checked, f"{type(owner).__name__}: {name}", getattr(owner, name))


def _share(label: str, beta: SupportsFloat) -> float:
    if not 0 <= (value := float(beta)) < 1:
        raise ValueError(f"{label} must be at least 0 and below 1, got {value}")
    return 1 - value


class _Settings:
    _rule: str

    def __setattr__(self, name: str, value: object) -> None:
        if recording := current_recording():
            recording.assigned.add(id(self))
        super().__setattr__(name, value)

    def __post_init__(self) -> None:
        self._update()

    def _update(self) -> Update:
        raise NotImplementedError

    def _update_now(self) -> Update:
        with modes.changed(recording=None):  # a setting may be a 0-d array, to be read
            return self._update()

    def _live_update(self) -> Update:
        """A compiled step reads the settings at each call, unless it sets them itself."""
        recording = current_recording()
        if recording is None or id(self) in recording.assigned:
            return self._update()
        update = fresh(self._update_now)
        numbers = (derive(operator.itemgetter(n), update) for n in range(1, len(Update._fields)))
        return Update(self._rule, *numbers)


@dataclass
class SGD(_Settings):
    """Gradient descent: w -= lr * G, where G is a row's gradient over the whole batch."""

    _rule = "sgd"
    lr: float = 0.01

    def _update(self) -> Update:
        return Update(self._rule, _non_negative(self, "lr"))


@dataclass
class RowwiseAdagrad(_Settings):
    """Adagrad with one moment m for a row, where G is the row's gradient over the whole batch:
    `m += mean(H**2); a = lr / (sqrt(m) + eps); w = k * w - a * G`.

    By `weight_decay_mode`: "none" has H = G and k = 1; "l2" has H = G + weight_decay * w and
    k = 1 - a * weight_decay; "decoupled" has H = G and k = 1 - lr * weight_decay.
    """

    _rule = "rowwise"
    lr: float = 0.01
    eps: float = 1e-8
    weight_decay: float = 0.0
    weight_decay_mode: str | int | None = None

    def _update(self) -> Update:
        lr, eps, decay = (_non_negative(self, name) for name in ("lr", "eps", "weight_decay"))
        given = self.weight_decay_mode or "none"
        named = dict(enumerate(_DECAY_MODES)).get(given, given)  # type: ignore[arg-type]
        mode = choice("RowwiseAdagrad", "weight_decay_mode", named, _DECAY_MODES)
        if self.weight_decay_mode is None and decay:
            raise ValueError(
                "RowwiseAdagrad: weight_decay needs weight_decay_mode='l2' or 'decoupled'"
            )
        return Update(self._rule, lr, eps, decay * (mode == "l2"), decay * (mode == "decoupled"))


@dataclass
class Adagrad(_Settings):
    """Adagrad with a moment m for each weight: `m += G**2; w -= lr * G / (sqrt(m) + eps)`."""

    _rule = "adagrad"
    lr: float = 0.01
    eps: float = 1e-8

    def _update(self) -> Update:
        return Update(self._rule, _non_negative(self, "lr"), _non_negative(self, "eps"))


@dataclass
class Adam(_Settings):
    """Adam on the rows that a batch reads: `m = beta1 * m + (1 - beta1) * G`, and v likewise of
    `beta2` and `G**2`.

    At the tables' step t, `w -= lr * (M / (sqrt(V) + eps) + weight_decay * w)`, where
    `M = m / (1 - beta1**t)`, and V follows from v in the same way.
    """

    _rule = "adam"
    lr: float = 0.01
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0

    def _update(self) -> Update:
        lr, eps, decay = (_non_negative(self, name) for name in ("lr", "eps", "weight_decay"))
        shares = (derive(_share, f"Adam: {x}", getattr(self, x)) for x in ("beta1", "beta2"))
        return Update(self._rule, lr, eps, 0.0, decay, *shares)


Optimizer = SGD | RowwiseAdagrad | Adagrad | Adam
BY_NAME = {kind.__name__: kind for kind in (SGD, RowwiseAdagrad, Adagrad, Adam)}


def described(optimizer: Optimizer) -> dict[str, object]:
    """Its name and settings as plain data, whatever kind of number or 0-d array they are."""
    optimizer._update()
    settings: dict[str, object] = {"name": type(optimizer).__name__}
    for name in (field.name for field in fields(optimizer)):
        value = getattr(optimizer, name)
        settings[name] = np.asarray(value).item() if name == "weight_decay_mode" else float(value)
    return settings


def from_description(description: Mapping[str, object]) -> Optimizer:
    settings = dict(description)
    return BY_NAME[str(settings.pop("name"))](**settings)  # type: ignore[arg-type]
