"""A new MACE, with the settings and the first weights that `mace_run_train` would give it."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from ase.data import covalent_radii

from dpkernels import o3
from dpkernels.atomistic.data.statistics import Statistics
from dpkernels.atomistic.mace.architecture import (
    Agnesi,
    Interaction,
    Repulsion,
    Settings,
    layers_of,
    parameter_shapes,
)
from dpkernels.atomistic.mace.convert import LINEAR_INTERACTIONS
from dpkernels.plumbing.choices import choice

_SCREENING = [0.1818, 0.5099, 0.2802, 0.02817]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The options of `mace_run_train`, under its names."""

    r_max: float = 5.0
    num_channels: int = 128
    max_L: int = 1
    max_ell: int = 3
    correlation: int = 3
    num_interactions: int = 2
    num_radial_basis: int = 8
    num_cutoff_basis: int = 5
    radial_MLP: Sequence[int] = (64, 64, 64)
    MLP_irreps: str = "16x0e"
    interaction_first: str = "RealAgnosticInteractionBlock"
    interaction: str = "RealAgnosticResidualInteractionBlock"
    distance_transform: str = "None"
    pair_repulsion: bool = False

    def __post_init__(self) -> None:
        counts = [self.num_channels, self.correlation, self.num_interactions, *self.radial_MLP]
        if min(*counts, self.num_radial_basis) < 1 or not 0 <= self.max_L <= self.max_ell:
            raise ValueError(f"MACE.new: sizes must be positive, and max_L at most max_ell: {self}")

    def _interaction(self, number: int, neighbours: float) -> Interaction:
        def features(degree: int) -> str:
            return str(o3.Irreps([(self.num_channels, (l, (-1) ** l)) for l in range(degree + 1)]))

        name = "interaction" if number else "interaction_first"
        kinds = {each.lower(): each for each in LINEAR_INTERACTIONS}
        kind = kinds[choice("MACE.new", name, getattr(self, name), kinds)]
        is_last, given = number == self.num_interactions - 1, features(self.max_L if number else 0)
        return Interaction(
            given=given,
            sent=given,
            received=features(self.max_ell),
            made=features(0 if is_last else self.max_L),
            radial_widths=list(self.radial_MLP),
            neighbours=None if "Density" in kind else neighbours,
            residual="Residual" in kind,
            correlation=self.correlation,
            readout=o3.Irreps(self.MLP_irreps).dim if is_last and number else 0,
        )

    def settings(self, data: Statistics) -> Settings:
        radii, power = covalent_radii[data.elements].tolist(), self.num_cutoff_basis
        transform = choice(
            "MACE.new", "distance_transform", self.distance_transform, ("none", "agnesi")
        )
        repulsion = Repulsion(
            coefficients=_SCREENING, exponent=0.3, length=0.4543, envelope_power=power, radii=radii
        )
        return Settings(
            elements=data.elements,
            heads=["Default"],
            reference_energies=[data.reference_energies.tolist()],
            cutoff=float(self.r_max),
            envelope_power=power,
            basis_size=self.num_radial_basis,
            basis_scale=math.sqrt(2 / self.r_max),
            harmonics=str(o3.Irreps.spherical_harmonics(self.max_ell)),
            interactions=[
                self._interaction(n, data.neighbours) for n in range(self.num_interactions)
            ],
            agnesi=Agnesi(a=1.0805, p=4.5791, q=0.9183, radii=radii)
            if transform == "agnesi"
            else None,
            repulsion=repulsion if self.pair_repulsion else None,
        )


def first_weights(settings: Settings, force_scale: float, seed: int) -> dict[str, np.ndarray]:
    """Standard normal, but for the factors that e3nn applies where we do not."""
    rng, layers = np.random.default_rng(seed), layers_of(settings)
    shapes = parameter_shapes(settings, layers)
    params = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    for n, layer in enumerate(layers):
        counts = layer.contraction.path_counts
        params[f"layer{n}.contraction"] /= np.repeat(counts, counts)[:, None]
        params[f"layer{n}.skip"] /= math.sqrt(len(settings.elements))
    frequencies = np.pi / settings.cutoff * np.arange(1, settings.basis_size + 1)
    constants = {"scale": np.array([force_scale]), "shift": np.zeros(shapes["shift"])}
    return {**params, "frequencies": frequencies, **constants}
