"""MACE's functions of an edge's length: its basis, and the repulsion at short range."""

import numpy as np

import dpkernels as dk
from dpkernels import Array
from dpkernels.atomistic.mace.architecture import Repulsion, Settings
from dpkernels.atomistic.neighbourhood import Neighbourhood
from dpkernels.atomistic.radial import bessel, polynomial_cutoff
from dpkernels.extending import Symbol

_COULOMB, _BOHR = 14.3996, 0.529  # in eV and angstroms, as MACE rounds them
_SCREENING_RATES = (3.2, 0.9423, 0.4028, 0.2016)


@dk.fuse
def _agnesi(r: Symbol, radii: Symbol, a: float, p: float, q: float) -> Symbol:
    """a x**q / (1 + x**(q - p)), arranged so that nothing overflows as x = r / r0 falls."""
    logarithm = dk.log(2 * r / radii)
    return 1 / (1 + a * dk.exp(p * logarithm) / (1 + dk.exp((p - q) * logarithm)))


@dk.fuse
def _enveloped(
    t: Symbol, r: Symbol, frequencies: Symbol, scale: float, cutoff: float, p: int
) -> Symbol:
    return scale * bessel(t, frequencies) * polynomial_cutoff(r, cutoff, p)


@dk.fuse
def _repulsion(
    r: Symbol, charges: Symbol, screening: Symbol, reach: Symbol, p: int, *coefficients: float
) -> Symbol:
    shares = (c * dk.exp(-rate * r * screening) for c, rate in zip(coefficients, _SCREENING_RATES))
    return _COULOMB / 2 * charges / r * sum(shares) * polynomial_cutoff(r, reach, p)


def _constant(values: object, like: Array) -> Array:
    return dk.asarray(np.array(values), like.dtype, dk.device_of(like))


class Radial:
    def __init__(self, settings: Settings, frequencies: Array, edges: Neighbourhood) -> None:
        self._settings, self._frequencies = settings, frequencies
        self.radii = settings.agnesi and _constant(settings.agnesi["radii"], frequencies)
        self.basis = edges.radial_basis(self.values, self.radii)

    def values(self, r: Array, radii: Array | None = None) -> Array:
        settings, agnesi = self._settings, self._settings.agnesi
        t = _agnesi(r, radii, agnesi["a"], agnesi["p"], agnesi["q"]) if agnesi else r
        if settings.envelope_last:
            return dk.multiply(bessel(t, self._frequencies), settings.basis_scale)
        envelope = (settings.basis_scale, settings.cutoff, settings.envelope_power)
        return _enveloped(t, r, self._frequencies, *envelope)

    def faded(self, x: Array, r: Array) -> Array:
        """A network's result, with the envelope unless the basis had that."""
        if not (settings := self._settings).envelope_last:
            return x
        return dk.multiply(x, polynomial_cutoff(r, settings.cutoff, settings.envelope_power))


def pair_energies(edges: Neighbourhood, elements: list[int], repulsion: Repulsion) -> Array:
    numbers, like = np.array(elements, float), edges.vectors
    screening = numbers ** repulsion["exponent"] / (repulsion["length"] * _BOHR)
    return _repulsion(
        edges.lengths,
        dk.multiply(*edges.at_ends(_constant(numbers, like))),
        dk.add(*edges.at_ends(_constant(screening, like))),
        dk.add(*edges.at_ends(_constant(repulsion["radii"], like))),
        repulsion["envelope_power"],
        *repulsion["coefficients"],
    )
