"""Random numbers from explicit keys, the same on every device."""

from dpkernels.random.distributions import (
    bernoulli,
    bits,
    categorical,
    fold_in,
    key,
    normal,
    permutation,
    randint,
    split,
    uniform,
)

__all__ = [
    "key", "split", "fold_in",
    "bits", "uniform", "normal", "bernoulli", "randint", "permutation", "categorical",
]  # fmt: skip
