"""A directed graph, checked and indexed once for any number of convolutions."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from dpkernels.core.placement import Placement
from dpkernels.functions.indexing.grouping import POSITION_BITS, POSITION_MASK
from dpkernels.functions.indexing.segments import RowIndex
from dpkernels.kernels.kernel import kernel
from dpkernels.kernels.launch import launch
from dpkernels.plumbing.pickling import Immutable
from dpkernels.runtime import arrays, devices
from dpkernels.runtime.interface import Device


@kernel
def list_links(item: Any, by_receiver: Any, senders: Any, links: Any) -> None:
    at = item.get_id(0)
    edge = by_receiver[at] & POSITION_MASK
    links[at, 0], links[at, 1] = edge, senders[edge] >> POSITION_BITS


class Edges:
    """A graph's indices on one device."""

    def __init__(self, rows: Any, cols: Any, nodes: int, senders: int) -> None:
        self.receivers = RowIndex("Graph", "rows", rows, nodes)
        self.senders = RowIndex("Graph", "cols", cols, senders)
        self.count = rows.size

    @functools.cached_property
    def links(self) -> Any:
        """(edge, sender) pairs, in the order of the receivers."""
        links = arrays.empty((self.count, 2), np.int32, arrays.device_of(self.senders.records))
        launch(list_links, self.count, self.receivers.groups.records, self.senders.records, links)
        return links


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
        self._first = Edges(rows, cols, self.num_nodes, self.num_senders)
        self._placed = {call.device._context: self._first}

    def __repr__(self) -> str:
        return f"Graph({self.num_nodes} nodes, {self.num_senders} senders, {self.num_edges} edges)"

    def __reduce__(self) -> tuple[Callable[..., "Graph"], tuple[object, ...]]:
        ends = (index.to_numpy() for index in (self._first.receivers, self._first.senders))
        build = functools.partial(Graph, device=arrays.device_of(self._first.senders.records))
        return build, (*ends, self.num_nodes, self.num_senders)

    def _on(self, device: Device) -> Edges:
        if device._context not in self._placed:
            ends = (
                arrays.upload(index.to_numpy(), device)
                for index in (self._first.receivers, self._first.senders)
            )
            self._placed[device._context] = Edges(*ends, self.num_nodes, self.num_senders)  # type: ignore[call-arg]
        return self._placed[device._context]
