"""The op behind `Linear`. S = sum over paths of c x[u,i] w[u,v] z[v,i] is linear in each of x, w
and z, so the layer and its gradients are S's partial derivatives: blocks of matrix products."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dpkernels.core.registry import custom_op
from dpkernels.functions import reductions
from dpkernels.functions.elementwise.catalogue import add, contiguous, total
from dpkernels.functions.products.blocks import Block, Matrix, Term, multiply_blocks
from dpkernels.functions.shapes import basic_index, concatenate
from dpkernels.functions.views import aligned, stacked
from dpkernels.o3.product.form import Form, Path, Segment, W, X, Z, form_of
from dpkernels.o3.product.partials import partials_reference
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array, Shape
from dpkernels.transforms.boundary import zeros_like

_NAMES = {Z: "linear", X: "linear_input_gradient", W: "linear_weight_gradient"}
_SHORTEST_SPAN, _MOST_SPANS = 512, 32  # of the rows that a shared weight's gradient sums apart


def _product(form: Form, path: Path, wanted: int, rows: int | None) -> Block:
    """With shared weights, each component is a matrix over the rows. Otherwise (`rows` is None)
    each row is a matrix over the components."""
    assert path.w is not None
    w, scale = Matrix(path.w.offset, path.z.mul, 1), path.terms()[0][-1]
    height, layers = (path.x.dim, 1) if rows is None else (rows, path.x.dim)
    x, z = (
        Matrix(each.offset, each.component_step if rows is None else width, each.channel_step)
        for each, width in ((path.x, form.dims[X]), (path.z, form.dims[Z]))
    )
    of_x, of_z = path.x.component_step, path.z.component_step
    if wanted == Z:
        return Block(z, height, path.z.mul, (Term(x, w, path.x.mul, scale, of_x),), layers, of_z)
    if wanted == X:
        term = Term(z, w.transposed, path.z.mul, scale, of_z)
        return Block(x, height, path.x.mul, (term,), layers, of_x)
    terms = (
        Term(x.moved(n * of_x).transposed, z.moved(n * of_z), height, scale) for n in range(layers)
    )
    return Block(w, path.x.mul, path.z.mul, tuple(terms))


@functools.lru_cache(maxsize=1024)
def _blocks(form: Form, wanted: int, rows: int | None) -> list[Block]:
    sums: dict[Block, list[Term]] = {}
    for block in (_product(form, path, wanted, rows) for path in form.paths):
        sums.setdefault(block._replace(terms=()), []).extend(block.terms)
    blocks, done = [block._replace(terms=tuple(terms)) for block, terms in sums.items()], 0
    reached: set[Any] = {path[wanted] for path in form.paths}
    for offset, mul, dim, *_ in [*sorted(reached), (form.dims[wanted], 0, 0)]:
        height = 1 if rows is None or wanted == W else rows
        blocks.append(Block(Matrix(done, form.dims[wanted], 1), height, offset - done, ()))
        done = offset + mul * dim
    return blocks


def _shapes(form: Form, leading: Shape, apart: int = 0) -> dict[int, Shape]:
    of_weights = leading[:apart] if form.shared else leading
    return {n: (*(of_weights if n == W else leading), form.dims[n]) for n in (X, W, Z)}


@custom_op("dk::_linear", prepared=True)
def mix(
    x: Array | None,
    w: Array | None,
    z: Array | None,
    b: Array | None,
    form: Form,
    biased: tuple,
    apart: int = 0,
) -> Array:
    """The partial derivative for the one of x, w and z that is None. To that for z, `b` is added
    in the slices `biased`. Shared weights differ along the first `apart` axes, which are vmap's."""
    given = {slot: each for slot, each in ((X, x), (Z, z), (W, w)) if each is not None}
    ((wanted,), (first, second)) = {X, W, Z} - set(given), given.values()
    device, dtype, leading = arrays.device_of(first), first.dtype, first.shape[:-1]
    shapes = _shapes(form, leading, apart)
    if any((each.shape, each.dtype) != (shapes[slot], dtype) for slot, each in given.items()):
        raise ValueError(
            f"Linear: the shapes {first.shape} and {second.shape} do not fit the layer"
        )
    count, shape, name = math.prod(leading), shapes[wanted], _NAMES[wanted]
    rows, batches, strides = (count, 1, (0, 0, 0)) if form.shared else (None, count, (1, 1, 1))
    if form.shared and apart:
        rows, batches = math.prod(leading[apart:]), math.prod(leading[:apart])
        strides = tuple(1 if slot == W else rows for slot in (*given, wanted))  # type: ignore[assignment]
    if summed := form.shared and wanted == W and not apart:
        rows = min(max(-(-count // _MOST_SPANS), _SHORTEST_SPAN), count)
        batches, strides = -(-count // rows) if count else 1, (rows, rows, 1)
    out = arrays.allocate((batches, *shape) if summed and batches > 1 else shape, dtype, device)
    a, c, d = (
        arrays.describe(contiguous(each)).flat(0, each.size) for each in (first, second, out)
    )
    i, j, k = (stride * form.dims[slot] for stride, slot in zip(strides, (*given, wanted)))
    deepest = count if summed else 2**62
    multiply_blocks(name, _blocks(form, wanted, rows), (a, c, d), batches, (i, j, k), deepest)
    if b is not None:
        for target, own in _bias_pieces(biased):
            add(part := _last_axis(out, target), _last_axis(b, own), part)
    return reductions.sum(out, 0) if out.shape != shape else out


def _last_axis(x: Array, part: slice) -> Array:
    return basic_index(x, (*[slice(None)] * (x.ndim - 1), part))


def _bias_pieces(biased: Sequence[tuple[int, int]]) -> Iterator[tuple[slice, slice]]:
    done = 0
    for start, stop in biased:
        yield slice(start, stop), slice(done, done := done + stop - start)


@mix.register_vjp
def _gradient(
    grad: Array, out: Array, *arguments: Any, needs: Sequence[bool]
) -> list[Array | None]:
    *slots, _, form, biased, apart = arguments
    filled = [grad if each is None else each for each in slots]
    found = [
        mix(*filled[:n], None, *filled[n + 1 :], None, form, (), apart) if needs[n] else None
        for n in range(3)
    ]
    pieces = [_last_axis(grad, target) for target, _ in _bias_pieces(biased if needs[3] else ())]
    return [*found, concatenate(pieces, -1) if pieces else None, None, None, None]


@mix.register_jvp
def _tangent(tangents: tuple, out: Array, *arguments: Any, needs: Sequence[bool]) -> Array | None:
    *slots, _, form, biased, apart = arguments
    terms = [[*slots[:n], tangents[n], *slots[n + 1 :]] for n in range(3) if needs[n]]
    terms = terms or [[None if each is None else zeros_like(each) for each in slots]]
    biases = [tangents[3], None]
    return total(mix(*term, b, form, biased, apart) for term, b in zip(terms, biases))


@mix.register_batch
def _batch(size: int, batched: tuple, *arguments: Any) -> Array:
    x, w, z, b, form, biased, apart = arguments
    x, z = stacked(size, batched[0], x), stacked(size, batched[2], z)
    b = aligned(b, x.ndim - 1) if batched[3] else b
    if form.shared and not apart and w is not None and not batched[1]:
        return mix(x, w, z, b, form, biased)
    return mix(x, stacked(size, batched[1], w), z, b, form, biased, apart + 1)


@mix.register_reference
def _reference(
    x: np.ndarray,
    w: np.ndarray,
    z: np.ndarray,
    b: np.ndarray,
    form: Form,
    biased: tuple,
    apart: int,
) -> np.ndarray:
    if form.shared and apart:
        raise ValueError("Linear: the reference takes one set of shared weights")
    leading = (z if x is None else x).shape[:-1]
    slots, shapes, count = {X: x, W: w, Z: z}, _shapes(form, leading), math.prod(leading)
    (wanted,) = (slot for slot, each in slots.items() if each is None)
    slots[wanted] = np.zeros(shapes[wanted])
    x, w, z = (each.reshape(_shapes(form, (count,))[slot]) for slot, each in slots.items())
    out = partials_reference(x, np.ones((count, 1)), w, z, form, None, (wanted,))[0]
    out = out.reshape(shapes[wanted])
    for target, own in _bias_pieces(() if b is None else biased):
        out[..., target] += b[..., own]
    return out


@mix.register_samples
def _samples(rng: np.random.Generator) -> Iterator[tuple]:
    one = Segment(0, 1, 1, 1, 1)
    scalars = Path(
        Segment(0, 3, 1, 1, 1), one, Segment(0, 6, 1, 1, 1), Segment(0, 2, 1, 1, 1), "uvw", 0.5
    )
    vectors = Path(
        Segment(3, 2, 3, 3, 1), one, Segment(6, 2, 1, 1, 1), Segment(3, 1, 3, 3, 1), "uvw", 2.0
    )
    for shared in (True, False):
        shapes = ((5, 9), (8,) if shared else (5, 8), (2,))
        x, w, b = (rng.standard_normal(shape, np.float32) for shape in shapes)
        yield x, w, None, b, form_of((scalars, vectors), (9, 1, 8, 6), shared), ((0, 2),)
