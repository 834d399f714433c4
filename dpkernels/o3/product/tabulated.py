"""A convolution whose weights are read from a table, so that none is stored for an edge.

Edge e has the weights sum_k b[e, k] table[knots[e] + k]. The form is linear in b, which takes the
slot of w. The edges must be in the order of their receivers, with any padding last.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dpkernels import language as dl
from dpkernels.core.registry import custom_op
from dpkernels.functions.elementwise.catalogue import add, clip, contiguous, multiply, total
from dpkernels.functions.indexing.segments import segment_sum
from dpkernels.functions.shapes import split
from dpkernels.kernels.kernel import serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Memory
from dpkernels.o3.product.form import Form, Path, Segment, W, X, Y, Z, form_of
from dpkernels.o3.product.graph import Edges, edges_of
from dpkernels.o3.product.kernels import channelwise, channelwise_backward, channelwise_forward
from dpkernels.o3.product.kernels.channelwise import TAPS
from dpkernels.o3.product.partials import partials, partials_reference
from dpkernels.o3.product.tensor_product import TensorProduct
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array

# The backward pass leaves dx and dy per edge before it sums them. It takes this much at a time.
SCRATCH_BYTES = 1 << 28
_SUMMED_LANES = {"cpu": 128, "gpu": 4}


@serial_kernel
def sum_by_sender(
    item: Item, per_edge: Memory, links: Memory, starts: Memory, low: int, high: int, dx: Memory,
    lanes: dl.constexpr,
) -> None:  # fmt: skip
    width = dx.shape[1]
    vectors = (width + lanes - 1) // lanes
    sender, column = item.get_id(0) // vectors, item.get_id(0) % vectors * lanes
    found, changes = dl.full(lanes, 0, dx.dtype), low == 0
    for at in range(starts[sender], starts[sender + 1]):
        edge = links[at, 0]
        if low <= edge < high:
            found += dl.load(per_edge, (edge - low) * width + column, lanes, 1, width - column)
            changes = True
    if changes:
        if low > 0:
            found += dl.load(dx, sender * width + column, lanes, 1, width - column)
        dl.store(dx, sender * width + column, found, 1, width - column)


@serial_kernel
def sum_slots(
    item: Item, partial: Memory, slots: int, starts: Memory, low: int, dy: Memory, db: Memory
) -> None:
    at, column = item.get_id(0), item.get_id(1)
    width, found = dy.shape[1] + db.shape[1], dl.full(1, 0, dy.dtype)
    if low + at < starts[starts.size - 1]:
        for slot in range(slots):
            found += partial[(at * slots + slot) * width + column]
    if column < dy.shape[1]:
        dy[low + at, column] = found
    else:
        db[low + at, column - dy.shape[1]] = found


def tabulated_form(product: TensorProduct) -> Form | None:
    """None, unless it is channelwise with weights for each edge."""
    form = product._form
    weighted = bool(form.paths) and all(path.w for path in form.paths) and not form.shared
    return form if weighted and channelwise.as_channelwise(form, False) is not None else None


def _expect_shapes(given: Sequence[Array | None], table: Array, form: Form, edges: Edges) -> None:
    rows = (edges.senders.rows, edges.size, edges.size, edges.receivers.rows)
    wanted = [*zip(rows, (form.dims[X], form.dims[Y], TAPS, form.dims[Z])), (edges.size,)]
    wanted.append((max(len(table), TAPS), form.dims[W]))
    dtypes = [*[table.dtype] * 4, np.dtype(np.int32), table.dtype]
    for array, shape, dtype in zip([*given, table], wanted, dtypes):
        if array is not None and (array.shape, array.dtype) != (shape, dtype):
            raise ValueError(
                f"a tabulated convolution expected {dtype} of shape {shape}, "
                f"got {array.dtype} of {array.shape}"
            )


@custom_op("dk::_tabulated_convolution", prepared=True)
def tabulated_partials(
    x: Array,
    y: Array,
    b: Array,
    z: Array | None,
    knots: Array,
    table: Array,
    form: Form,
    edges: Edges,
    wanted: tuple,
) -> tuple[Array, ...]:
    """dS/dslot for each wanted slot. A knot outside the table counts as the nearest one in it."""
    _expect_shapes((x, y, b, z, knots), table, form, edges)
    x, y, b, knots, table = map(contiguous, (x, y, b, knots, table))
    device, dtype, nodes = arrays.device_of(x), x.dtype, edges.receivers.rows
    options = (True, device.tuning, dtype.itemsize)
    fast, graph = channelwise.as_channelwise(form, False), edges.receivers.grouped().starts
    found: dict[int, Array] = {}

    def run(generated: channelwise.Generated, *arguments: object) -> None:
        group = (1, channelwise.WARP) if device.tuning == "gpu" else None
        extent = (generated.layers, nodes * generated.members)
        launch(generated.kernel, extent, x, y, table, *arguments, local_size=group)

    def new(rows: int, slot: int) -> Array:
        make = arrays.allocate if form.covers(slot) else arrays.zeros
        return make((rows, form.dims[slot]), dtype, device)

    if Z in wanted:
        found[Z], generated = new(nodes, Z), channelwise_forward.forward(fast, *options, True)
        run(generated, edges.links, graph, found[Z], b, knots, 0, edges.size)
    if set(wanted) - {Z}:
        slots = (X, Y, W) if X in wanted else (Y, W)
        generated = channelwise_backward.backward(fast, slots, *options, False, True)
        width = form.dims[Y] + TAPS
        per_edge = dtype.itemsize * (generated.slots * width + form.dims[X] * (X in wanted))
        span = max(min(SCRATCH_BYTES // per_edge, edges.size), 1)
        dx = new(span, X) if X in wanted else None
        dy = arrays.allocate((span * generated.slots * width,), dtype, device)
        given = {X: x, Y: y, W: b}
        found.update({slot: arrays.allocate(given[slot].shape, dtype, device) for slot in slots})
        lanes, z = _SUMMED_LANES[device.tuning], contiguous(z)
        for low in range(0, max(edges.size, 1), span):
            high = min(low + span, edges.size)
            run(generated, z, edges.links, graph, dx, dy, None, b, knots, low, high)
            sums = (dy, generated.slots, graph, low, found[Y], found[W])
            launch(sum_slots, (high - low, width), *sums)
            if X in wanted:
                extent, starts = len(x) * -(-form.dims[X] // lanes), edges.senders.grouped().starts
                launch(
                    sum_by_sender, extent, dx, edges.back_links, starts, low, high, found[X], lanes
                )
    return tuple(found[slot] for slot in wanted)


tabulated_partials.rules.takes_absent_cotangents = True


def _table_gradient(slots: list[Array], knots: Array, table: Array, *graph: Any) -> Array | None:
    x, y, b, z = slots
    unused = arrays.zeros((len(b), table.shape[1]), table.dtype, arrays.device_of(table))
    (dw,), first = partials(x, y, unused, z, *graph, (W,)), clip(knots, 0, len(table) - TAPS)
    return total(
        segment_sum(multiply(share, dw), add(first, k), len(table))
        for k, share in enumerate(split(b, TAPS, 1))
    )


@tabulated_partials.register_vjp
def _gradient(cotangents: tuple, out: tuple, *arguments: Any, needs: Sequence[bool]) -> list[Any]:
    """As for `partials`: sum(t * dS/dslot) is S with t in that slot."""
    *slots, knots, table, form, edges, wanted = arguments
    terms: list[list[Array | None]] = [[] for _ in arguments]
    for slot, cotangent in zip(wanted, cotangents):
        if cotangent is None:
            continue
        changed = [cotangent if n == slot else each for n, each in enumerate(slots)]
        if others := tuple(n for n in (X, Y, W, Z) if needs[n] and n != slot):
            parts = tabulated_partials(*changed, knots, table, form, edges, others)
            for n, part in zip(others, parts):
                terms[n].append(part)
        if needs[5]:
            terms[5].append(_table_gradient(changed, knots, table, form, edges))
    return [total(each) for each in terms]


@tabulated_partials.register_jvp
def _tangents(moved: tuple, out: tuple, *arguments: Any, needs: Sequence[bool]) -> tuple:
    """dS/dslot is linear in the table and in each other slot."""
    *given, wanted = arguments

    def term(slot: int, n: int) -> Array:
        return tabulated_partials(*given[:n], moved[n], *given[n + 1 :], (slot,))[0]

    moving = [n for n, needed in enumerate(needs) if needed]
    return tuple(total(term(slot, n) for n in moving if n != slot) for slot in wanted)


@tabulated_partials.register_reference
def _reference(*arguments: Any) -> tuple:
    x, y, b, z, knots, table, form, edges, wanted = arguments
    taps = table[np.clip(knots, 0, len(table) - TAPS)[:, None] + np.arange(TAPS)]
    found = partials_reference(x, y, np.einsum("ek,ekw->ew", b, taps), z, form, edges, wanted)
    return tuple(
        np.einsum("ew,ekw->ek", each, taps) if slot == W else each
        for slot, each in zip(wanted, found)
    )


@tabulated_partials.register_samples
def _samples(rng: np.random.Generator) -> Iterator[Sequence[object]]:
    x, y, z = Segment(0, 2, 3, 3, 1), Segment(0, 1, 3, 3, 1), Segment(0, 2, 3, 3, 1)
    form = form_of((Path(x, y, Segment(0, 2, 1, 1, 1), z, "uvu", 1.0),), (6, 3, 2, 6), False)
    rows, cols = rng.integers(0, 3, (2, 7))
    edges = edges_of(arrays.asarray(np.sort(rows)), arrays.asarray(cols), 3, 3, live=6)
    *slots, table = (rng.standard_normal(s, np.float32) for s in ((3, 6), (7, 3), (7, 4), (9, 2)))
    yield *slots, None, rng.integers(-1, 8, 7, np.int32), table, form, edges, (Z,)
