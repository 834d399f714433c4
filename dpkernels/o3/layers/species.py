"""A linear layer with weights for each species. S = sum over nodes n and paths of
c x[n,u,i] w[species[n],u,v] z[n,v,i], and the layer and its gradients are S's partials."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dpkernels.core.placement import Placement
from dpkernels.core.registry import custom_op
from dpkernels.functions.elementwise.catalogue import contiguous, positive, total
from dpkernels.functions.indexing.grouping import RowIndex
from dpkernels.functions.indexing.sorting import POSITION_BITS, POSITION_MASK
from dpkernels.functions.views import folded, unfolded
from dpkernels.kernels.kernel import Kernel
from dpkernels.kernels.launch import launch
from dpkernels.kernels.source import Source
from dpkernels.language.formula import Formula
from dpkernels.o3.algebra.irreps import Irreps
from dpkernels.o3.checks import expect_features, expect_one_precision
from dpkernels.o3.layers.linear import Linear
from dpkernels.o3.product.form import Form, Path, Segment, W, X, Z, form_of
from dpkernels.o3.product.partials import partials_reference
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array

_NAME = "SpeciesLinear"
_VECTOR_BYTES = 64
_MOST_SUMS = 16  # vectors, in a CPU's registers
_QUAD = 4  # numbers that a GPU loads at once
_TEAM = 32  # members that a GPU runs for all rows before the next, so their weights stay cached


@functools.cache
def _scaled_sums(count: int, scale: float) -> Formula:
    return Formula.trace(
        lambda sums, w, x: [total + scale * w[0] * each for total, each in zip(sums, x)],
        count,
        1,
        count,
    )


@functools.cache
def _dot(count: int, scale: float) -> Formula:
    return Formula.trace(
        lambda sums, x, z: [sums[0] + scale * sum(map(operator.mul, x, z))], 1, count, count
    )


def _lanes(mul: int, most: int) -> int:
    return max(n for n in range(1, max(most, 1) + 1) if mul % n == 0 and n & (n - 1) == 0)


class _Writer(Source):
    """A member makes `lanes` channels of one segment of the result."""

    def __init__(self, form: Form, tuning: str, itemsize: int) -> None:
        super().__init__()
        self.form, self.members = form, 0
        self.vector = _VECTOR_BYTES // itemsize if tuning == "cpu" else 1

    def members_for(self, count: int, lanes: int) -> Iterator[None]:
        first, self.members = self.members, self.members + count // lanes
        with self.block(f"if {first} <= member < {self.members}"):
            self.line(f"made = (member - {first}) * {lanes}")
            yield

    def features(self, slot: int, segment: Segment, channel: str, lanes: int) -> str:
        start = f"node * {self.form.dims[slot]} + {channel} * {segment.channel_step}"
        return self.gather(
            "x" if slot == X else "z", start, segment.offsets, lanes, segment.channel_step
        )

    def weights(self, path: Path, u: str, v: str, lanes: int) -> str:
        assert path.w is not None
        start = f"kind * {self.form.dims[W]} + {path.w.offset} + {u} * {path.z.mul} + {v}"
        return f"(dl.load(w, {start}, {lanes}),)"

    def store(self, slot: int, segment: Segment, values: str) -> None:
        start = f"node * {self.form.dims[slot]} + made * {segment.channel_step}"
        self.scatter("out", start, segment.offsets, values, segment.channel_step)

    def accumulate(self, sums: str, path: Path, weights: str, features: str) -> None:
        step = self.constant("accumulate", _scaled_sums(path.x.dim, path.terms()[0][-1]))
        self.line(f"{sums} = {step}({sums}, {weights}, {features})")

    def output(self, z: Segment) -> None:
        wide = self.vector * (_MOST_SUMS // z.dim if self.vector > 1 else _QUAD)
        lanes, sums = _lanes(z.mul, min(wide, 4 * self.vector)), self.name("sums")
        for _ in self.members_for(z.mul, lanes):
            self.line(f"{sums} = {self.zeros(z.dim, lanes, 'out')}")
            for path in (path for path in self.form.paths if path.z == z):
                step = 1 if self.vector > 1 else _lanes(path.x.mul, _QUAD)
                with self.block(f"for u in range(0, {path.x.mul}, {step})"):
                    self.line(
                        f"{(given := self.name('given'))} = {self.features(X, path.x, 'u', step)}"
                    )
                    for n in range(step):
                        lane = "".join(f"{given}[{i}][{n}], " for i in range(path.x.dim))
                        weights = self.weights(path, f"(u + {n})", "made", lanes)
                        self.accumulate(sums, path, weights, f"({lane})" if step > 1 else given)
            self.store(Z, z, sums)

    def input_gradient(self, x: Segment) -> None:
        """On a CPU. Vectors run along a row of weights, and their lanes are summed."""
        paths, sums = [path for path in self.form.paths if path.x == x], self.name("sums")
        lanes = min(_lanes(path.z.mul, self.vector) for path in paths)
        for _ in self.members_for(x.mul, 1):
            self.line(f"{sums} = {self.zeros(x.dim, lanes, 'out')}")
            for path in paths:
                with self.block(f"for v in range(0, {path.z.mul}, {lanes})"):
                    weights = self.weights(path, "made", "v", lanes)
                    self.accumulate(sums, path, weights, self.features(Z, path.z, "v", lanes))
            summed = "dl.lane_sum({}[{}]), " if lanes > 1 else "{}[{}], "
            self.store(X, x, f"({''.join(summed.format(sums, i) for i in range(x.dim))})")

    def weight_gradient(self, path: Path) -> None:
        assert path.w is not None
        lanes, sums = (
            _lanes(path.z.mul, 4 * self.vector if self.vector > 1 else 1),
            self.name("sums"),
        )
        for _ in self.members_for(path.w.mul, lanes):
            self.line(f"u, v = made // {path.z.mul}, made % {path.z.mul}")
            self.line(f"{sums} = {self.zeros(1, lanes, 'out')}")
            with self.block("for at in range(starts[row], starts[row + 1])"):
                self.line(f"node = records[at] & {POSITION_MASK}")
                step = self.constant("dot", _dot(path.x.dim, path.terms()[0][-1]))
                x, z = self.features(X, path.x, "u", 1), self.features(Z, path.z, "v", lanes)
                self.line(f"{sums} = {step}({sums}, {x}, {z})")
            self.line(
                f"dl.store(out, row * {self.form.dims[W]} + {path.w.offset} + made, {sums}[0])"
            )


def _by_teams(wanted: int, tuning: str) -> bool:
    return tuning == "gpu" and wanted != W


@functools.cache
def _kernel(form: Form, wanted: int, tuning: str, itemsize: int) -> tuple[Kernel, int]:
    source = _Writer(form, tuning, itemsize)
    name = {Z: "species_linear", X: "species_input_gradient", W: "species_weight_gradient"}[wanted]
    with source.block(f"def {name}(item, x, w, z, records, starts, out)"):
        if _by_teams(wanted, tuning):
            source.line(f"row, member = item.get_id(1) // {_TEAM}, item.get_id(1) % {_TEAM}")
            source.line(f"member += item.get_id(0) * {_TEAM}")
        else:
            source.line("row, member = item.get_id(0), item.get_id(1)")
        if wanted == W:
            for path in form.paths:
                source.weight_gradient(path)
        else:
            source.line(f"node, kind = row, records[row] >> {POSITION_BITS}")
            for segment in dict.fromkeys(path.z if wanted == Z else path.x for path in form.paths):
                (source.output if wanted == Z else source.input_gradient)(segment)
    return source.kernel(name), source.members


def _transposed(form: Form, w: Array) -> tuple[Form, Array]:
    """The layer from z to x. A GPU's neighbouring work-items must read neighbouring weights."""
    turned = arrays.empty_like(w := contiguous(w))
    for path in form.paths:
        assert path.w is not None
        rows, columns, shape = path.x.mul, path.z.mul, (len(w), path.z.mul, path.x.mul)
        source = arrays.view(w, shape, (form.dims[W], 1, columns), path.w.offset)
        positive(source, arrays.view(turned, shape, (form.dims[W], rows, 1), path.w.offset))
    paths = tuple(path._replace(x=path.z, z=path.x) for path in form.paths)
    return form_of(paths, (form.dims[Z], 1, form.dims[W], form.dims[X]), False), turned


def _shapes(form: Form, species: RowIndex) -> dict[int, tuple[int, int]]:
    return {n: (species.rows if n == W else species.size, form.dims[n]) for n in (X, W, Z)}


@custom_op("dk::_species_linear", prepared=True)
def mix_by_species(
    x: Array | None, w: Array | None, z: Array | None, form: Form, species: RowIndex
) -> Array:
    """The partial derivative for the one of x, w and z that is None."""
    given = {slot: each for slot, each in ((X, x), (W, w), (Z, z)) if each is not None}
    ((wanted,), (first, second)) = {X, W, Z} - set(given), given.values()
    device, dtype, shapes = arrays.device_of(first), first.dtype, _shapes(form, species)
    if any((each.shape, each.dtype) != (shapes[slot], dtype) for slot, each in given.items()):
        raise ValueError(f"{_NAME}: {first.shape} and {second.shape} do not fit the layer")
    out = (arrays.allocate if form.covers(wanted) else arrays.zeros)(shapes[wanted], dtype, device)
    if form.paths:
        if wanted == X and device.tuning == "gpu" and w is not None:
            (form, w), x, z, wanted = _transposed(form, w), z, None, Z
        kernel, members = _kernel(form, wanted, device.tuning, dtype.itemsize)
        index = species.grouped() if wanted == W else (species.records, None)
        inputs = [None if each is None else contiguous(each) for each in (x, w, z)]
        teams = -(-members // _TEAM), len(out) * _TEAM
        extent = teams if _by_teams(wanted, device.tuning) else (len(out), members)
        launch(kernel, extent, *inputs, *index, out)
    return out


@mix_by_species.register_vjp
def _gradient(
    grad: Array, out: Array, *arguments: Any, needs: Sequence[bool]
) -> list[Array | None]:
    *slots, form, species = arguments
    filled = [grad if each is None else each for each in slots]
    found = [
        mix_by_species(*filled[:n], None, *filled[n + 1 :], form, species) if needs[n] else None
        for n in range(3)
    ]
    return [*found, None, None]


@mix_by_species.register_jvp
def _tangent(tangents: tuple, out: Array, *arguments: Any, needs: Sequence[bool]) -> Array | None:
    return total(
        mix_by_species(*arguments[:n], tangents[n], *arguments[n + 1 :])
        for n in range(3)
        if needs[n]
    )


@mix_by_species.register_batch
def _batch(size: int, batched: tuple, *arguments: Any) -> Array:
    x, w, z, form, species = arguments
    apart = w is None or bool(batched[1])
    found = mix_by_species(
        folded(size, batched[0], x),
        folded(size, batched[1], w) if apart else w,
        folded(size, batched[2], z),
        form,
        species.joined(size, batched[4], apart),
    )
    return unfolded(size, species.rows if w is None else (z if x is None else x).shape[-2], found)


@mix_by_species.register_reference
def _reference(
    x: np.ndarray, w: np.ndarray, z: np.ndarray, form: Form, species: RowIndex
) -> np.ndarray:
    slots, kinds = {X: x, W: w, Z: z}, species.to_numpy()
    (wanted,) = (slot for slot, each in slots.items() if each is None)
    slots[wanted] = out = np.zeros(_shapes(form, species)[wanted])
    ones = np.ones((len(kinds), 1))
    (found,) = partials_reference(slots[X], ones, slots[W][kinds], slots[Z], form, None, (wanted,))
    np.add.at(out, kinds if wanted == W else np.arange(len(kinds)), found)
    return out


@mix_by_species.register_samples
def _samples(rng: np.random.Generator) -> Iterator[tuple]:
    x, one, z = Segment(1, 2, 3, 1, 2), Segment(0, 1, 1, 1, 1), Segment(0, 4, 3, 1, 4)
    form = form_of((Path(x, one, Segment(0, 8, 1, 1, 1), z, "uvw", 0.5),), (7, 1, 8, 13), False)
    species = RowIndex.of("sample", "species", arrays.asarray(rng.integers(0, 3, 5)), 3)
    yield (
        *(rng.standard_normal(shape, np.float32) for shape in ((5, 7), (3, 8))),
        None,
        form,
        species,
    )


class SpeciesLinear:
    """z = linear(x, w, species): `Linear` on each node, with the row of w that its species picks.

    It is e3nn's fully connected product with a one-hot vector, times sqrt(num_elements).
    """

    def __init__(
        self,
        irreps_in: Irreps | str,
        irreps_out: Irreps | str,
        num_elements: int,
        *,
        layout: str = "mul_ir",
    ) -> None:
        plain = Linear(irreps_in, irreps_out, shared_weights=False, layout=layout)
        self.irreps_in, self.irreps_out = plain.irreps_in, plain.irreps_out
        self.num_elements, self._form = operator.index(num_elements), plain._product._form
        if num_elements < 1:
            raise ValueError(f"{_NAME}: num_elements must be at least 1, got {num_elements}")
        self.weight_shape = (self.num_elements, plain.weight_numel)

    def __repr__(self) -> str:
        return f"{_NAME}({self.irreps_in} -> {self.irreps_out} | {self.num_elements} elements)"

    def __call__(self, x: Array, w: Array, species: Array) -> Array:
        call = Placement(_NAME, x=x, w=w, species=species)
        x, w, species = call.arrays
        expect_one_precision(_NAME, x=x, w=w)
        expect_features(_NAME, "x", x, self.irreps_in)
        if w.shape != self.weight_shape:
            raise ValueError(f"{_NAME}: w must have shape {self.weight_shape}, got {w.shape}")
        if x.ndim != 2 or species.shape != x.shape[:1]:
            raise ValueError(
                f"{_NAME}: x needs a row, and species a number, for each node; "
                f"got the shapes {x.shape} and {species.shape}"
            )
        index = RowIndex.of(_NAME, "species", species, self.num_elements)
        return call.result(mix_by_species(x, w, None, self._form, index))
