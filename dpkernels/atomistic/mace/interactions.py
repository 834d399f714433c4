"""MACE's two kinds of interaction, from the features that come in to what is contracted."""

import math
from typing import NamedTuple

import dpkernels as dk
from dpkernels import Array
from dpkernels.atomistic.mace.architecture import Interaction, Layer, Settings
from dpkernels.atomistic.mace.radial import Radial
from dpkernels.atomistic.neighbourhood import Neighbourhood, hidden_layers
from dpkernels.atomistic.potential import Params


def dense(x: Array, matrix: Array) -> Array:
    return dk.matmul(x, dk.divide(matrix, math.sqrt(len(matrix))))


class Messages(NamedTuple):
    """What all layers share."""

    settings: Settings
    edges: Neighbourhood
    radial: Radial
    harmonics: Array

    def _density(self, per_edge: Array) -> Array:
        return self.edges.sum(self.radial.faded(dk.tanh(dk.square(per_edge)), self.edges.lengths))

    def linear(self, layer: Layer, interaction: Interaction, own: Params, sent: Array) -> Array:
        settings, edges, radial, harmonics = self
        network = [own[f"radial{n}"] for n in range(len(interaction["radial_widths"]) + 1)]
        basis, matrices, neighbours = radial.basis, network, interaction["neighbours"]

        def hidden(r: Array, radii: Array | None = None) -> Array:
            scale = math.sqrt(len(network[-1]))
            return radial.faded(hidden_layers(network, scale, radial.values(r, radii)), r)

        if settings.envelope_last:
            basis, matrices = edges.radial_basis(hidden, radial.radii), network[-1:]
        summed = edges.convolve(
            layer.product, sent, harmonics, basis, matrices, 1 / (neighbours or 1)
        )
        received = layer.after(summed, own["after"])
        if neighbours is None:
            density = self._density(dense(radial.basis.values, own["density"]))
            received = dk.divide(received, dk.add(density, 1))
        if interaction["residual"]:
            return received
        return layer.skip(received, own["skip"], edges.species)

    def _normed(
        self, own: Params, name: str, depth: int, r: Array, ends: tuple[Array, ...]
    ) -> Array:
        """What a network's last matrix and bias act on. Its first matrix meets the two elements'
        embeddings once for each element, and not for each edge."""
        radii, first, size = self.radial.radii, own[f"{name}0"], self.settings.basis_size
        sums = None if radii is None else dk.add(*(dk.take(radii, x) for x in ends))[:, None]
        x = dk.matmul(self.radial.values(r, sums), first[:size])
        for end, role, rows in zip(ends[::-1], ("source", "target"), dk.split(first[size:], 2)):
            by_element = dk.divide(dk.matmul(own[role], rows), math.sqrt(len(own[role])))
            x = dk.add(x, dk.take(by_element, end, 0))
        for n in range(depth):
            x = dk.add(dk.matmul(x, own[f"{name}{n}"]) if n else x, own[f"{name}{n}_bias"])
            x = dk.silu(dk.layer_norm(x, own[f"{name}{n}_gain"], own[f"{name}{n}_offset"]))
        return x

    def nonlinear(self, layer: Layer, interaction: Interaction, own: Params, sent: Array) -> Array:
        edges, depth = self.edges, len(interaction["radial_widths"])

        def hidden(r: Array, *ends: Array) -> Array:
            x = self._normed(own, "radial", depth, r, ends)
            return self.radial.faded(dk.concatenate([x, dk.ones_like(r)], 1), r)

        def density(r: Array, *ends: Array) -> Array:
            x = self._normed(own, "density", 1, r, ends)
            return dk.add(dk.matmul(x, own["density1"]), own["density1_bias"])

        last = dk.concatenate([own[f"radial{depth}"], own[f"radial{depth}_bias"][None]])
        staying, scale = edges.kept(sent), math.sqrt(len(last))
        summed = edges.convolve(
            layer.product, sent, self.harmonics, edges.pair_basis(hidden), [last], scale
        )
        densities = self._density(edges.pair_basis(density).values)
        received = layer.after(summed, own["after"]) / dk.muladd(
            densities, own["beta"], own["alpha"]
        )
        gated = layer.gate(dk.add(received, layer.shortcut(staying, own["shortcut"])))
        return layer.after_gate(gated, own["after_gate"])
