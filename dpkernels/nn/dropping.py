"""Dropout."""

from dpkernels import random
from dpkernels.core.placement import placed
from dpkernels.functions.elementwise.catalogue import where
from dpkernels.functions.elementwise.op import fixed
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import derive


def _kept_share(rate: float) -> float:
    if not 0 <= rate <= 1:
        raise ValueError(f"dropout: rate must be from 0 to 1, got {rate}")
    return 1 - float(rate)


_dropped = fixed(
    lambda x, unit, kept: where(unit < kept, x / where(kept == 0, 1.0, kept), 0), "dropout"
)


@placed("key", "x")
def dropout(key: Array, x: Array, rate: float) -> Array:
    """Each element is 0 with the probability `rate`, and else scaled so that its mean stays."""
    return _dropped(x, random.uniform(key, x.shape), derive(_kept_share, rate))
