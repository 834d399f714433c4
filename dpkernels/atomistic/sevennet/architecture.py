"""SevenNet's shape: its settings, and the layers that follow from them."""

import itertools
import math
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


class Layer:
    def __init__(self, irreps_in: str, edge_degree: int, irreps_out: str, layout: str) -> None:
        made = o3.Irreps(irreps_out)
        scalars = o3.Irreps([segment for segment in made if segment.ir.l == 0])
        gated = o3.Irreps([segment for segment in made if segment.ir.l > 0])
        gates = [(mul, "0e") for mul, _ in gated]
        self.gate = o3.Gate(
            scalars, [dk.silu] * len(scalars), gates, [dk.silu] * len(gates), gated, layout=layout
        )
        harmonics, kept = (o3.Irreps.spherical_harmonics(l, 1) for l in (edge_degree, made.lmax))
        self.product = o3.ChannelwiseTensorProduct(
            irreps_in, harmonics, kept, shared_weights=False, layout=layout
        )
        self.convolve = o3.TensorProductConv(self.product)
        self.skip = o3.Linear(irreps_in, self.gate.irreps_in, layout=layout)
        self.before = o3.Linear(irreps_in, irreps_in, layout=layout)
        # Its authors merge the product's equal irreps, which leaves the weights in the same order.
        self.after = o3.Linear(self.product.irreps_out, self.gate.irreps_in, layout=layout)


def layers_of(settings: Settings) -> list[Layer]:
    """Features are scalars at both ends, so their layout between is free. With channels side by
    side nothing is transposed, but a gate then needs each irrep to come once."""
    listed = [o3.Irreps(each) for each in settings.irreps]
    layout = (
        "ir_mul" if all(len({ir for _, ir in each}) == len(each) for each in listed) else "mul_ir"
    )
    layout = "mul_ir" if listed[0].lmax or listed[-1].lmax else layout
    return [
        Layer(given, settings.edge_degree, made, layout)
        for given, made in itertools.pairwise(settings.irreps)
    ]


def parameter_shapes(settings: Settings, layers: list[Layer]) -> dict[str, tuple[int, ...]]:
    elements, first, last = (
        len(settings.elements),
        *(o3.Irreps(settings.irreps[n]).dim for n in (0, -1)),
    )
    shapes = {
        "frequencies": (settings.basis_size,),
        "embedding": (elements, first),
        "readout.0": (last, last // 2),
        "readout.1": (last // 2, 1),
        "scale": (elements,),
        "shift": (elements,),
    }
    for number, layer in enumerate(layers):
        for name in ("skip", "before", "after"):
            shapes[f"layer{number}.{name}"] = (getattr(layer, name).weight_numel,)
        widths = [settings.basis_size, *settings.radial_widths, layer.product.weight_numel]
        for depth, shape in enumerate(itertools.pairwise(widths)):
            shapes[f"layer{number}.radial{depth}"] = shape
    return shapes
