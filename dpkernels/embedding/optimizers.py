"""The fused optimizers. Each sums a row's gradient over the whole batch, then updates it once."""

import math
from dataclasses import dataclass, fields

import numpy as np

from dpkernels.embedding.lookup.backward import Update
from dpkernels.plumbing.choices import choice

_DECAY_MODES = ("none", "l2", "decoupled")  # FBGEMM's 0, 1 and 2


def _non_negative(owner: object, name: str) -> float:
    value = float(getattr(owner, name))
    if not 0 <= value < math.inf:
        raise ValueError(
            f"{type(owner).__name__}: {name} must be finite and not negative, got {value}"
        )
    return value


@dataclass
class SGD:
    """w -= lr * G."""

    lr: float = 0.01

    def __post_init__(self) -> None:
        self._update()

    def _update(self) -> Update:
        return Update("sgd", _non_negative(self, "lr"))


@dataclass
class RowwiseAdagrad:
    """m += mean(H**2); a = lr / (sqrt(m) + eps); w = k * w - a * G, with one m per row.

    By `weight_decay_mode`: "none" has H = G and k = 1; "l2" has H = G + weight_decay * w and
    k = 1 - a * weight_decay; "decoupled" has H = G and k = 1 - lr * weight_decay.
    """

    lr: float = 0.01
    eps: float = 1e-8
    weight_decay: float = 0.0
    weight_decay_mode: str | int | None = None

    def __post_init__(self) -> None:
        self._update()

    def _update(self) -> Update:
        lr, eps, decay = (_non_negative(self, name) for name in ("lr", "eps", "weight_decay"))
        given = self.weight_decay_mode or "none"
        named = dict(enumerate(_DECAY_MODES)).get(given, given)  # type: ignore[arg-type]
        mode = choice("RowwiseAdagrad", "weight_decay_mode", named, _DECAY_MODES)
        if decay and self.weight_decay_mode is None:
            raise ValueError(
                "RowwiseAdagrad: weight_decay needs weight_decay_mode='l2' or 'decoupled'"
            )
        return Update("adagrad", lr, eps, decay * (mode == "l2"), decay * (mode == "decoupled"))


Optimizer = SGD | RowwiseAdagrad
BY_NAME = {"SGD": SGD, "RowwiseAdagrad": RowwiseAdagrad}


def described(optimizer: Optimizer) -> dict[str, object]:
    """Its name and settings as plain data, whatever kind of number or 0-d array they are."""
    optimizer._update()
    settings: dict[str, object] = {"name": type(optimizer).__name__}
    for name in (field.name for field in fields(optimizer)):
        value = getattr(optimizer, name)
        settings[name] = np.asarray(value).item() if name == "weight_decay_mode" else float(value)
    return settings
