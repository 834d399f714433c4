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
from dpkernels.random.families import beta, choice, gamma, poisson
from dpkernels.random.numpys import default_rng, rand, randn, random, seed

__all__ = [
    "key", "split", "fold_in",
    "bits", "uniform", "normal", "bernoulli", "randint", "permutation", "categorical",
    "gamma", "beta", "poisson", "choice",
    "default_rng", "seed", "rand", "randn", "random",
]  # fmt: skip
