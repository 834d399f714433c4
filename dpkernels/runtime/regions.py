"""Finding which arrays share memory."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from dpkernels.runtime.strided import Strided

T = TypeVar("T")


@dataclass(slots=True)
class Cluster(Generic[T]):
    low: int
    high: int
    members: list[T]


class Clusters(Generic[T]):
    """Ranges of addresses, joined along every chain of overlaps."""

    def __init__(self) -> None:
        self._lows: list[int] = []
        self._highs: list[int] = []
        self._clusters: list[Cluster[T]] = []

    def __iter__(self) -> Iterator[Cluster[T]]:
        return iter(self._clusters)

    def _span(self, low: int, high: int) -> slice:
        return slice(bisect.bisect_right(self._highs, low), bisect.bisect_left(self._lows, high))

    def near(self, low: int, high: int) -> list[Cluster[T]]:
        return self._clusters[self._span(low, high)] if low < high else []

    def add(self, low: int, high: int, member: T) -> None:
        if low == high:
            return
        members: list[T] = []
        for cluster in self._clusters[span := self._span(low, high)]:
            low, high = min(low, cluster.low), max(high, cluster.high)
            members, fewer = sorted((members, cluster.members), key=len, reverse=True)
            members += fewer
        members.append(member)
        self._lows[span], self._highs[span] = [low], [high]
        self._clusters[span] = [Cluster(low, high, members)]


class Regions(Generic[T]):
    """Arrays with labels. It keeps no memory alive."""

    def __init__(self) -> None:
        self._labels: dict[tuple, list[T]] = {}
        self._clusters: Clusters[tuple[Strided, list[T]]] = Clusters()

    def __bool__(self) -> bool:
        return bool(self._labels)

    def touches(self, array: Strided) -> bool:
        """Whether its addresses, gaps included, meet those of another."""
        return bool(self._clusters.near(*array.byte_range()))

    def add(self, array: Strided, label: T) -> None:
        if (labels := self._labels.get(array.elements)) is None:
            labels = self._labels[array.elements] = []
            self._clusters.add(*array.byte_range(), (array.on(None), labels))
        labels.append(label)

    def sharing(self, array: Strided) -> list[list[T]]:
        """The labels of each array that has an element in common with this one."""
        return [
            labels
            for cluster in self._clusters.near(*array.byte_range())
            for member, labels in cluster.members
            if labels and member.shares_elements(array)
        ]
