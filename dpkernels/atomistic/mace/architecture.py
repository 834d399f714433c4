"""MACE's shape: its settings, and the layers that follow from them. Features lie in `ir_mul`."""

import itertools
import math
from dataclasses import dataclass
from typing import TypedDict

import dpkernels as dk
from dpkernels import o3
from dpkernels.extending import Shape


class _Variants(TypedDict, total=False):
    """Each is false where it is absent."""

    nonlinear: bool  # networks with biases and norms that see both elements, and then a gate
    agnostic: bool  # whether all elements share the contraction's weights
    readout_biases: bool  # and a second hidden layer


class Interaction(_Variants):
    given: str  # irreps: of the features that come in,
    sent: str  # of what goes along the edges,
    received: str  # of the sum over neighbours,
    made: str  # and of the features that go out
    radial_widths: list[int]
    neighbours: float | None  # what the sum is divided by; None for a learned density
    residual: bool  # whether the weights by element bypass the layer, or act on its sum
    correlation: int
    readout: int | None  # the width of its hidden layer, 0 if it is linear, None if there is none


class Agnesi(TypedDict):
    a: float
    p: float
    q: float
    radii: list[float]


class Repulsion(TypedDict):
    """The screened Coulomb potential of Ziegler, Biersack and Littmark."""

    coefficients: list[float]
    exponent: float
    length: float
    envelope_power: int
    radii: list[float]


@dataclass(frozen=True)
class Settings:
    elements: list[int]  # atomic numbers, in the order of the parameters' rows
    heads: list[str]
    reference_energies: list[list[float]]  # by head and element
    cutoff: float
    envelope_power: int
    basis_size: int
    basis_scale: float
    harmonics: str
    interactions: list[Interaction]
    agnesi: Agnesi | None
    repulsion: Repulsion | None
    envelope_last: bool = False  # on the networks' results, in place of the basis

    def __post_init__(self) -> None:
        sizes = [self.cutoff, self.envelope_power]
        sizes += [
            each["neighbours"] for each in self.interactions if each["neighbours"] is not None
        ]
        if not all(0 < size < math.inf for size in sizes):
            raise ValueError(f"the cutoff, envelope and neighbours must be positive, got {sizes}")
        counts = {len(each) for each in self.reference_energies}
        if len(self.reference_energies) != len(self.heads) or counts != {len(self.elements)}:
            raise ValueError("each head needs a reference energy for each element")


DENSITY_WIDTH = 64


def _gate_for(received: o3.Irreps) -> o3.Gate:
    scalars, gated = ([x for x in received if (x.ir.l > 0) == above] for above in (False, True))
    gates = [(mul, "0e") for mul, _ in gated]
    activations = [dk.silu] * len(scalars), [dk.sigmoid] * len(gates)
    return o3.Gate(scalars, activations[0], gates, activations[1], gated, layout="ir_mul")


class Layer:
    skip: o3.Linear | o3.SpeciesLinear

    def __init__(self, interaction: Interaction, harmonics: str, elements: int) -> None:
        given, sent, received, made = (
            o3.Irreps(interaction[name])  # type: ignore[literal-required]
            for name in ("given", "sent", "received", "made")
        )
        self.product = o3.ChannelwiseTensorProduct(
            sent, harmonics, received, shared_weights=False, layout="ir_mul"
        )
        self.before = o3.Linear(given, sent, layout="ir_mul")
        if interaction.get("nonlinear"):
            self.gate = _gate_for(received)
            self.after = o3.Linear(self.product.irreps_out, self.gate.irreps_in, layout="ir_mul")
            self.shortcut = o3.Linear(sent, self.gate.irreps_in, layout="ir_mul")
            self.after_gate = o3.Linear(self.gate.irreps_out, received, layout="ir_mul")
            self.skip = o3.Linear(given, made, layout="ir_mul")
        else:
            self.after = o3.Linear(self.product.irreps_out, received, layout="ir_mul")
            ends = (given, made) if interaction["residual"] else (received, received)
            self.skip = o3.SpeciesLinear(*ends, elements, layout="ir_mul")
        rows = 1 if interaction.get("agnostic") else elements
        self.contraction = o3.SymmetricContraction(
            received, made, interaction["correlation"], rows, layout="ir_mul"
        )
        self.mixing = o3.Linear(made, made, layout="ir_mul")
        self.channels = made[0].mul
        if [ir for _, ir in made].count(o3.Irrep("0e")) != 1 or made[0].ir != o3.Irrep("0e"):
            raise ValueError(f"its features {made} must start with their only even scalars")


def layers_of(settings: Settings) -> list[Layer]:
    return [
        Layer(each, settings.harmonics, len(settings.elements)) for each in settings.interactions
    ]


def _normed_network(name: str, widths: list[int]) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    for n, shape in enumerate(itertools.pairwise(widths)):
        vectors = ("bias", "gain", "offset") if n < len(widths) - 2 else ("bias",)
        shapes |= {f"{name}{n}": shape, **{f"{name}{n}_{each}": shape[1:] for each in vectors}}
    return shapes


def _interaction_shapes(settings: Settings, layer: Layer, own: Interaction) -> dict[str, Shape]:
    widths = [*own["radial_widths"], layer.product.weight_numel]
    if not own.get("nonlinear"):
        pairs = itertools.pairwise([settings.basis_size, *widths])
        shapes: dict[str, Shape] = {f"radial{n}": shape for n, shape in enumerate(pairs)}
        return shapes | ({"density": (settings.basis_size, 1)} if own["neighbours"] is None else {})
    embedding = (len(settings.elements), layer.before.irreps_in[0].mul)
    inputs = settings.basis_size + 2 * embedding[1]
    return {
        "source": embedding,
        "target": embedding,
        **_normed_network("radial", [inputs, *widths]),
        **_normed_network("density", [inputs, DENSITY_WIDTH, 1]),
        "alpha": (1,),
        "beta": (1,),
    }


def _readout_shapes(heads: int, channels: int, own: Interaction) -> dict[str, Shape]:
    if not (width := own["readout"]):
        return {} if width is None else {"readout": (heads, channels, 1)}
    shapes: dict[str, Shape] = {"readout": (heads, width, 1), "hidden": (heads, channels, width)}
    if own.get("readout_biases"):
        shapes.update(middle=(heads, width, width), middle_bias=(heads, width))
        shapes.update(readout_bias=(heads, 1))
    return shapes


def parameter_shapes(settings: Settings, layers: list[Layer]) -> dict[str, Shape]:
    elements, heads = len(settings.elements), len(settings.heads)
    shapes: dict[str, Shape] = {
        "frequencies": (settings.basis_size,),
        "embedding": (elements, layers[0].before.irreps_in.dim),
        "scale": (heads,),
        "shift": (heads, elements),
    }
    for number, (layer, interaction) in enumerate(zip(layers, settings.interactions)):
        own: dict[str, Shape] = {
            name: (part.weight_numel,) if isinstance(part, o3.Linear) else part.weight_shape
            for name, part in vars(layer).items()
            if isinstance(part, o3.Linear | o3.SpeciesLinear | o3.SymmetricContraction)
        }
        own |= _interaction_shapes(settings, layer, interaction)
        own |= _readout_shapes(heads, layer.channels, interaction)
        shapes.update({f"layer{number}.{name}": shape for name, shape in own.items()})
    return shapes
