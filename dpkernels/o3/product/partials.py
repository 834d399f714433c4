"""The op behind every tensor product and convolution: chosen partial derivatives of a form."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dpkernels import language as dl
from dpkernels.core.registry import custom_op
from dpkernels.functions import reductions
from dpkernels.functions.elementwise.catalogue import add, contiguous, total
from dpkernels.functions.indexing.segments import sum_rows
from dpkernels.functions.views import aligned, broadcast_to, folded, unfolded
from dpkernels.kernels.kernel import builtin_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Memory
from dpkernels.o3.product.form import Form, Path, Segment, W, X, Y, Z, form_of
from dpkernels.o3.product.graph import Edges, edges_of
from dpkernels.o3.product.kernels import (
    channelwise,
    channelwise_backward,
    channelwise_forward,
    general,
)
from dpkernels.runtime import arrays
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array, Shape

_SHARED_ROWS = {"cpu": 32, "gpu": 1024}  # partial sums of a shared weight's gradient
_EDGES = 5  # the position of that argument


@builtin_kernel
def permute_columns(item: Item, x: Memory, order: Memory, out: Memory) -> None:
    row, column = item.get_id(0), item.get_id(1)
    out[row, column] = x[row, dl.uint32(order[column])]


@functools.lru_cache(maxsize=1024)
def _transposition(form: Form, back: bool, context: object, device: Device) -> Array | None:
    """The columns of x in `ir_mul`, where a vector of channels is one load; None if they are so."""
    order = np.arange(form.dims[X], dtype=np.int32)
    for x in {path.x for path in form.paths}:
        order[x.offset : x.offset + x.mul * x.dim] = np.add.outer(
            x.offsets, np.arange(x.mul) * x.channel_step
        ).ravel()
    if (np.diff(order) == 1).all():
        return None
    return arrays.constant(np.argsort(order).astype(np.int32) if back else order, device)


def _transposed(form: Form, x: Array, back: bool) -> Array:
    device = arrays.device_of(x)
    order = _transposition(form, back, device.context, device)
    if order is None:
        return x
    out = arrays.allocate(x.shape, x.dtype, device)
    launch(permute_columns, x.shape, x, order, out)
    return out


class _Call:
    def __init__(self, form: Form, edges: Edges | None, slots: Sequence[Any]) -> None:
        self.form, self.edges = form, edges
        self.slots = [None if each is None else contiguous(each) for each in slots]
        self.dtype, self.device = slots[X].dtype, arrays.device_of(slots[X])
        self.tuning = self.device.tuning
        self._options = (edges is not None, self.tuning, self.dtype.itemsize)
        self.count = slots[Y].shape[0] if edges is None else edges.size
        for slot, array in enumerate(self.slots):
            if array is not None and (array.shape, array.dtype) != (self.shape(slot), self.dtype):
                raise ValueError(
                    f"a tensor product expected {self.dtype} of shape {self.shape(slot)}, "
                    f"got {array.dtype} of {array.shape}"
                )

    def shape(self, slot: int) -> Shape:
        if slot == W and self.form.shared:
            return (self.form.dims[W],)
        ends = (
            {} if self.edges is None else {X: self.edges.senders.rows, Z: self.edges.receivers.rows}
        )
        return ends.get(slot, self.count), self.form.dims[slot]

    def new(self, shape: Shape, zeroed: bool) -> Array:
        return (
            arrays.zeros(shape, self.dtype, self.device)
            if zeroed
            else arrays.allocate(shape, self.dtype, self.device)
        )

    def by_channel(self, wanted: tuple[int, ...]) -> dict[int, Array]:
        found = self._backward(others) if (others := tuple(n for n in wanted if n != Z)) else {}
        if Z in wanted:
            found[Z] = self.new(self.shape(Z), not self.form.covers(Z))
            generated = channelwise_forward.forward(self._fast(False), *self._options)
            self._run(generated, Z, self._x, *self.slots[Y:Z], *self._graph(False), found[Z])
        return found

    @functools.cached_property
    def _x(self) -> Array | None:
        x = self.slots[X]
        return x if self.edges is None or x is None else _transposed(self.form, x, back=False)

    def _fast(self, by_sender: bool) -> Form | None:
        return channelwise.as_channelwise(self.form, self.edges is not None and not by_sender)

    def _graph(self, by_sender: bool) -> tuple[Array | None, Array | None]:
        if (edges := self.edges) is None:
            return None, None
        if by_sender:
            return edges.back_links, edges.senders.grouped().starts
        return edges.links, edges.receivers.grouped().starts

    def _backward(self, wanted: tuple[int, ...]) -> dict[int, Array]:
        form, edges = self.form, self.edges
        # By receiver, an edge reads x, and writes and reads its dx. By sender it reads z instead.
        narrow = form.dims[Z] <= 3 * form.dims[X]
        by_sender = edges is not None and self.tuning == "gpu" and X in wanted and narrow
        generated = channelwise_backward.backward(
            self._fast(by_sender), wanted, *self._options, by_sender
        )
        shapes = {
            X: self.shape(X) if by_sender else (self.count, form.dims[X]),
            Y: (self.count * generated.slots * form.dims[Y],),
            W: self.shape(W),
        }
        found = {n: self.new(shapes[n], n != Y and not form.covers(n)) for n in wanted}
        inputs = [self.slots[X] if by_sender else self._x, *self.slots[Y:], *self._graph(by_sender)]
        self._run(generated, X if by_sender else Z, *inputs, *map(found.get, (X, Y, W)))
        if X in found and edges is not None and not by_sender:
            found[X] = _transposed(form, sum_rows(found[X], edges.senders), back=True)
        if Y in found and generated.slots > 1:
            found[Y] = reductions.sum(
                arrays.view(found[Y], (self.count, generated.slots, form.dims[Y])), 1
            )
        elif Y in found:
            found[Y] = arrays.view(found[Y], self.shape(Y))
        if edges is not None:
            edges.clear_padding([found[slot] for slot in (Y, W) if slot in found])
        return found

    def _run(self, generated: channelwise.Generated, rows_of: int, *arguments: object) -> None:
        group = (1, channelwise.WARP) if self.tuning == "gpu" else None
        extent = (generated.layers, self.shape(rows_of)[0] * generated.members)
        launch(generated.kernel, extent, *arguments, local_size=group)

    def by_path(self, slot: int) -> Array:
        form, edges, span, shape = self.form, self.edges, 1, self.shape(slot)
        if not any(path[slot] for path in form.paths):
            return self.new(shape, True)
        if summed := slot == W and form.shared:
            span = max(-(-self.count // _SHARED_ROWS[self.tuning]), 1)
            shape = (-(-self.count // span), *shape)
        graph: list[Array | None] = [None] * 4
        if edges is not None:
            graph[:2] = edges.senders.records, edges.receivers.records
            graph[2:] = (edges.senders if slot == X else edges.receivers).grouped()
        out, inputs = (
            self.new(shape, True),
            [None if n == slot else each for n, each in enumerate(self.slots)],
        )
        generated = general.partial_kernel(form, slot, edges is not None, self.tuning)
        launch(
            generated, shape[0] * general.TEAM[self.tuning], *inputs, *graph, span, self.count, out
        )
        return reductions.sum(out, 0) if summed else out


@custom_op("dk::_tensor_product", prepared=True)
def partials(
    x: Array,
    y: Array,
    w: Array | None,
    z: Array | None,
    form: Form,
    edges: Edges | None,
    wanted: tuple,
) -> tuple[Array, ...]:
    """dS/dslot for each wanted slot. `z` may be None if only its own partial is wanted."""
    call, found = _Call(form, edges, (x, y, w, z)), {}
    if form.paths and channelwise.as_channelwise(form, False) is not None:
        found = call.by_channel(tuple(slot for slot in wanted if slot != W or not form.shared))
    return tuple(found[slot] if slot in found else call.by_path(slot) for slot in wanted)


partials.rules.takes_absent_cotangents = True
partials.rules.private = (_EDGES,)


@partials.register_vjp
def _gradient(cotangents: tuple, out: tuple, *arguments: Any, needs: Sequence[bool]) -> list[Any]:
    """sum(t * dS/dslot) is S with t in that slot, whose other partials are the gradients."""
    *slots, form, edges, wanted = arguments
    totals: list[Any] = [None] * len(arguments)
    for slot, cotangent in zip(wanted, cotangents):
        others = tuple(n for n in (X, Y, W, Z) if needs[n] and n != slot)
        if cotangent is not None and others:
            changed = [cotangent if n == slot else each for n, each in enumerate(slots)]
            acting = form.weighted_part if slot == W else form
            for n, part in zip(others, partials(*changed, acting, edges, others)):
                totals[n] = part if totals[n] is None else add(totals[n], part)
    return totals


@partials.register_jvp
def _tangent(tangents: tuple, out: tuple, *arguments: Any, needs: Sequence[bool]) -> list[Any]:
    """Each partial is linear in each other slot."""
    *slots, form, edges, wanted = arguments
    terms: dict[int, list[Array]] = {slot: [] for slot in wanted}
    for slot in (X, Y, W, Z):
        if needs[slot] and (others := tuple(n for n in wanted if n != slot)):
            changed = [tangents[slot] if n == slot else each for n, each in enumerate(slots)]
            acting = form.weighted_part if slot == W else form
            for n, part in zip(others, partials(*changed, acting, edges, others)):
                terms[n].append(part)
    return [total(terms[slot]) for slot in wanted]


@partials.register_batch
def _batch(size: int, batched: tuple, *arguments: Any) -> tuple[Array, ...]:
    """The examples' rows end to end, and their graphs side by side. Where each example has shared
    weights of its own, or their gradient, its rows all get a copy."""
    x, y, w, z, form, edges, wanted = arguments
    rows = dict.fromkeys((X, Y, W, Z), count := y.shape[-2])
    if spreads := form.shared and w is not None and (batched[W] or W in wanted):
        form = form_of(form.paths, form.dims, False)
        w = broadcast_to(aligned(w, 2) if batched[W] else w, (size, count, form.dims[W]))
    if edges is not None:
        rows[X], rows[Z] = edges.senders.rows, edges.receivers.rows
        edges = edges.joined(size, batched[_EDGES])
    x, y, z = (folded(size, batched[n], each) for n, each in ((X, x), (Y, y), (Z, z)))
    w = w if form.shared else folded(size, batched[W] or spreads, w)
    found = zip(wanted, partials(x, y, w, z, form, edges, wanted))
    split = [(slot, unfolded(size, rows[slot], each)) for slot, each in found]
    return tuple(reductions.sum(x, 1) if spreads and slot == W else x for slot, x in split)


def _channels(path: Path) -> list[np.ndarray]:
    """Every term's channel in each slot."""
    mode, sizes = general.MODES[path.mode], general.index_sizes(path.x.mul, path.y.mul, path.z.mul)
    points = np.array(list(itertools.product(*(range(sizes[name]) for name in mode.w))))
    values = dict(zip(mode.w, points.T))
    if "q" in values:
        values["u"], values["v"] = (each[values["q"]] for each in np.triu_indices(sizes["u"], 1))
    return [
        np.ravel_multi_index([values[n] for n in names], [sizes[n] for n in names])
        for names in mode
    ]


@partials.register_reference
def partials_reference(
    x: np.ndarray,
    y: np.ndarray,
    w: np.ndarray | None,
    z: np.ndarray | None,
    form: Form,
    edges: Edges | None,
    wanted: tuple,
) -> tuple:
    every = np.arange(len(y))
    rows = [every, every, 0 * every if form.shared else every, every]
    if edges is not None:
        rows[X], rows[Z] = edges.senders.to_numpy(), edges.receivers.to_numpy()
        rows = [each[rows[Z] < edges.receivers.rows] for each in rows]
    z = (
        np.zeros((len(y) if edges is None else edges.receivers.rows, form.dims[Z]))
        if z is None
        else z
    )
    slots = [x, y, np.zeros(0) if w is None else w, z]
    found = {slot: np.zeros(slots[slot].shape) for slot in wanted}
    for path in form.paths:
        tensor = np.zeros((path.x.dim, path.y.dim, 1, path.z.dim))
        for i, j, k, value in path.terms():
            tensor[i, j, 0, k] = value
        places: dict[int, Any] = {}
        for slot, channels in enumerate(_channels(path)):
            if isinstance(segment := path[slot], Segment):
                places[slot] = (
                    rows[slot][:, None, None],
                    np.add.outer(channels * segment.channel_step, segment.offsets),
                )
        values = {slot: np.atleast_2d(slots[slot])[place] for slot, place in places.items()}
        for slot in found.keys() & places.keys():
            operands = [each for n in places if n != slot for each in (values[n], [4, 5, n])]
            subscripted: list[Any] = [tensor, [X, Y, W, Z], *operands, [4, 5, slot]]
            terms = np.einsum(*subscripted, optimize=True)
            np.add.at(np.atleast_2d(found[slot]), places[slot], terms)
    return tuple(found[slot] for slot in wanted)


@partials.register_samples
def _samples(rng: np.random.Generator) -> Iterator[Sequence[object]]:
    x, y, z = Segment(0, 2, 3, 3, 1), Segment(0, 1, 3, 3, 1), Segment(0, 2, 3, 3, 1)
    form = form_of((Path(x, y, Segment(0, 2, 1, 1, 1), z, "uvu", 1.0),), (6, 3, 2, 6), False)
    rows, cols = map(arrays.asarray, rng.integers(0, 3, (2, 7)))
    edges = edges_of(rows, cols, 3, 3, live=6)
    yield (
        *(rng.standard_normal(shape, np.float32) for shape in ((3, 6), (7, 3), (7, 2))),
        None,
        form,
        edges,
        (Z,),
    )
