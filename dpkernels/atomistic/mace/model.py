"""The MACE potential (Batatia and others, 2022), composed of the library's public ops."""

from __future__ import annotations

import functools
import math
import os

import numpy as np
from numpy.typing import DTypeLike

import dpkernels as dk
from dpkernels import Array, o3
from dpkernels.atomistic.mace.architecture import Repulsion, Settings, layers_of, parameter_shapes
from dpkernels.atomistic.mace.convert import read_mace
from dpkernels.atomistic.neighbourhood import SILU_GAIN, Neighbourhood
from dpkernels.atomistic.potential import Params, precision
from dpkernels.atomistic.pretrained import Pretrained, of_layer
from dpkernels.atomistic.radial import bessel, polynomial_cutoff
from dpkernels.extending import DeviceLike, Symbol
from dpkernels.plumbing.files import user_path
from dpkernels.plumbing.tensor_files import refusing_damage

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


def _dense(x: Array, matrix: Array) -> Array:
    return dk.matmul(x, dk.divide(matrix, math.sqrt(len(matrix))))


class MACE(Pretrained):
    """A model with several `heads` computes that of `head`, by default the one named Default."""

    _FORMAT, _CHOICE = ("dpkernels.mace", 1), "head"
    _settings: Settings

    def __init__(
        self,
        settings: Settings,
        params: Params,
        device: DeviceLike = None,
        dtype: DTypeLike = "float32",
    ) -> None:
        self._settings, self._layers, self._outputs = settings, layers_of(settings), settings.heads
        self._shapes = parameter_shapes(settings, self._layers)
        usual = [name for name in self.heads if name.lower() == "default" or len(self.heads) == 1]
        self._chosen = next(iter(usual), None)
        self._check(params)
        super().__init__(params, settings.elements, settings.cutoff, device, dtype)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike,
        device: DeviceLike = None,
        dtype: DTypeLike = "float32",
        head: str | None = None,
    ) -> MACE:
        """Open a `.model` file of MACE's authors, or what `save` wrote."""
        path, place, dtype = user_path(path), dk.device(device), precision(dtype, device)
        settings, params, chosen = cls._read(path, read_mace, Settings)
        with refusing_damage(path):
            model = cls(settings, params, place, dtype)._choosing(chosen)
        return model._choosing(head)

    @property
    def heads(self) -> list[str]:
        return list(self._outputs)

    @property
    def head(self) -> str | None:
        return self._chosen

    @property
    def reference_energies(self) -> np.ndarray:  # type: ignore[override]
        return np.array(self._settings.reference_energies[self._output])

    def _constant(self, values: object) -> Array:
        return dk.asarray(np.array(values), self.dtype, self.device)

    def _pair_energies(self, edges: Neighbourhood, repulsion: Repulsion) -> Array:
        numbers = np.array(self._settings.elements, float)
        screening = numbers ** repulsion["exponent"] / (repulsion["length"] * _BOHR)
        return _repulsion(
            edges.lengths,
            dk.multiply(*edges.at_ends(self._constant(numbers))),
            dk.add(*edges.at_ends(self._constant(screening))),
            dk.add(*edges.at_ends(self._constant(repulsion["radii"]))),
            repulsion["envelope_power"],
            *repulsion["coefficients"],
        )

    def site_energies(self, params: Params, edges: Neighbourhood) -> Array:
        settings, species, head = self._settings, edges.species, self._output
        agnesi = settings.agnesi

        def radial(r: Array, radii: Array | None = None) -> Array:
            t = _agnesi(r, radii, agnesi["a"], agnesi["p"], agnesi["q"]) if agnesi else r
            envelope = (settings.basis_scale, settings.cutoff, settings.envelope_power)
            return _enveloped(t, r, params["frequencies"], *envelope)

        basis = edges.radial_basis(radial, self._constant(agnesi["radii"]) if agnesi else None)
        degrees = [ir.l for _, ir in o3.Irreps(settings.harmonics)]
        harmonics = o3.spherical_harmonics(degrees, edges.vectors, True, "component")
        x = dk.divide(dk.take(params["embedding"], species, 0), math.sqrt(len(settings.elements)))
        terms = (
            [edges.sum(self._pair_energies(edges, settings.repulsion))]
            if settings.repulsion
            else []
        )
        for number, (layer, interaction) in enumerate(zip(self._layers, settings.interactions)):
            own, neighbours = of_layer(params, number), interaction["neighbours"]
            network = [own[f"radial{n}"] for n in range(len(interaction["radial_widths"]) + 1)]
            sent = layer.before(x, own["before"])
            received = edges.convolve(
                layer.product, sent, harmonics, basis, network, 1 / (neighbours or 1)
            )
            received = layer.after(received, own["after"])
            if neighbours is None:
                density = dk.tanh(dk.square(_dense(basis.values, own["density"])))
                received = dk.divide(received, dk.add(edges.sum(density), 1))
            if not interaction["residual"]:
                received = layer.skip(received, own["skip"], species)
            components = dk.reshape(received, (len(received), -1, layer.channels))
            made = layer.mixing(
                layer.contraction(components, own["contraction"], species), own["mixing"]
            )
            x = (
                dk.add(made, layer.skip(x, own["skip"], species))
                if interaction["residual"]
                else made
            )
            if interaction["readout"] is not None:
                scalars = x[:, : layer.channels]
                if interaction["readout"]:
                    scalars = dk.multiply(dk.silu(_dense(scalars, own["hidden"][head])), SILU_GAIN)
                terms.append(_dense(scalars, own["readout"][head]))
        shifts = dk.take(params["shift"][head], species)
        total = dk.reshape(functools.reduce(dk.add, terms), -1)
        return dk.muladd(total, params["scale"][head], shifts)
