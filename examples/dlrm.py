"""A DLRM-shaped click model on synthetic data, with its tables sharded over MPI ranks.

mpiexec -n 2 python -m mpi4py examples/dlrm.py
"""

import argparse

import numpy as np
from mpi4py import MPI

import dpkernels as dk

ROWS, WIDTH, DENSE, BAG = [200_000, 5000, 1000, 100], 16, 8, 2
PAIRS = np.triu_indices(len(ROWS) + 1, 1)


def synthetic_batch(rng, size):
    """Clicks follow a made-up taste for each row, and the first dense feature."""
    indices = np.array([(rng.zipf(1.3, (size, BAG)) * 7919) % rows for rows in ROWS])
    dense = rng.standard_normal((size, DENSE), np.float32)
    odds = np.exp(np.sin(indices * 12.9898).sum((0, 2)) + dense[:, 0])
    clicks = (rng.random(size) < odds / (1 + odds)).astype(np.float32)
    return (indices.ravel(), np.arange(0, indices.size + 1, BAG)), dense, clicks


def loss_of(params, pooled, dense, clicks, total):
    """This rank's share of the mean cross entropy over all ranks' samples."""
    vectors = dk.concatenate([dk.relu(dense @ params["bottom"]), pooled], 1)
    stacked = vectors.reshape(len(clicks), -1, WIDTH)
    interactions = (stacked @ stacked.mT)[:, PAIRS[0], PAIRS[1]]
    logits = dk.relu(dk.concatenate([vectors, interactions], 1) @ params["top"]) @ params["last"]
    return dk.sum(dk.softplus(logits) - clicks * logits) / total


@dk.jit
def descend(params, gradients, rate):
    return dk.tree_map(lambda value, gradient: value - rate * gradient, params, gradients)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=256, help="per rank")
    parser.add_argument("--save", help="a folder for the tables' checkpoint")
    options, comm = parser.parse_args(), MPI.COMM_WORLD
    say = print if comm.rank == 0 else lambda *_: None
    optimizer = dk.embedding.RowwiseAdagrad(lr=0.1)
    tables = dk.embedding.ShardedEmbedding(
        [(rows, WIDTH) for rows in ROWS], comm, optimizer=optimizer
    )
    say(f"The data is synthetic.\n{tables.plan}")

    def all_reduced(array):
        host = dk.asnumpy(array).copy()
        comm.Allreduce(MPI.IN_PLACE, host)
        return dk.asarray(host, device=tables.device)

    same, own = np.random.default_rng(0), np.random.default_rng([1, comm.rank])
    shapes = {
        "bottom": (DENSE, WIDTH),
        "top": ((len(ROWS) + 1) * WIDTH + len(PAIRS[0]), 32),
        "last": (32,),
    }
    params = {
        name: dk.asarray(same.standard_normal(shape) / shape[0] ** 0.5, "float32", tables.device)
        for name, shape in shapes.items()
    }
    losses, every = [], max(options.steps // 5, 1)
    differentiated = dk.jit(dk.value_and_grad(loss_of, (0, 1)))
    for step in range(1, options.steps + 1):
        bags, dense, clicks = synthetic_batch(own, options.batch)
        bags = [dk.asarray(each, device=tables.device) for each in bags]
        loss, (d_params, d_pooled) = differentiated(
            params, tables(*bags), dense, clicks, options.batch * comm.size
        )
        tables.step(d_pooled, *bags)
        params = descend(params, dk.tree_map(all_reduced, d_params), 0.1)
        losses.append(float(all_reduced(loss)))
        if step % every == 0:
            say(f"step {step}: loss {np.mean(losses[-every:]):.3f} on fresh samples")
    if options.save:
        tables.save(options.save)


if __name__ == "__main__":
    main()
