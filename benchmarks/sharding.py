"""Memory and traffic of sharded tables: `mpiexec -n 2 python -m mpi4py -m benchmarks.sharding`."""

import time

from mpi4py import MPI

import dpkernels as dk
from benchmarks import ours

COUNT, ROWS, WIDTH, BATCH, LENGTH = 26, 100_000, 128, 2048, 20


def main() -> None:
    comm = MPI.COMM_WORLD
    for plan in ("table", "row"):
        tables = dk.embedding.ShardedEmbedding(
            [(ROWS, WIDTH)] * COUNT, comm, optimizer=dk.embedding.RowwiseAdagrad(), plan=plan
        )
        step = ours.training_step(tables, COUNT, ROWS, WIDTH, BATCH)
        step()
        sent, start = tables.bytes_sent, time.perf_counter()
        step()
        seconds, sent = time.perf_counter() - start, tables.bytes_sent - sent
        # At the least, each remote index goes out once, and each remote sum and its gradient travel
        # once.
        remote = (comm.size - 1) / comm.size
        sums = remote if plan == "table" else comm.size - 1
        least = 4 * COUNT * BATCH * (remote * LENGTH + 2 * sums * WIDTH)
        share = comm.gather(
            sum(shard.weights.size for shard in tables.shards) / (COUNT * ROWS * WIDTH)
        )
        if comm.rank == 0:
            print(
                f"{plan}-wise on {comm.size} ranks: "
                f"they hold {', '.join(f'{each:.0%}' for each in share)} of the tables; "
                f"a lookup and step take {1e3 * seconds:.0f} ms, and a rank sends "
                f"{sent / 1e6:.1f} MB, where {least / 1e6:.1f} is the least"
            )


if __name__ == "__main__":
    main()
