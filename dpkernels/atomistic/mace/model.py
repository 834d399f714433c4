"""The MACE potential (Batatia and others, 2022), composed of the library's public ops."""

from __future__ import annotations

import dataclasses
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
from dpkernels.atomistic.mace.architecture import Interaction, Settings, layers_of, parameter_shapes
from dpkernels.atomistic.mace.building import Recipe, first_weights
from dpkernels.atomistic.mace.convert import read_mace
from dpkernels.atomistic.mace.export import mace_like
from dpkernels.atomistic.mace.interactions import Messages, dense
from dpkernels.atomistic.mace.radial import Radial, pair_energies
from dpkernels.atomistic.neighbourhood import SILU_GAIN, Neighbourhood
from dpkernels.atomistic.potential import Params, Structures, precision
from dpkernels.atomistic.pretrained import Pretrained, of_layer
from dpkernels.extending import DeviceLike
from dpkernels.plumbing.files import user_path
from dpkernels.plumbing.tensor_files import refusing_damage


def _read_out(interaction: Interaction, own: Params, head: int, x: Array) -> Array:
    if interaction["readout"]:
        x = dk.multiply(dk.silu(dense(x, own["hidden"][head])), SILU_GAIN)
    if not interaction.get("readout_biases"):
        return dense(x, own["readout"][head])
    x = dk.silu(dk.add(dense(x, own["middle"][head]), own["middle_bias"][head]))
    return dk.add(dense(dk.multiply(x, SILU_GAIN), own["readout"][head]), own["readout_bias"][head])


class MACE(Pretrained):
    """The MACE potential. A model with several `heads` computes the one named by `head`, or else
    the one called Default."""

    _FORMAT, _CHOICE = ("dpkernels.mace", 2), "head"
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
    def load(  # type: ignore[override]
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
        return model._from(path)._choosing(head)

    @classmethod
    def new(
        cls,
        data: Iterable[Example],
        seed: int = 0,
        device: DeviceLike = None,
        dtype: DTypeLike = "float32",
        **settings: object,
    ) -> MACE:
        """An untrained model for this training set. The settings have `mace_run_train`'s names."""
        recipe = Recipe(**settings)  # type: ignore[arg-type]
        statistics = Statistics.of("MACE.new", data, recipe.r_max)
        made = recipe.settings(statistics)
        return cls(made, first_weights(made, statistics.force_scale, seed), device, dtype)

    def _as_theirs(self, params: dict[str, np.ndarray], like: Path) -> object:
        return mace_like(self._settings, params, like)

    def _with_references(self, references: np.ndarray, shifts: np.ndarray) -> MACE:
        model, rows = self._shifted(self._output, shifts), [*self._settings.reference_energies]
        rows[self._output] = references.tolist()
        model._settings = dataclasses.replace(self._settings, reference_energies=rows)
        return model

    def descriptors(
        self, params: Params, structure: Structures, invariants_only: bool = True
    ) -> list[Array]:
        """The atoms' features after each layer: their scalars, or all in e3nn's layout."""
        features, _ = self._through_layers(params, Neighbourhood(self.prepare(structure)))
        found = []
        for layer, x in zip(self._layers, features):
            segments = layer.mixing.irreps_out.slices()[: 1 if invariants_only else None]
            parts = (dk.reshape(x[:, each], (len(x), -1, layer.channels)) for each in segments)
            found.append(
                dk.concatenate([dk.reshape(dk.swapaxes(x, 1, 2), (len(x), -1)) for x in parts], 1)
            )
        return found

    @property
    def heads(self) -> list[str]:
        return list(self._outputs)

    @property
    def head(self) -> str | None:
        return self._chosen

    @property
    def reference_energies(self) -> np.ndarray:  # type: ignore[override]
        return np.array(self._settings.reference_energies[self._output])

    def _through_layers(self, params: Params, edges: Neighbourhood) -> tuple[list[Array], Array]:
        """Each layer's features, and the sum of the readouts."""
        settings, species = self._settings, edges.species
        degrees = [ir.l for _, ir in o3.Irreps(settings.harmonics)]
        harmonics = o3.spherical_harmonics(degrees, edges.vectors, True, "component")
        radial = Radial(settings, params["frequencies"], edges)
        messages, features, total = Messages(settings, edges, radial, harmonics), [], None
        x = dk.divide(dk.take(params["embedding"], species, 0), math.sqrt(len(settings.elements)))
        for number, (layer, interaction) in enumerate(zip(self._layers, settings.interactions)):
            own, bypass = of_layer(params, number), None
            if interaction["residual"]:
                bypass = layer.skip(x, own["skip"], *[species] * (not interaction.get("nonlinear")))
                bypass = edges.kept(bypass) if number else bypass
            total = None if total is None else edges.kept(total)
            interact = messages.nonlinear if interaction.get("nonlinear") else messages.linear
            received = interact(layer, interaction, own, layer.before(x, own["before"]))
            components = dk.reshape(received, (len(received), -1, layer.channels))
            rows = dk.zeros_like(species) if interaction.get("agnostic") else species
            x = layer.mixing(layer.contraction(components, own["contraction"], rows), own["mixing"])
            features.append(x := x if bypass is None else dk.add(x, bypass))
            if interaction["readout"] is not None:
                term = _read_out(interaction, own, self._output, x[:, : layer.channels])
                total = term if total is None else dk.add(total, term)
        assert total is not None
        return features, total

    def site_energies(self, params: Params, edges: Neighbourhood) -> Array:
        settings, head, (_, total) = (
            self._settings,
            self._output,
            self._through_layers(params, edges),
        )
        if settings.repulsion:
            repulsion = pair_energies(edges, settings.elements, settings.repulsion)
            total = dk.add(total, edges.sum(repulsion))
        shifts = dk.take(params["shift"][head], edges.species)
        return dk.muladd(dk.reshape(total, -1), params["scale"][head], shifts)
