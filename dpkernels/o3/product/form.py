"""A tensor product as one scalar: S(x, y, w, z) = sum over paths of c W C[i,j,k] x_i y_j z_k.

The product is dS/dz, and its gradients are S's other partial derivatives. Each is linear in the
three remaining slots, so kernels for partials serve every order of derivative.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from dpkernels.o3.algebra.irreps import Irreps
from dpkernels.o3.algebra.wigner import nonzeros
from dpkernels.plumbing.pickling import Immutable

X, Y, W, Z = range(4)
SLOT_NAMES = "xywz"


class Segment(NamedTuple):
    """Channel u, component i lies at `offset + u * channel_step + i * component_step`."""

    offset: int
    mul: int
    dim: int
    channel_step: int
    component_step: int

    @property
    def offsets(self) -> tuple[int, ...]:
        return tuple(self.offset + i * self.component_step for i in range(self.dim))

    def in_ir_mul(self) -> Segment:
        return self._replace(channel_step=1, component_step=self.mul)


def segments_of(irreps: Irreps, layout: str) -> list[Segment]:
    found = [
        Segment(part.start, mul, ir.dim, ir.dim, 1)
        for (mul, ir), part in zip(irreps, irreps.slices())
    ]
    return found if layout == "mul_ir" else [segment.in_ir_mul() for segment in found]


class Path(NamedTuple):
    x: Segment
    y: Segment
    w: Segment | None  # one component, with a channel per weight
    z: Segment
    mode: str
    coefficient: float

    def __str__(self) -> str:
        x, y, z = (f"{each.mul}x(l={each.dim // 2})" for each in (self.x, self.y, self.z))
        return f"{x} times {y} to {z}"

    def terms(self) -> list[tuple[int, int, int, float]]:
        entries = nonzeros(self.x.dim // 2, self.y.dim // 2, self.z.dim // 2)
        return [(i, j, k, self.coefficient * value) for i, j, k, value in entries]


@dataclass(frozen=True, eq=False)
class Form(Immutable):
    """Make one with `form_of`: equal forms are then one object, and share their kernels."""

    paths: tuple[Path, ...]
    dims: tuple[int, int, int, int]
    shared: bool

    def __reduce__(self) -> tuple[Callable[..., Form], tuple[object, ...]]:
        return form_of, (self.paths, self.dims, self.shared)

    @functools.cached_property
    def weighted_part(self) -> Form:
        """The part that depends on w, and so the part that a change of w acts through."""
        return form_of(tuple(path for path in self.paths if path.w), self.dims, self.shared)

    @functools.cache  # noqa: B019
    def covers(self, slot: int) -> bool:
        """Whether the paths reach every element of a slot."""
        segments = {path[slot] for path in self.paths}
        return sum(s.mul * s.dim for s in segments if isinstance(s, Segment)) == self.dims[slot]


@functools.cache
def form_of(paths: tuple[Path, ...], dims: tuple[int, int, int, int], shared: bool) -> Form:
    return Form(paths, dims, shared)
