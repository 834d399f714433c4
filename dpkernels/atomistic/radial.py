"""Functions of a distance. Each is one fused kernel, and broadcasts."""

import dpkernels as dk
from dpkernels.extending import Symbol


@dk.fuse
def bessel(r: Symbol, frequencies: Symbol) -> Symbol:
    """The radial basis sin(frequencies * r) / r, without a normalising factor."""
    return dk.sin(frequencies * r) / r


@dk.fuse
def polynomial_cutoff(r: Symbol, cutoff: Symbol, p: int) -> Symbol:
    """An envelope that falls from 1 to 0 at the cutoff, where two derivatives vanish too."""
    t = dk.minimum(r / cutoff, 1)
    return 1 - t**p * ((p + 1) * (p + 2) / 2 - p * (p + 2) * t + p * (p + 1) / 2 * t**2)


@dk.fuse
def xplor_cutoff(r: Symbol, start: float, cutoff: float) -> Symbol:
    """An envelope that is 1 up to `start`, and 0 from the cutoff on.

    Its second derivative jumps at `start`.
    """
    outer, inner, squared = cutoff**2, start**2, dk.minimum(r, cutoff) ** 2
    falling = (outer - squared) ** 2 * (outer + 2 * squared - 3 * inner) / (outer - inner) ** 3
    return dk.where(r < start, 1, falling)
