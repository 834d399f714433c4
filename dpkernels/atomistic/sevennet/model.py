"""The SevenNet potential (Park and others, 2024), composed of the library's public ops."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

import dpkernels as dk
from dpkernels import Array, o3
from dpkernels.atomistic.data.dataset import Example
from dpkernels.atomistic.data.statistics import Statistics
from dpkernels.atomistic.neighbourhood import Neighbourhood
from dpkernels.atomistic.potential import Params, precision
from dpkernels.atomistic.pretrained import Pretrained, of_layer
from dpkernels.atomistic.radial import bessel, polynomial_cutoff, xplor_cutoff
from dpkernels.atomistic.sevennet.architecture import Settings, layers_of, parameter_shapes
from dpkernels.atomistic.sevennet.building import Recipe, first_weights
from dpkernels.atomistic.sevennet.convert import read_sevennet
from dpkernels.atomistic.sevennet.export import sevennet_like
from dpkernels.atomistic.sevennet.names import checkpoint_path
from dpkernels.extending import DeviceLike, Symbol
from dpkernels.plumbing.tensor_files import refusing_damage


@dk.fuse
def _switched_bessel(r: Symbol, frequencies: Symbol, cutoff: float, start: float) -> Symbol:
    return 2 / cutoff * bessel(r, frequencies) * xplor_cutoff(r, start, cutoff)


@dk.fuse
def _polynomial_bessel(r: Symbol, frequencies: Symbol, cutoff: float, p: int) -> Symbol:
    return 2 / cutoff * bessel(r, frequencies) * polynomial_cutoff(r, cutoff, p)


class SevenNet(Pretrained):
    """The SevenNet potential. A multi-fidelity model has several `modalities`, and computes the
    one named by `modal`."""

    _FORMAT, _CHOICE = ("dpkernels.sevennet", 2), "modal"
    _settings: Settings

    def __init__(
        self,
        settings: Settings,
        params: Params,
        device: DeviceLike = None,
        dtype: DTypeLike = "float32",
    ) -> None:
        self._settings, self._layers = settings, layers_of(settings)
        self._shapes, self.kink = parameter_shapes(settings, self._layers), settings.switch_radius
        self._outputs, self._chosen = list(settings.modalities), None
        self._check(params)
        super().__init__(params, settings.elements, settings.cutoff, device, dtype)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if "dtype" not in state:  # pickled before models had one
            SevenNet.__init__(self, self._settings, self.params, self.device)
        super().__setstate__({})

    @classmethod
    def load(  # type: ignore[override]
        cls,
        path: str | os.PathLike,
        device: DeviceLike = None,
        dtype: DTypeLike = "float32",
        modal: str | None = None,
    ) -> SevenNet:
        """Open a checkpoint of SevenNet's authors, by its path or a name such as "7net-0", or what
        `save` wrote."""
        path, place, dtype = checkpoint_path(path), dk.device(device), precision(dtype, device)
        settings, params, chosen = cls._read(path, read_sevennet, Settings)
        with refusing_damage(path):
            model = cls(settings, params, place, dtype)._choosing(chosen)
        return model._from(path)._choosing(modal)

    @classmethod
    def new(
        cls,
        data: Iterable[Example],
        seed: int = 0,
        device: DeviceLike = None,
        dtype: DTypeLike = "float32",
        **settings: object,
    ) -> SevenNet:
        """An untrained model for this training set. The settings have sevenn's names."""
        recipe = Recipe(**settings)  # type: ignore[arg-type]
        statistics = Statistics.of("SevenNet.new", data, recipe.cutoff)
        made = recipe.settings(statistics)
        return cls(made, first_weights(made, statistics, seed), device, dtype)

    def _as_theirs(self, params: dict[str, np.ndarray], like: Path) -> object:
        return sevennet_like(self._settings, params, checkpoint_path(like))

    def _with_references(self, references: np.ndarray, shifts: np.ndarray) -> SevenNet:
        return self._shifted(self._output if self._outputs else slice(None), references + shifts)

    @property
    def modalities(self) -> list[str]:
        return list(self._outputs)

    @property
    def modal(self) -> str | None:
        return self._chosen

    def site_energies(self, params: Params, edges: Neighbourhood) -> Array:
        settings, species, modal = self._settings, edges.species, self._output

        def radial(r: Array) -> Array:
            if settings.switch_radius is None:
                return _polynomial_bessel(
                    r, params["frequencies"], self.cutoff, settings.envelope_power
                )
            return _switched_bessel(r, params["frequencies"], self.cutoff, settings.switch_radius)

        def bias(own: Params, name: str) -> Array | None:
            return own[f"{name}_bias"][modal] if name in settings.biased else None

        basis, degrees = edges.radial_basis(radial), range(settings.edge_degree + 1)
        harmonics = o3.spherical_harmonics(
            degrees, edges.vectors, settings.normalize_harmonics, "component"
        )
        # e3nn keeps weights at unit variance, and divides by the root of the fan-in where they act.
        x = dk.divide(dk.take(params["embedding"], species, 0), math.sqrt(len(settings.elements)))
        if "embedding" in settings.biased:
            x = dk.add(x, bias(params, "embedding"))
        for number, (layer, denominator) in enumerate(zip(self._layers, settings.denominators)):
            own = of_layer(params, number)
            network = [own[f"radial{n}"] for n in range(len(settings.radial_widths) + 1)]
            kept = layer.skip(x, own["skip"], *[species] * isinstance(layer.skip, o3.SpeciesLinear))
            kept = edges.kept(kept) if number else kept
            sent = layer.before(x, own["before"], bias(own, "before"))
            received = edges.convolve(
                layer.product, sent, harmonics, basis, network, 1 / denominator
            )
            x = layer.gate(dk.add(layer.after(received, own["after"], bias(own, "after")), kept))

        first, second = params["readout.0"], params["readout.1"]
        unscaled = dk.divide(dk.matmul(x, dk.matmul(first, second)), math.sqrt(first.size))
        if "readout" in settings.biased:
            offset = dk.matmul(bias(params, "readout"), second)
            unscaled = dk.muladd(offset, len(second) ** -0.5, unscaled)
        scale, shift = (
            dk.take(params[name][modal] if settings.modalities else params[name], species)
            for name in ("scale", "shift")
        )
        return dk.muladd(dk.reshape(unscaled, -1), scale, shift)
