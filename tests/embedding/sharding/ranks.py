"""What each MPI rank of test_sharded.py runs:
`python -m tests.embedding.sharding.ranks FOLDER [killed]`."""

import contextlib
import itertools
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from mpi4py import MPI

import dpkernels as dk
from dpkernels.embedding import (
    Adagrad,
    Adam,
    HashedEmbedding,
    RowwiseAdagrad,
    ShardedEmbedding,
    TableBatchedEmbedding,
    checkpoint,
)
from dpkernels.embedding.sharding import collectives
from tests.embedding.models import host_weights, random_batch
from tests.support import DATA, assert_close, assert_equal

COMM = MPI.COMM_WORLD
RANK, LAST = COMM.rank, COMM.size - 1
SHAPES, MAPPING = [(2, 8), (100, 8), (11, 3)], [1, 0, 2, 1]
ROWS = [SHAPES[table][0] for table in MAPPING]


def assert_shards_match(sharded, whole):
    for table, first, weights in sharded.shards:
        assert_close(weights, host_weights(whole)[table][first : first + len(weights)])


def joined(batches):
    """The ranks' feature-major batches as one."""
    parts = []
    for feature in range(len(MAPPING)):
        for indices, offsets, factors in batches:
            size = len(offsets) // len(MAPPING)
            bounds = itertools.pairwise(offsets[feature * size : (feature + 1) * size + 1])
            parts += [(indices[low:high], factors[low:high]) for low, high in bounds]
    indices, factors = map(np.concatenate, zip(*parts)) if parts else batches[0][::2]
    return indices, np.cumsum([0, *(len(part) for part, _ in parts)]), factors


def agrees_with_one_process(plan, pooling, optimizer):
    options = {
        "feature_table_map": MAPPING,
        "pooling": pooling,
        "optimizer": optimizer,
        "seed": 4,
    }
    sharded, whole = (
        ShardedEmbedding(SHAPES, COMM, plan=plan, **options),
        TableBatchedEmbedding(SHAPES, **options),
    )
    rng = np.random.default_rng(0)
    for sizes in ([5, 0, 9], [0, 40, 1], [0, 0, 0]):
        batches = [random_batch(rng, ROWS, [size] * 4) for size in sizes[: COMM.size]]
        grads = [rng.standard_normal((size, 27), "f4") for size in sizes[: COMM.size]]
        assert_close(sharded(*batches[RANK]), whole(*batches[RANK]))
        wanted = dk.vjp(lambda s, batch=batches[RANK]: whole(*batch[:2], s), batches[RANK][2])[1](
            grads[RANK]
        )[0]
        assert_close(sharded.step(grads[RANK], *batches[RANK]), wanted)
        whole.step(np.concatenate(grads), *joined(batches))
        assert_shards_match(sharded, whole)
    sizes = np.array([[1, 2], [0, 3], [2, 0], [RANK, 1]])
    batch = random_batch(np.random.default_rng(RANK), ROWS, sizes.sum(1))[:2]
    assert_close(sharded(*batch, batch_sizes=sizes), whole(*batch, batch_sizes=sizes))
    return sharded, whole


def a_step_reuses_only_an_equal_batch():
    sharded, whole = ShardedEmbedding([(60, 8)], COMM, plan="row"), TableBatchedEmbedding([(60, 8)])
    indices, offsets, grad = dk.asarray(np.arange(6000) % 60), [0, 6000], np.ones((1, 8), "f4")
    sharded(indices, offsets)
    before = sharded.bytes_sent
    sharded.step(grad, indices, offsets)
    assert sharded.bytes_sent - before < 500
    whole.step(grad * COMM.size, indices, offsets)
    if RANK == LAST:
        indices[...] = 7
    sharded.step(grad, indices, offsets)
    whole.step(grad * LAST, np.arange(6000) % 60, offsets)
    whole.step(grad, np.full(6000, 7), offsets)
    assert_shards_match(sharded, whole)


def faults_reach_every_rank(sharded, whole):
    offsets, grad = np.arange(5), np.ones((1, 27), "f4")
    with pytest.raises(IndexError, match=r"indices\[1\] is 2"):
        sharded.step(grad, [0, 2 if RANK == LAST else 0, 0, 0], offsets)
    with pytest.raises(ValueError, match="gradient has shape"):
        sharded.step(grad[: RANK != 0], [0, 0, 0, 0], offsets)
    assert_shards_match(sharded, whole)
    if COMM.size > 1:
        with pytest.raises(ValueError, match="disagree"):
            ShardedEmbedding([(9 + (RANK == LAST), 8)], COMM)
        with pytest.raises(ValueError, match="same call"):
            sharded([0] * 4, offsets) if RANK else sharded.step(grad, [0] * 4, offsets)
        for fault, error in [
            (mock.patch.object(collectives, "MOST_ELEMENTS", 1), ValueError),
            (
                mock.patch.object(collectives.arrays, "asnumpy", side_effect=MemoryError),
                MemoryError,
            ),
        ]:
            with fault if RANK == LAST else contextlib.nullcontext(), pytest.raises(error):
                sharded._mpi.exchange(np.ones(COMM.size), *[np.ones(COMM.size, int)] * 2)


def assert_ids_match(sharded, whole):
    """Every id lies on one rank, with the row that one process gives it."""
    for table, (ids, weights) in enumerate(zip(sharded.ids, sharded.weights)):
        wanted = dict(zip(dk.asnumpy(whole.ids[table]).tolist(), host_weights(whole)[table]))
        own = dk.asnumpy(ids).tolist()
        assert sorted(itertools.chain(*COMM.allgather(own))) == sorted(wanted)
        assert_close(weights, np.reshape([wanted[each] for each in own], weights.shape))


def ids_are_shared_out(folder):
    options = {"feature_table_map": MAPPING, "pooling": "mean", "optimizer": Adam(0.1, eps=1e-2)}
    sharded, whole = (HashedEmbedding([8, 8, 3], comm=comm, **options) for comm in (COMM, None))
    rng = np.random.default_rng(0)
    for number, sizes in enumerate(([5, 0, 9], [0, 40, 1], [0, 0, 0], [3, 3, 3])):
        batches = [random_batch(rng, ROWS, [size] * 4) for size in sizes[: COMM.size]]
        batches = [(indices - 50 << 56, *rest) for indices, *rest in batches]
        grads = [rng.standard_normal((size, 27), "f4") for size in sizes[: COMM.size]]
        assert_close(sharded(*batches[RANK]), whole(*batches[RANK]))
        sharded.step(grads[RANK], *batches[RANK])
        whole.step(np.concatenate(grads), *joined(batches))
        assert_ids_match(sharded, whole)
        if number == 1:
            sharded.save(folder)
            assert_ids_match(
                sharded := HashedEmbedding.load(folder, comm=COMM), HashedEmbedding.load(folder)
            )
    assert abs(sharded.counts[1] * COMM.size / whole.counts[1] - 1) < 0.4
    stored = DATA / "checkpoints" / "hashed-sharded-v1"
    assert_ids_match(*(HashedEmbedding.load(stored, comm=comm) for comm in (COMM, None)))
    small = HashedEmbedding([8], capacity=30, comm=COMM)
    with pytest.raises(ValueError, match="distinct ids"):
        small.step(np.ones((1, 8), "f4"), np.arange(31), [0, 31])
    assert small.counts == (0,)


def main(folder):
    ids_are_shared_out(folder.with_name("hashed"))
    a_step_reuses_only_an_equal_batch()
    for case in [
        (None, "sum", RowwiseAdagrad(0.1)),
        ("table", "sum", Adagrad(0.1, 1e-2)),
        ([LAST] * 3, "mean", Adam(0.1, eps=1e-2)),
        ("row", "mean", RowwiseAdagrad(0.1)),
        ("row", "mean", Adam(0.1, eps=1e-2)),
    ]:
        sharded, whole = agrees_with_one_process(*case)
    assert all(
        len(weights) <= -(-SHAPES[table][0] // COMM.size) for table, _, weights in sharded.shards
    )
    faults_reach_every_rank(sharded, whole)
    unpooled = [
        each([(9, 8)] * 2, *comm, pooling="none")
        for each, comm in ((ShardedEmbedding, [COMM]), (TableBatchedEmbedding, []))
    ]
    assert_equal(*(each([8, RANK, 3], [0, 2, 3]) for each in unpooled))
    for name in ("tables-v1.safetensors", "sharded-v1", "sharded-v2"):
        assert_shards_match(
            *(
                each.load(DATA / "checkpoints" / name, *comm)
                for each, comm in ((ShardedEmbedding, [COMM]), (TableBatchedEmbedding, []))
            )
        )
    sharded.save(folder)
    sharded.save(folder)
    assert len(list(folder.iterdir())) == COMM.size + 1
    resumed = ShardedEmbedding.load(folder, COMM, plan="table")
    assert_shards_match(resumed, whole)
    batch = (np.ones((1, 27), "f4"), [0] * 4, np.arange(5))
    resumed.step(batch[0] / COMM.size, *batch[1:])
    whole.step(*batch)
    assert_shards_match(resumed, whole)


def killed_while_saving(folder):
    tables = ShardedEmbedding([(10, 8)], COMM, plan="row")
    tables.save(folder)
    tables.shards[0].weights[...] = 5
    if RANK == LAST:
        checkpoint.contents = lambda *given: os._exit(9)
    tables.save(folder)


if __name__ == "__main__":
    (killed_while_saving if sys.argv[2:] else main)(Path(sys.argv[1]))
