"""A new SevenNet, with the settings and the first weights that `sevenn` would give it."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from dpkernels.atomistic.data.statistics import Statistics
from dpkernels.atomistic.sevennet.architecture import Settings, layers_of, parameter_shapes
from dpkernels.atomistic.sevennet.convert import settings_of


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The options of the section `model` in sevenn's input file, under its names."""

    cutoff: float = 4.5
    channel: int = 32
    lmax: int = 1
    is_parity: bool = True
    num_convolution_layer: int = 3
    irreps_manual: Sequence[str] = ()
    weight_nn_hidden_neurons: Sequence[int] = (64, 64)
    self_connection_type: str = "nequip"
    bessel_basis_num: int = 8
    poly_cut_p_value: int = 6
    cutoff_on: float | None = None  # which takes XPLOR's envelope in place of the polynomial

    def __post_init__(self) -> None:
        counts = [self.num_convolution_layer, self.bessel_basis_num, *self.weight_nn_hidden_neurons]
        if min(counts) < 1 or self.channel < 2 or self.lmax < 0:
            raise ValueError(
                f"SevenNet.new: sizes must be positive, and channel at least 2: {self}"
            )

    def settings(self, data: Statistics) -> Settings:
        own, envelope = dataclasses.asdict(self), "poly_cut" if self.cutoff_on is None else "XPLOR"
        config = {
            **own,
            **dict.fromkeys(("lmax_edge", "lmax_node"), -1),
            **dict.fromkeys(("act_scalar", "act_gate"), {"e": "silu", "o": "tanh"}),  # noqa: RUF024
            "radial_basis": {**own, "radial_basis_name": "bessel"},
            "cutoff_function": {**own, "cutoff_function_name": envelope},
            "_type_map": {number: row for row, number in enumerate(data.elements)},
        }
        layers = range(self.num_convolution_layer)
        state = {f"{n}_convolution.denominator": np.array(data.neighbours) for n in layers}
        return settings_of(config, state, (0, 13))


def first_weights(settings: Settings, data: Statistics, seed: int) -> dict[str, np.ndarray]:
    """Standard normal, but for the factors that e3nn applies where we do not."""
    rng, shapes = np.random.default_rng(seed), parameter_shapes(settings, layers_of(settings))
    params = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    for n in settings.skips_by_element:
        params[f"layer{n}.skip"] /= math.sqrt(len(settings.elements))
    frequencies = np.pi / settings.cutoff * np.arange(1, settings.basis_size + 1)
    scale = np.full(len(settings.elements), data.force_scale)
    return {**params, "frequencies": frequencies, "scale": scale, "shift": data.reference_energies}
