"""SevenNet's shape: its settings, and the layers that follow from them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import dpkernels as dk
from dpkernels import o3


@dataclass(frozen=True)
class Settings:
    elements: list[int]  # atomic numbers, in the order of the parameters' rows
    irreps: list[str]  # of the node features, before and after each layer
    edge_degree: int
    normalize_harmonics: bool
    cutoff: float
    switch_radius: float | None  # where the XPLOR envelope starts to fall, if it is used
    envelope_power: int | None  # of the polynomial envelope, if that is used
    basis_size: int
    radial_widths: list[int]
    denominators: list[float]
    # Version 2 of the format has these too.
    parity: bool = False
    skips_by_element: Sequence[int] = ()  # the layers whose self-connection is NequIP's
    modalities: Sequence[str] = ()
    biased: Sequence[str] = ()  # of embedding, before, after and readout: a bias for each modality

    def __post_init__(self) -> None:
        sizes = [self.cutoff, *self.denominators, self.envelope_power or 1]
        if not all(0 < size < math.inf for size in sizes):
            raise ValueError(f"the cutoff, envelope and denominators must be positive, got {sizes}")
        if not (self.switch_radius or 0) <= self.cutoff:
            raise ValueError(f"the envelope starts at {self.switch_radius}, past the cutoff")
        if len(self.denominators) != len(self.irreps) - 1:
            raise ValueError("each layer needs a denominator")
        if len(set(self.elements)) < len(self.elements):
            raise ValueError(f"an element is listed twice in {self.elements}")


def convolution(
    settings: Settings, number: int, kept: o3.Irreps | None, layout: str
) -> o3.TensorProduct:
    """Without `kept`, it has all the paths that its authors compute."""
    given, made = map(o3.Irreps, settings.irreps[number : number + 2])
    if kept is None:
        parities = (1, -1) if number + 2 < len(settings.irreps) else (1,)
        kept = o3.Irreps([(1, (l, p)) for l in range(made.lmax + 1) for p in parities])
    harmonics = o3.Irreps.spherical_harmonics(settings.edge_degree, -1 if settings.parity else 1)
    return o3.ChannelwiseTensorProduct(given, harmonics, kept, shared_weights=False, layout=layout)


class Layer:
    def __init__(self, settings: Settings, number: int, layout: str) -> None:
        given, made = map(o3.Irreps, settings.irreps[number : number + 2])
        scalars = o3.Irreps([segment for segment in made if segment.ir.l == 0])
        gated = o3.Irreps([segment for segment in made if segment.ir.l > 0])
        gates = [(mul, "0e") for mul, _ in gated]
        activations = [dk.silu if ir.p == 1 else dk.tanh for _, ir in scalars]
        self.gate = o3.Gate(
            scalars, activations, gates, [dk.silu] * len(gates), gated, layout=layout
        )
        mixed = self.gate.irreps_in
        self.product = convolution(settings, number, mixed if settings.parity else None, layout)
        self.skip: o3.Linear | o3.SpeciesLinear = o3.Linear(given, mixed, layout=layout)
        if number in settings.skips_by_element:
            self.skip = o3.SpeciesLinear(given, mixed, len(settings.elements), layout=layout)
        self.before = o3.Linear(given, given, biases="before" in settings.biased, layout=layout)
        # Its authors merge the product's equal irreps, which leaves the weights in the same order.
        self.after = o3.Linear(
            self.product.irreps_out, mixed, biases="after" in settings.biased, layout=layout
        )


def layers_of(settings: Settings) -> list[Layer]:
    """Features are scalars at both ends, so their layout between is free. With channels side by
    side nothing is transposed, but a gate then needs each irrep to come once."""
    listed = [o3.Irreps(each) for each in settings.irreps]
    layout = (
        "ir_mul" if all(len({ir for _, ir in each}) == len(each) for each in listed) else "mul_ir"
    )
    layout = "mul_ir" if listed[0].lmax or listed[-1].lmax else layout
    return [Layer(settings, number, layout) for number in range(len(settings.denominators))]


def parameter_shapes(settings: Settings, layers: list[Layer]) -> dict[str, tuple[int, ...]]:
    elements, first, last = (
        len(settings.elements),
        *(o3.Irreps(settings.irreps[n]).dim for n in (0, -1)),
    )
    modalities = len(settings.modalities)
    by_element = (modalities, elements) if modalities else (elements,)
    shapes = {
        "frequencies": (settings.basis_size,),
        "embedding": (elements, first),
        "readout.0": (last, last // 2),
        "readout.1": (last // 2, 1),
        "scale": by_element,
        "shift": by_element,
    }
    for name, size in (("embedding", first), ("readout", last // 2)):
        if name in settings.biased:
            shapes[f"{name}_bias"] = (modalities, size)
    for number, layer in enumerate(layers):
        for name in ("skip", "before", "after"):
            own = getattr(layer, name)
            shapes[f"layer{number}.{name}"] = getattr(own, "weight_shape", None) or (
                own.weight_numel,
            )
            if name in settings.biased:
                shapes[f"layer{number}.{name}_bias"] = (modalities, own.bias_numel)
        widths = [settings.basis_size, *settings.radial_widths, layer.product.weight_numel]
        for depth, shape in enumerate(itertools.pairwise(widths)):
            shapes[f"layer{number}.radial{depth}"] = shape
    return shapes
