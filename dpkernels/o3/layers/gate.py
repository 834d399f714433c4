"""The gated nonlinearity: activations on scalars, and activated scalars that scale the rest."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from dpkernels.core.placement import Placement
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.views import reshape
from dpkernels.language.expression import Expression, Symbol
from dpkernels.language.types import Lanes
from dpkernels.o3.algebra.irreps import Irreps, IrrepsLike, checked_layout
from dpkernels.o3.checks import expect_features, expect_one_precision
from dpkernels.o3.layers.channel_map import ChannelMap, Part, Slot, apply_map
from dpkernels.o3.product.form import segments_of
from dpkernels.runtime.geometry import Array

_NAME = "Gate"
# e3nn estimates these by sampling, so weights trained with it need its figures, not the exact ones.
_E3NN_GAINS = {
    catalogue.silu: 1.6791767923989418,
    catalogue.sigmoid: 1.8467055342154763,
    catalogue.tanh: 1.5937334472592695,
    catalogue.absolute: 1.001110600838467,
    catalogue.relu: 1.4163393446331365,
    catalogue.gelu: 1.5360642850770578,
    catalogue.softplus: 1.0426436590527184,
}


class Activation:
    """An elementwise function, scaled to a unit second moment on standard normal input."""

    def __init__(self, function: Callable[[Lanes], Lanes] | None) -> None:
        plain = Expression.trace(function or (lambda x: x), 1)
        points = np.linspace(-12, 12, 4801)
        values = plain(points)
        moment = np.sum(values**2 * np.exp(-(points**2) / 2)) / np.sum(np.exp(-(points**2) / 2))
        known = {Expression.trace(op, 1): gain for op, gain in _E3NN_GAINS.items()}
        # Rounded, as it enters a kernel's key and exp differs in its last bit between machines.
        self.gain = gain = known.get(plain) or round(float(moment) ** -0.5, 9)
        self.is_even, self.is_odd = (np.allclose(values, sign * values[::-1]) for sign in (1, -1))
        self.scaled = Expression.trace(lambda x: plain(x) * gain, 1)

    def gating(self, components: int) -> Expression:
        return Expression.trace(
            lambda x, *gated: [self.scaled(x) * y for y in gated], 1 + components
        )

    def parity(self, given: int) -> int:
        if given == -1 and not (self.is_even or self.is_odd):
            raise ValueError(
                f"{_NAME}: an odd scalar needs an even or odd activation, such as dk.tanh or dk.abs"
            )
        return 1 if self.is_even else given


@functools.cache
def _mapping(parts: tuple[Part, ...], inputs: int, outputs: int) -> ChannelMap:
    return ChannelMap("gate", parts, (Slot("x", inputs),), (Slot("z", outputs),))


class Gate:
    """e3nn's Gate. Activations are elementwise functions such as dk.silu, or None.

    The input holds the scalars, gates and gated irreps sorted together, as `irreps_in` shows.
    """

    def __init__(
        self,
        irreps_scalars: IrrepsLike,
        act_scalars: Sequence[Callable[..., object] | None],
        irreps_gates: IrrepsLike,
        act_gates: Sequence[Callable[..., object] | None],
        irreps_gated: IrrepsLike,
        *,
        layout: str = "mul_ir",
    ) -> None:
        scalars, gates, gated = Irreps(irreps_scalars), Irreps(irreps_gates), Irreps(irreps_gated)
        if (scalars + gates).lmax or (len(scalars), len(gates)) != (
            len(act_scalars),
            len(act_gates),
        ):
            raise ValueError(
                f"{_NAME}: {scalars} and {gates} must be scalars, "
                "with an activation for each segment"
            )
        if gates.num_irreps != gated.num_irreps:
            raise ValueError(
                f"{_NAME}: {gates} has {gates.num_irreps} gates for the {gated.num_irreps} "
                f"irreps of {gated}"
            )
        layout = checked_layout(_NAME, layout)
        of_scalars = [Activation(each) for each in act_scalars]
        activations = [Activation(each) for each in act_gates]
        # Cut gates and gated irreps alike, into runs with one segment of each.
        ends = [list(itertools.accumulate(mul for mul, _ in each)) for each in (gates, gated)]
        runs = [
            (high - low, *(int(np.searchsorted(each, high)) for each in ends))
            for low, high in itertools.pairwise(sorted({0, *ends[0], *ends[1]}))
        ]
        pieces = (
            scalars
            + [(mul, gates[n].ir) for mul, n, _ in runs]
            + [(mul, gated[n].ir) for mul, _, n in runs]
        )
        order = pieces.sort()
        self.irreps_in = order.irreps.simplify()
        merged = sum(ir.l > 0 for _, ir in self.irreps_in) != sum(ir.l > 0 for _, ir in pieces)
        if layout == "ir_mul" and merged:
            raise ValueError(
                f"{_NAME}: in the ir_mul layout, "
                "each gated irrep must be one segment with one segment of gates"
            )
        self.irreps_out = Irreps(
            [(mul, (0, act.parity(ir.p))) for (mul, ir), act in zip(scalars, of_scalars)]
        ) + [
            (mul, (gated[n].ir.l, gated[n].ir.p * activations[gate].parity(gates[gate].ir.p)))
            for mul, gate, n in runs
        ]
        stored, count = segments_of(order.irreps, layout), len(scalars)
        given = [(0, stored[place]) for place in order.p]
        made = [((0, segment),) for segment in segments_of(self.irreps_out, layout)]
        parts = [
            Part(each.scaled._replace(returns_tuple=True), (given[n],), made[n], Symbol)
            for n, each in enumerate(of_scalars)
        ]
        for n, (_, gate, _) in enumerate(runs, count):
            reads = (given[n], given[n + len(runs)])
            parts.append(Part(activations[gate].gating(reads[1][1].dim), reads, made[n], Symbol))
        kept = tuple(part for part in parts if part.channels)
        self._map = _mapping(kept, self.irreps_in.dim, self.irreps_out.dim)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return f"{_NAME}({self.irreps_in} -> {self.irreps_out})"

    def __call__(self, x: Array) -> Array:
        call = Placement(_NAME, x=x)
        (x,) = call.arrays
        expect_one_precision(_NAME, x=x)
        expect_features(_NAME, "x", x, self.irreps_in)
        leading = x.shape[:-1]
        rows = x if x.ndim == 2 else reshape(x, (math.prod(leading), x.shape[-1]))
        (z,) = apply_map([rows], self._map, None)
        return call.result(z if x.ndim == 2 else reshape(z, (*leading, z.shape[1])))
