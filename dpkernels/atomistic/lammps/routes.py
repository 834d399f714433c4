"""Who owns each ghost, and the messages that follow from that.

LAMMPS tells a ghost's id and not its owner. So each id has a keeper, the rank `id % size`, with
whom owners register and others inquire. That happens when LAMMPS has moved atoms between ranks.
In a step, a rank talks only to those that own its ghosts or hold ghosts of its atoms.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from dpkernels.atomistic.stepping.halo import Courier

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


def places_of(wanted: np.ndarray, among: np.ndarray) -> np.ndarray:
    """-1 for those that are absent."""
    if not len(among):
        return np.full(len(wanted), -1)
    order = np.argsort(among)
    found = order[np.searchsorted(among, wanted, sorter=order).clip(max=len(among) - 1)]
    return np.where(among[found] == wanted, found, -1)


def _spans(counts: np.ndarray) -> Iterator[tuple[int, slice]]:
    ends = itertools.pairwise([0, *np.cumsum(counts).tolist()])
    return ((rank, slice(*span)) for rank, span in enumerate(ends) if span[0] < span[1])


class Routes(Courier):
    def __init__(self, comm: "Intracomm") -> None:
        super().__init__()
        self._comm, self._size = comm.Dup(), comm.Get_size()
        self._outgoing: list[tuple[int, slice]] = []
        self._incoming: list[tuple[int, slice]] = []
        self.bytes_sent = self.messages_sent = 0

    def anywhere(self, flag: bool) -> bool:
        total = np.zeros(1, np.int64)
        self._comm.Allreduce(np.array([flag], np.int64), total)
        return bool(total[0])

    def _traded(self, values: np.ndarray, counts: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        received = np.empty(theirs.sum(), np.int64)
        self._comm.Alltoallv([values.astype(np.int64), counts], [received, theirs])
        self.bytes_sent += 8 * int(counts.sum() - counts[self._comm.Get_rank()])
        return received

    def _posted(self, ids: np.ndarray, ranks: np.ndarray) -> tuple[np.ndarray, ...]:
        """The order in which the ids left, how many went to each rank and came from it, and those
        that came."""
        order, counts = np.argsort(ranks, kind="stable"), np.bincount(ranks, minlength=self._size)
        self._comm.Alltoall(counts, theirs := np.empty_like(counts))
        return order, counts, theirs, self._traded(ids[order], counts, theirs)

    def _owners(self, own: np.ndarray, ghosts: np.ndarray) -> np.ndarray:
        *_, registered_counts, registered = self._posted(own, own % self._size)
        order, counts, theirs, asked = self._posted(ghosts, ghosts % self._size)
        ranks = np.repeat(np.arange(self._size), registered_counts)
        owners = np.empty_like(ghosts)
        owners[order] = self._traded(ranks[places_of(asked, registered)], theirs, counts)
        return owners

    def lay_out(self, own: np.ndarray, ghosts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For distinct ids. Returns the ghosts' in the order that their rows will come in, and the
        places among `own` of the rows to send."""
        order, counts, theirs, asked = self._posted(ghosts, self._owners(own, ghosts))
        self._outgoing, self._incoming = list(_spans(theirs)), list(_spans(counts))
        return ghosts[order], places_of(asked, own)

    def carry(self, rows: np.ndarray, into: np.ndarray, homeward: bool) -> None:
        from mpi4py import MPI

        def begun(start: Callable, array: np.ndarray, spans: list[tuple[int, slice]]) -> list:
            return [start([array[span], MPI.BYTE], rank) for rank, span in spans]

        out, back = (self._outgoing, self._incoming)[:: -1 if homeward else 1]
        requests = begun(self._comm.Irecv, into, back) + begun(self._comm.Isend, rows, out)
        MPI.Request.Waitall(requests)
        self.bytes_sent += sum(rows[span].nbytes for _, span in out)
        self.messages_sent += len(out)
