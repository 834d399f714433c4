"""The SevenNet potential, composed of the library's public ops."""

from __future__ import annotations

import dataclasses
import math
import os
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms

import dpkernels as dk
from dpkernels import o3
from dpkernels.atomistic.sevennet.architecture import Settings, layers_of, parameter_shapes
from dpkernels.atomistic.sevennet.convert import read_sevennet
from dpkernels.atomistic.structure import Structure, neighbour_graph
from dpkernels.functions.indexing.segments import sum_rows
from dpkernels.language.expression import Symbol
from dpkernels.o3.layers.gate import Activation
from dpkernels.plumbing.files import user_path
from dpkernels.plumbing.tensor_files import open_tensors, refusing_damage, save_tensors
from dpkernels.runtime.geometry import Array

_KIND, _VERSION = "dpkernels.sevennet", 1
_SILU_GAIN = Activation(dk.silu).gain

Params = dict[str, Any]


class Prediction(NamedTuple):
    """In eV and angstroms. The stress is `virial / volume`."""

    energies: Array
    forces: Array
    virial: Array


@dk.fuse
def _activated(x: Symbol, scale: float, gain: float) -> Symbol:
    return dk.silu(x * scale) * gain


@dk.fuse
def _switched_bessel(r: Symbol, frequency: Symbol, cutoff: float, start: float) -> Symbol:
    falling = (
        (cutoff**2 - r**2) ** 2
        * (cutoff**2 + 2 * r**2 - 3 * start**2)
        / (cutoff**2 - start**2) ** 3
    )
    return 2 / cutoff * dk.sin(frequency * r) / r * dk.where(r < start, 1, falling)


@dk.fuse
def _polynomial_bessel(r: Symbol, frequency: Symbol, cutoff: float, p: int) -> Symbol:
    t = r / cutoff
    envelope = 1 - t**p * ((p + 1) * (p + 2) / 2 - p * (p + 2) * t + p * (p + 1) / 2 * t**2)
    return 2 / cutoff * dk.sin(frequency * r) / r * envelope


def _expect_finite(params: dict[str, np.ndarray], consequence: str = "") -> None:
    for name, values in params.items():
        if not np.isfinite(values).all():
            raise ValueError(f"the parameter {name} holds NaN or infinity{consequence}")


class SevenNet:
    """`params` is a dict of device arrays. The methods take it as an argument, for `dk.grad`.

    Where they take a structure, ASE atoms do too; `prepare` spares repeating the neighbour search.
    """

    def __init__(self, settings: Settings, params: Params, device: Any = None) -> None:
        self._settings, self._layers, self.device = settings, layers_of(settings), dk.device(device)
        self._check(params)
        self.params = {
            name: dk.asarray(value, "float32", self.device) for name, value in params.items()
        }

    def _check(self, params: Params) -> None:
        wanted, given = (
            parameter_shapes(self._settings, self._layers),
            {n: v.shape for n, v in params.items()},
        )
        if wrong := sorted(name for name in wanted | given if wanted.get(name) != given.get(name)):
            raise ValueError(
                f"SevenNet: the parameter {wrong[0]} must have shape {wanted.get(wrong[0])}, "
                f"got {given.get(wrong[0])}"
            )

    @property
    def cutoff(self) -> float:
        return self._settings.cutoff

    @property
    def elements(self) -> list[int]:
        """The atomic numbers that the model knows, rising. See `element_rows` for the weights."""
        return sorted(self._settings.elements)

    @property
    def element_rows(self) -> dict[int, int]:
        """Each atomic number's row in the parameters "embedding", "scale" and "shift"."""
        return {number: row for row, number in enumerate(self._settings.elements)}

    @classmethod
    def load(cls, path: str | os.PathLike, device: Any = None) -> SevenNet:
        """Open a checkpoint of SevenNet's authors (a zip archive, named .pth), or what `save`
        wrote."""
        path, place = user_path(path), dk.device(device)
        with path.open("rb") as archive:
            is_torch = archive.read(4) == b"PK\3\4"
        if is_torch:
            settings, params = read_sevennet(path)
        else:
            with open_tensors(path, _KIND, _VERSION) as file:
                settings = Settings(**file.description)
                params = {name: file.read(name) for name in file.names}
        with refusing_damage(path):
            _expect_finite(params)
            return cls(settings, params, place)

    def save(self, path: str | os.PathLike) -> None:
        """Write the settings and `params` to one safetensors file, atomically."""
        self._check(self.params)
        tensors = {name: dk.asnumpy(value).copy() for name, value in self.params.items()}
        _expect_finite(tensors, f", so nothing is saved to {path}")
        save_tensors(user_path(path), _KIND, _VERSION, tensors, dataclasses.asdict(self._settings))

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.params = {name: dk.asarray(p, device=self.device) for name, p in self.params.items()}

    def prepare(self, atoms: Atoms, *, padded: bool = False) -> Structure:
        """`padded` rounds the number of edges up, so that a compiled function meets few shapes."""
        if isinstance(atoms, Structure):
            return atoms
        return neighbour_graph(atoms, self.element_rows, self.cutoff, self.device, padded)

    def atomic_energies(self, params: Params, structure: Any) -> Any:
        settings, structure = self._settings, self.prepare(structure)
        harmonics = o3.spherical_harmonics(
            range(settings.edge_degree + 1),
            structure.vectors,
            settings.normalize_harmonics,
            "component",
        )
        r = dk.sqrt(dk.sum(dk.square(structure.vectors), 1, keepdims=True))
        if settings.switch_radius is None:
            basis = _polynomial_bessel(
                r, params["frequencies"], settings.cutoff, settings.envelope_power
            )
        else:
            basis = _switched_bessel(
                r, params["frequencies"], settings.cutoff, settings.switch_radius
            )

        # e3nn keeps weights at unit variance, and divides by the root of the fan-in where they act.
        x = dk.divide(
            dk.take(params["embedding"], structure.species, 0), math.sqrt(len(settings.elements))
        )
        for number, (layer, denominator) in enumerate(zip(self._layers, settings.denominators)):
            own = {
                name.partition(".")[2]: value
                for name, value in params.items()
                if name.startswith(f"layer{number}.")
            }
            hidden, depth = basis, len(settings.radial_widths)
            # The messages' scale rides on the last activation, where it costs nothing.
            scale = 1 / (denominator * math.sqrt(own[f"radial{depth}"].shape[0]))
            for n, matrix in enumerate(own[f"radial{n}"] for n in range(depth)):
                gain = _SILU_GAIN * (scale if n == depth - 1 else 1)
                hidden = _activated(dk.matmul(hidden, matrix), matrix.shape[0] ** -0.5, gain)
            hidden = hidden if depth else dk.multiply(hidden, scale)
            sent = layer.before(x, own["before"])
            received = layer.convolve(
                sent, harmonics, dk.matmul(hidden, own[f"radial{depth}"]), structure.graph
            )
            x = layer.gate(dk.add(layer.after(received, own["after"]), layer.skip(x, own["skip"])))

        first, second = params["readout.0"], params["readout.1"]
        unscaled = dk.divide(
            dk.matmul(x, dk.matmul(first, second)), math.sqrt(first.shape[0] * first.shape[1])
        )
        scale, shift = (dk.take(params[name], structure.species) for name in ("scale", "shift"))
        return dk.muladd(dk.reshape(unscaled, -1), scale, shift)

    def energy(self, params: Params, structure: Structure | Atoms) -> Array:
        """The total energy, as a 0-d array."""
        return dk.sum(self.atomic_energies(params, structure))

    def predict(self, params: Params, structure: Structure | Atoms) -> Prediction:
        """Per-atom energies, forces and the virial, each differentiable with respect to
        `params`."""
        structure = self.prepare(structure)

        def total(vectors: Array) -> tuple[Any, Any]:
            energies = self.atomic_energies(params, structure._replace(vectors=vectors))
            return dk.sum(energies), energies

        pulls, energies = dk.grad(total, has_aux=True)(structure.vectors)
        edges = structure.graph.edges(dk.device_of(pulls))
        on_receivers, on_senders = (sum_rows(pulls, ends) for ends in edges[:2])
        return Prediction(
            energies,
            dk.subtract(on_receivers, on_senders),
            dk.matmul(dk.transpose(structure.vectors), pulls),
        )
