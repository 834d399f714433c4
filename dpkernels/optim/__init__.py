"""Optimizers and schedules, as Optax's."""

from dpkernels.optim.optimizers import (
    AdamState,
    GradientTransformation,
    SGDState,
    adam,
    adamw,
    apply_updates,
    chain,
    clip_by_global_norm,
    global_norm,
    sgd,
)
from dpkernels.optim.schedules import (
    constant_schedule,
    cosine_decay_schedule,
    exponential_decay,
    linear_schedule,
    warmup_cosine_decay_schedule,
)

__all__ = [
    "GradientTransformation", "AdamState", "SGDState",
    "sgd", "adam", "adamw", "clip_by_global_norm", "chain", "apply_updates", "global_norm",
    "constant_schedule", "linear_schedule", "cosine_decay_schedule",
    "warmup_cosine_decay_schedule", "exponential_decay",
]  # fmt: skip
