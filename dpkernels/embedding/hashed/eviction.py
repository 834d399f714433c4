"""Finding a table's least recently used rows. Among rows of one age, the smaller id goes first."""

from collections.abc import Callable

import numpy as np

from dpkernels.functions.indexing.segments import take
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array

_SHARE = 16  # one pass over the stamps lists a sixteenth of the rows


class Oldest:
    """A list of the oldest rows and their stamps. A row that is used again becomes younger than
    all of them, so those whose stamps stand are still the oldest, and in order."""

    def __init__(self) -> None:
        self._rows = self._stamps = self._ids = np.zeros(0, np.int64)

    def _list(self, stamps: Array, all_ids: Array, least: int, clock: int) -> None:
        host = arrays.asnumpy(stamps)
        count = max(least, len(host) // _SHARE)
        rows = np.flatnonzero(host <= min(np.partition(host, count - 1)[count - 1], clock - 1))
        order = np.lexsort((ids := arrays.asnumpy(take(all_ids, rows)), host[rows]))
        self._rows, self._stamps, self._ids = rows[order], host[rows[order]], ids[order]

    def take(
        self, count: int, stamps: Array, all_ids: Callable[[], Array], clock: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The places among `stamps` and the ids of that many rows, all older than the clock."""
        reach, standing = count, np.zeros(0, np.int64)
        while len(standing) < count and len(self._rows) >= reach:
            reach *= 2
            now = arrays.asnumpy(take(stamps, self._rows[:reach]))
            standing = np.flatnonzero(now == self._stamps[:reach])[:count]
        if len(standing) < count:
            self._list(stamps, all_ids(), count, clock)
            standing = np.arange(count)
        found, left = (self._rows[standing], self._ids[standing]), slice(standing[-1] + 1, None)
        self._rows, self._stamps, self._ids = self._rows[left], self._stamps[left], self._ids[left]
        return found
