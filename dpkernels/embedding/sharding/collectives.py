"""The MPI calls of sharded tables: buffer collectives, and failing together."""

import builtins
import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dpkernels.runtime import arrays, devices
from dpkernels.runtime.backend import Device
from dpkernels.runtime.devices import DeviceLike

MOST_ELEMENTS = 2**31 - 1  # before MPI 4, displacements are C ints

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


class Collectives:
    def __init__(self, comm: "Intracomm") -> None:
        if not hasattr(comm, "Alltoallv"):
            raise TypeError(
                f"expected an mpi4py communicator such as MPI.COMM_WORLD, got {type(comm).__name__}"
            )
        self.comm, self.rank, self.size = comm, comm.Get_rank(), comm.Get_size()
        self.bytes_sent = 0

    def gather_numbers(self, numbers: Sequence[int]) -> np.ndarray:
        """Every rank's integers, a row per rank."""
        gathered = np.empty((self.size, len(numbers)), np.int64)
        self.comm.Allgather(np.asarray(numbers, np.int64), gathered)
        self.bytes_sent += gathered[1:].nbytes
        return gathered

    def text_of(self, rank: int, text: str) -> str:
        """One rank's text, on all."""
        encoded = bytearray(text.encode())
        length = np.array([len(encoded)], np.int64)
        self.comm.Bcast(length, root=rank)
        received = encoded if rank == self.rank else bytearray(int(length[0]))
        self.comm.Bcast(received, root=rank)
        return received.decode()

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Run a block without collectives in it. If it raises on any rank, all ranks raise."""
        failure: Exception | None = None
        try:
            yield
        except Exception as error:
            failure = error
        failed = np.flatnonzero(self.gather_numbers([failure is not None]))
        if not failed.size:
            return
        plain = (kind for kind in type(failure).__mro__ if kind.__module__ == "builtins")
        name, _, message = self.text_of(
            int(failed[0]), f"{next(plain).__name__}:{failure}"
        ).partition(":")
        kind = ValueError if name.startswith("Unicode") else getattr(builtins, name)
        raise failure or kind(f"on rank {failed[0]}: {message}")

    def exchange(
        self, sent: Any, send_counts: np.ndarray, receive_counts: np.ndarray
    ) -> np.ndarray:
        """Alltoallv through host memory, so that MPI need not know the device."""
        with self.together():
            if (most := max(send_counts.sum(), receive_counts.sum())) > MOST_ELEMENTS:
                raise ValueError(
                    f"a rank would exchange {most:,} elements at once, and MPI's limit is "
                    f"{MOST_ELEMENTS:,}; use a smaller batch"
                )
            host = arrays.asnumpy(sent)
            received = np.empty(int(receive_counts.sum()), host.dtype)
        self.comm.Alltoallv([host, send_counts.tolist()], [received, receive_counts.tolist()])
        self.bytes_sent += int(send_counts.sum() - send_counts[self.rank]) * host.itemsize
        return received

    def expect_agreement(self, caller: str, settings: Mapping[str, object]) -> None:
        ours = json.dumps(settings)
        theirs = self.text_of(0, ours)
        with self.together():
            if ours != theirs:
                raise ValueError(
                    f"{caller}: the ranks disagree on the tables: rank {self.rank} has {ours}, "
                    f"and rank 0 {theirs}"
                )

    def chosen_device(self, device: DeviceLike) -> Device:
        """By default, the ranks of a host take its devices in turn."""
        from mpi4py import MPI

        neighbours = self.comm.Split_type(MPI.COMM_TYPE_SHARED)
        place = neighbours.Get_rank()
        neighbours.Free()
        with self.together():
            chosen = devices.device_in_turn(place) if device is None else devices.device(device)
        return chosen
