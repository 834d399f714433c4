"""MACE's shape: its settings, and the layers that follow from them. Features lie in `ir_mul`."""

import itertools
import math
from dataclasses import dataclass
from typing import TypedDict

from dpkernels import o3
from dpkernels.extending import Shape


class Interaction(TypedDict):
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


class Layer:
    def __init__(self, interaction: Interaction, harmonics: str, elements: int) -> None:
        given, sent, received, made = (
            o3.Irreps(interaction[name])  # type: ignore[literal-required]
            for name in ("given", "sent", "received", "made")
        )
        self.product = o3.ChannelwiseTensorProduct(
            sent, harmonics, received, shared_weights=False, layout="ir_mul"
        )
        self.before = o3.Linear(given, sent, layout="ir_mul")
        self.after = o3.Linear(self.product.irreps_out, received, layout="ir_mul")
        ends = (given, made) if interaction["residual"] else (received, received)
        self.skip = o3.SpeciesLinear(*ends, elements, layout="ir_mul")
        self.contraction = o3.SymmetricContraction(
            received, made, interaction["correlation"], elements, layout="ir_mul"
        )
        self.mixing = o3.Linear(made, made, layout="ir_mul")
        self.channels = made[0].mul
        if [ir for _, ir in made].count(o3.Irrep("0e")) != 1 or made[0].ir != o3.Irrep("0e"):
            raise ValueError(f"its features {made} must start with their only even scalars")


def layers_of(settings: Settings) -> list[Layer]:
    return [
        Layer(each, settings.harmonics, len(settings.elements)) for each in settings.interactions
    ]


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
            name: (getattr(layer, name).weight_numel,) for name in ("before", "after", "mixing")
        }
        own.update(skip=layer.skip.weight_shape, contraction=layer.contraction.weight_shape)
        widths = [settings.basis_size, *interaction["radial_widths"], layer.product.weight_numel]
        own.update({f"radial{n}": shape for n, shape in enumerate(itertools.pairwise(widths))})
        if interaction["neighbours"] is None:
            own["density"] = (settings.basis_size, 1)
        if (width := interaction["readout"]) is not None:
            own["readout"] = (heads, width or layer.channels, 1)
        if width:
            own["hidden"] = (heads, layer.channels, width)
        shapes.update({f"layer{number}.{name}": shape for name, shape in own.items()})
    return shapes
