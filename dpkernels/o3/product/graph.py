"""A directed graph, checked and indexed once for any number of convolutions."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dpkernels.core.placement import Placement
from dpkernels.core.registry import custom_op
from dpkernels.functions.indexing.grouping import Groups, RowIndex
from dpkernels.functions.indexing.sorting import POSITION_BITS, POSITION_MASK
from dpkernels.kernels.kernel import kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Memory
from dpkernels.plumbing.pickling import Immutable
from dpkernels.runtime import arrays, devices, modes
from dpkernels.runtime.backend import Device
from dpkernels.runtime.geometry import Array


@kernel
def list_links(item: Item, by_receiver: Memory, senders: Memory, links: Memory) -> None:
    at = item.get_id(0)
    edge = by_receiver[at] & POSITION_MASK
    links[at, 0], links[at, 1] = edge, senders[edge] >> POSITION_BITS


class Edges(NamedTuple):
    """A graph's indices on one device. `links` holds (edge, sender), ordered by receiver."""

    receivers: RowIndex
    senders: RowIndex
    links: Array

    @property
    def size(self) -> int:
        return self.senders.size


@custom_op("dk::_index_edges", prepared=True)
def _index_edges(rows: Array, cols: Array, nodes: int, senders: int) -> tuple[Array, ...]:
    ends = [
        RowIndex.of("Graph", *each) for each in (("rows", rows, nodes), ("cols", cols, senders))
    ]
    incoming, outgoing = (each.grouped() for each in ends)
    links = arrays.empty((rows.size, 2), np.int32, arrays.device_of(rows))
    launch(list_links, rows.size, incoming.records, ends[1].records, links)
    return ends[0].records, *incoming, ends[1].records, *outgoing, links


@_index_edges.register_reference
def _reference(rows: np.ndarray, cols: np.ndarray, nodes: int, senders: int) -> tuple:
    found: list[np.ndarray] = []
    for ids, count in ((rows, nodes), (cols, senders)):
        records = ids.astype(np.int64) << POSITION_BITS | np.arange(ids.size)
        found += [records, np.sort(records), np.searchsorted(np.sort(ids), np.arange(count + 1))]
    order = np.argsort(rows, kind="stable")
    return *found, np.stack([order, cols[order]], 1)


_index_edges.register_samples(lambda rng: [(*rng.integers(0, 300, (2, 700)), 300, 310)])


def edges_of(rows: Array, cols: Array, nodes: int, senders: int) -> Edges:
    found = _index_edges(rows, cols, nodes, senders)
    receiving = RowIndex(found[0], nodes, Groups(*found[1:3]))
    return Edges(receiving, RowIndex(found[3], senders, Groups(*found[4:6])), found[6])


class Graph(Immutable):
    """Edge e brings a message from node `cols[e]` to node `rows[e]`. Any order will do.

    `num_senders` above `num_nodes` allows ghost atoms, which send and do not receive. The graph
    keeps its own copy of the indices.
    """

    def __init__(
        self,
        rows: Any,
        cols: Any,
        num_nodes: int,
        num_senders: int | None = None,
        *,
        device: Any = None,
    ) -> None:
        self.num_nodes = operator.index(num_nodes)
        self.num_senders = self.num_nodes if num_senders is None else operator.index(num_senders)
        if not all(0 <= count <= POSITION_MASK for count in (self.num_nodes, self.num_senders)):
            raise ValueError(
                f"Graph: node counts must be from 0 to 2**31 - 1, got {num_nodes} and {num_senders}"
            )
        home = None if device is None else ("the graph", devices.device(device))
        call = Placement("Graph", home, rows=rows, cols=cols)
        rows, cols = call.arrays
        if rows.ndim != 1 or rows.shape != cols.shape:
            raise ValueError(
                "Graph: rows and cols must be 1-D and of one length, "
                f"got {rows.shape} and {cols.shape}"
            )
        self.num_edges = rows.size
        self._first = edges_of(rows, cols, self.num_nodes, self.num_senders)
        self._placed = {call.device.context: self._first}

    def __repr__(self) -> str:
        return f"Graph({self.num_nodes} nodes, {self.num_senders} senders, {self.num_edges} edges)"

    def __reduce__(self) -> tuple[Callable[..., "Graph"], tuple[object, ...]]:
        ends = (index.to_numpy() for index in (self._first.receivers, self._first.senders))
        build = functools.partial(Graph, device=arrays.device_of(self._first.senders.records))
        return build, (*ends, self.num_nodes, self.num_senders)

    def edges(self, device: Device) -> Edges:
        if device.context not in self._placed:
            with modes.changed(recording=None):
                first = self._first
                rows, cols = (arrays.upload(index.to_numpy(), device) for index in first[:2])
                self._placed[device.context] = edges_of(
                    rows, cols, self.num_nodes, self.num_senders
                )
        return self._placed[device.context]
