"""The ranks of a run: their share of a host, and ending together."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


def share_of(cores: list[list[int]], place: int) -> list[int]:
    """Ranks that may use the same cores divide them. Those that are bound apart keep theirs."""
    own, rivals = cores[place], [n for n, each in enumerate(cores) if each == cores[place]]
    turn = rivals.index(place)
    first, end = (n * len(own) // len(rivals) for n in (turn, turn + 1))
    return own[first : max(end, first + 1)]


def _by_core(cpus: set[int]) -> list[int]:
    """With the threads of one core side by side."""

    def first_sibling(cpu: int) -> int:
        path = f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        with contextlib.suppress(OSError), open(path, encoding="ascii") as siblings:
            return int(siblings.read().replace("-", ",").split(",")[0])
        return cpu

    return sorted(cpus, key=lambda cpu: (first_sibling(cpu), cpu))


def take_share_of_host(comm: "Intracomm | None") -> int:
    """Confines this process to its cores, and returns its place among the ranks of its host. A CPU
    device that is opened later starts one thread for each of those cores."""
    if comm is None:
        return 0
    import psutil
    from mpi4py import MPI

    host = comm.Split_type(MPI.COMM_TYPE_SHARED)
    place = host.Get_rank()
    if host.Get_size() > 1 and hasattr(os, "sched_getaffinity"):
        share = share_of(host.allgather(_by_core(os.sched_getaffinity(0))), place)
        for thread in psutil.Process().threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, share)
    host.Free()
    return place


@contextlib.contextmanager
def ending_together(comm: "Intracomm | None") -> Iterator[None]:
    """Around a block without messages. If it raises on any rank, it raises on all."""
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
    causes = comm.allgather(failure and f"{type(failure).__name__}: {failure}") if comm else []
    if failure is not None:
        raise failure
    for rank, cause in enumerate(causes):
        if cause:
            raise RuntimeError(f"on rank {rank}: {cause}")


@contextlib.contextmanager
def ending_all(comm: "Intracomm | None", unless: type | tuple[()] = ()) -> Iterator[None]:
    """Around a block in which other ranks may wait for this one. All raise `unless` alike."""
    try:
        yield
    except BaseException as error:
        if comm is not None and not isinstance(error, unless):
            print(f"dpkernels: rank {comm.Get_rank()} failed, which ends all:", file=sys.stderr)
            traceback.print_exc()
            sys.stderr.flush()
            comm.Abort(1)
        raise
