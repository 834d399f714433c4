"""A directed graph, checked and indexed once for any number of convolutions."""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dpkernels.core.placement import Placement
from dpkernels.core.registry import custom_op
from dpkernels.core.signatures import Holder
from dpkernels.core.tracer import Tracer, innermost
from dpkernels.functions.elementwise.catalogue import where
from dpkernels.functions.elementwise.op import fixed
from dpkernels.functions.indexing.grouping import Groups, RowIndex
from dpkernels.functions.indexing.sorting import POSITION_BITS, POSITION_MASK
from dpkernels.functions.shapes import concatenate
from dpkernels.kernels.kernel import builtin_kernel, serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.expression import Symbol, apply
from dpkernels.language.types import Item, Memory
from dpkernels.plumbing.pickling import Immutable
from dpkernels.plumbing.trees import tree_map
from dpkernels.runtime import arrays, devices, modes
from dpkernels.runtime.backend import Device
from dpkernels.runtime.devices import DeviceLike
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import Number

_CLEARERS = 4  # work-items that share a row of padding


@builtin_kernel
def list_links(item: Item, by_receiver: Memory, senders: Memory, links: Memory) -> None:
    at = item.get_id(0)
    edge = by_receiver[at] & POSITION_MASK
    links[at, 0], links[at, 1] = edge, senders[edge] >> POSITION_BITS


def _marked(records: Symbol, live: Symbol, padding: Symbol) -> Symbol:
    edge = apply("bitwise_and", records, POSITION_MASK)
    return where(edge < live, records, padding + edge)


_with_padding = fixed(_marked, "mark_padding")


@serial_kernel
def clear_padding(item: Item, receivers: Memory, nodes: int, first: Memory, second: Memory) -> None:
    edge = item.get_id(0)
    if receivers[edge] >> POSITION_BITS == nodes:
        for column in range(item.get_id(1), first.shape[1], _CLEARERS):
            first[edge, column] = 0
        for column in range(item.get_id(1), second.shape[1], _CLEARERS):
            second[edge, column] = 0


class Edges(NamedTuple):
    """A graph's indices on a device. `links` holds (edge, sender), ordered by receiver, and
    `back_links` (edge, receiver), ordered by sender.

    If it is `padded`, some edges may be in no node's group. Under `vmap`, graphs that differ by
    example have no groups or links until they are joined.
    """

    receivers: RowIndex
    senders: RowIndex
    links: Array | None
    back_links: Array | None
    padded: bool

    @property
    def size(self) -> int:
        return self.senders.size

    def clear_padding(self, found: Sequence[Array]) -> None:
        """In the body of an op, of at most two arrays with a row for each edge."""
        if self.padded and found:
            extent, (records, nodes, _) = (self.size, _CLEARERS), self.receivers
            launch(clear_padding, extent, records, nodes, found[0], found[-1])

    def joined(self, size: int, batched: bool) -> "Edges":
        """For a batch rule: the examples' graphs as the parts of one."""
        ends = [each.joined(size, batched) for each in (self.receivers, self.senders)]
        if max(each.rows for each in ends) > POSITION_MASK:
            raise ValueError(f"vmap: {size:,} graphs have more than 2**31 - 1 nodes in all")
        if any(isinstance(each.records, Tracer) for each in ends):
            return Edges(ends[0], ends[1], None, None, self.padded)
        return _assembled(_link_edges(*ends), ends[0].rows, ends[1].rows, self.padded)


def _assembled(found: Sequence[Array], nodes: int, senders: int, padded: bool) -> Edges:
    receiving = RowIndex(found[0], nodes, Groups(*found[1:3]))
    sending = RowIndex(found[3], senders, Groups(*found[4:6]))
    return Edges(receiving, sending, found[6], found[7], padded)


def _ends(rows: Array, cols: Array, nodes: int, senders: int, live: object) -> list[RowIndex]:
    ends = [RowIndex.of("Graph", *x) for x in (("rows", rows, nodes), ("cols", cols, senders))]
    if live is None:
        return ends
    return [RowIndex(_with_padding(x.records, live, x.rows << POSITION_BITS), x.rows) for x in ends]


@custom_op("dk::_link_edges", prepared=True)
def _link_edges(receivers: RowIndex, senders: RowIndex) -> tuple[Array, ...]:
    incoming, outgoing, count = receivers.grouped(), senders.grouped(), senders.size
    links = [
        arrays.empty((count, 2), np.int32, arrays.device_of(x.records))
        for x in (incoming, outgoing)
    ]
    launch(list_links, count, incoming.records, senders.records, links[0])
    launch(list_links, count, outgoing.records, receivers.records, links[1])
    return receivers.records, *incoming, senders.records, *outgoing, *links


@custom_op("dk::_index_edges", prepared=True)
def _index_edges(
    rows: Array, cols: Array, nodes: int, senders: int, live: int | Number | None
) -> tuple[Array, ...]:
    return _link_edges(*_ends(rows, cols, nodes, senders, live))


def edges_in_order(rows: Array, cols: Array, nodes: int, senders: int, live: Array) -> Edges:
    """For rows that rise up to the padding, which starts at the one element of `live`."""
    receiving, sending = _ends(rows, cols, nodes, senders, live)
    return _assembled(_link_edges(receiving.in_order(), sending), nodes, senders, True)


@_link_edges.register_reference
def _links_reference(a: RowIndex, b: RowIndex) -> tuple:
    return _reference(a.to_numpy(), b.to_numpy(), a.rows, b.rows, None)


@_link_edges.register_samples
def _links_samples(rng: np.random.Generator) -> list[list[RowIndex]]:
    rows, cols = map(arrays.asarray, rng.integers(0, 9, (2, 30)))
    return [_ends(rows, cols, 9, 10, 25)]


@_index_edges.register_reference
def _reference(
    rows: np.ndarray, cols: np.ndarray, nodes: int, senders: int, live: int | None
) -> tuple:
    if live is not None:
        rows, cols = (
            np.where(np.arange(len(x)) < live, x, n) for x, n in ((rows, nodes), (cols, senders))
        )
    found: list[np.ndarray] = []
    for ids, count in ((rows, nodes), (cols, senders)):
        records = ids.astype(np.int64) << POSITION_BITS | np.arange(ids.size)
        found += [records, np.sort(records), np.searchsorted(np.sort(ids), np.arange(count + 1))]
    for near, far in ((rows, cols), (cols, rows)):
        found.append(np.stack([order := np.argsort(near, kind="stable"), far[order]], 1))
    return tuple(found)


_index_edges.register_samples(
    lambda rng: [(*rng.integers(0, 300, (2, 700)), 300, 310, live) for live in (None, 500)]
)


def edges_of(rows: Array, cols: Array, nodes: int, senders: int, live: int | None = None) -> Edges:
    if isinstance(rows, Tracer) or isinstance(cols, Tracer):
        receiving, sending = _ends(rows, cols, nodes, senders, live)
        return Edges(receiving, sending, None, None, live is not None)
    found = _index_edges(rows, cols, nodes, senders, live)
    return _assembled(found, nodes, senders, live is not None)


def _padded(ends: Array, capacity: int) -> Array:
    if not arrays.is_device_array(innermost(ends)):  # on the host, so that the device sees one size
        given = np.asarray(ends, None if len(ends) else np.int64)
        return np.concatenate([given, np.zeros(capacity - len(given), given.dtype)])
    return concatenate(
        [ends, arrays.zeros(capacity - len(ends), ends.dtype, arrays.device_of(ends))]
    )


class Graph(Holder, Immutable):
    """Edge e brings a message from node `cols[e]` to node `rows[e]`. Any order will do.

    `num_senders` above `num_nodes` allows ghost atoms, which send and do not receive. With a
    `capacity`, `num_edges` is that, and the edges past those given carry nothing. The graph keeps
    its own copy of the indices.
    """

    def __init__(
        self,
        rows: Array,
        cols: Array,
        num_nodes: int,
        num_senders: int | None = None,
        *,
        device: DeviceLike = None,
        capacity: int | None = None,
    ) -> None:
        nodes = operator.index(num_nodes)
        senders = nodes if num_senders is None else operator.index(num_senders)
        if not all(0 <= count <= POSITION_MASK for count in (nodes, senders)):
            raise ValueError(
                f"Graph: node counts must be from 0 to 2**31 - 1, got {num_nodes} and {num_senders}"
            )
        shapes, live = [np.shape(rows), np.shape(cols)], None  # type: ignore[arg-type]
        if len(shapes[0]) != 1 or shapes[0] != shapes[1]:
            raise ValueError(
                f"Graph: rows and cols must be 1-D and of one length, got the shapes {shapes}"
            )
        if capacity is not None:
            (live,), most = shapes[0], POSITION_MASK if nodes and senders else 0
            if not live <= operator.index(capacity) <= most:
                raise ValueError(
                    f"Graph: capacity must be from its {live} edges to {most}, got {capacity}"
                )
            rows, cols = _padded(rows, capacity), _padded(cols, capacity)
        home = None if device is None else ("the graph", devices.device(device))
        rows, cols = Placement("Graph", home, rows=rows, cols=cols).arrays
        self._hold(edges_of(rows, cols, nodes, senders, live))

    def _hold(self, edges: Edges) -> None:
        self.num_nodes, self.num_senders = edges.receivers.rows, edges.senders.rows
        self.num_edges, self._first = edges.size, edges
        self._placed = {arrays.device_of(edges.senders.records).context: edges}

    @property
    def held(self) -> tuple:
        return (self._first,)

    @classmethod
    def holding(cls, held: Sequence[Edges]) -> "Graph":
        graph = cls.__new__(cls)
        graph._hold(*held)
        return graph

    def __repr__(self) -> str:
        return f"Graph({self.num_nodes} nodes, {self.num_senders} senders, {self.num_edges} edges)"

    def __reduce__(self) -> tuple[Callable[..., "Graph"], tuple[object, ...]]:
        return Graph.holding, (self.held,)

    def for_senders(self, x: Array) -> Array:
        """What a convolution reads for x. A part of a larger graph adds its ghosts' rows here."""
        return x

    def edges(self, device: Device) -> Edges:
        if device.context not in self._placed:
            with modes.changed(recording=None):
                self._placed[device.context] = tree_map(
                    lambda x: arrays.asarray(x, device=device) if arrays.is_array(x) else x,
                    self._first,
                )
        return self._placed[device.context]
