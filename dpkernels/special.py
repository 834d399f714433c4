"""Special functions under SciPy's names. `scipy.special` calls these for our arrays."""

import math

from dpkernels.functions.elementwise.catalogue import (
    digamma,
    erf,
    erfc,
    erfinv,
    exp,
    gammaln,
    log,
    log1p,
    sigmoid,
    where,
)
from dpkernels.functions.elementwise.op import fixed
from dpkernels.functions.softmax import log_softmax, logsumexp, softmax
from dpkernels.language.expression import Symbol, apply
from dpkernels.language.special import normal_distribution

__all__ = [
    "erf", "erfc", "erfinv", "gammaln", "digamma", "psi", "ndtr", "expit", "logit",
    "entr", "xlogy", "softmax", "log_softmax", "logsumexp",
]  # fmt: skip

psi, expit = digamma, sigmoid


@fixed
def ndtr(x: Symbol) -> Symbol:
    """The normal distribution function."""
    return normal_distribution(apply, apply("_promoted", x, exp(x)))


@fixed
def logit(p: Symbol) -> Symbol:
    """The inverse of `expit`."""
    is_central = abs(p - 0.5) < 0.2
    excess = where(is_central, 2 * p - 1, 0)
    return where(is_central, log1p(excess) - log1p(-excess), log(p / (1 - p)))


@fixed
def xlogy(x: Symbol, y: Symbol) -> Symbol:
    """x * log(y), and 0 where x is."""
    return x * log(where(((y <= 0) | (y == math.inf)) & (x == 0), 1, y))


@fixed
def entr(x: Symbol) -> Symbol:
    """-x * log(x); 0 at 0, and -inf below."""
    return where(x < 0, -math.inf, -xlogy(x, abs(x)))
