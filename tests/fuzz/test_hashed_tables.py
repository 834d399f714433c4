"""Hashed tables on random streams of ids, beside ordinary tables and a Python dict."""

import copy

import numpy as np

import dpkernels as dk
from dpkernels.embedding import (
    SGD,
    Adagrad,
    Adam,
    HashedEmbedding,
    RowwiseAdagrad,
    TableBatchedEmbedding,
)
from tests.embedding.models import random_batch
from tests.fuzz.budget import seeds
from tests.support import assert_close, assert_equal

EDGES = [0, -1, 1, -(2**63), 2**63 - 1, 2**32, 2**32 + 1, -(2**32), 2**31]


@seeds(6)
def test_hashed_tables_train_as_ordinary_ones_with_a_dict(device, seed, tmp_path):
    rng = np.random.default_rng(seed)
    optimizer = [SGD, RowwiseAdagrad, Adagrad, Adam][seed % 4](0.1)
    pooling, capacity = ("sum", "mean", "none")[seed % 3], [None, (700, 900)][seed % 2]
    widths, mapping, size = [8, 8 if pooling == "none" else 3], [1, 0, 1], 3000
    universe = np.array([*EDGES, *rng.integers(-(2**63), 2**63, size - len(EDGES))])
    options = {"pooling": pooling, "feature_table_map": mapping}
    tables = HashedEmbedding(widths, seed=seed, capacity=capacity, optimizer=optimizer, **options)
    starts = [
        HashedEmbedding(widths, seed=seed, pooling="none", feature_table_map=[n])(
            universe, [0, size]
        )
        for n in range(2)
    ]
    plain = TableBatchedEmbedding.from_pretrained(starts, optimizer=copy.copy(optimizer), **options)
    last_used = [{}, {}]
    for clock in range(14):
        if clock == 7:
            tables.save(tmp_path / "tables")
            tables = HashedEmbedding.load(tmp_path / "tables")
        bags = int(rng.choice([0, 1, 60, 100]))
        rows, offsets, factors = random_batch(
            rng, [size, int(rng.choice([12, size])), size], [bags] * 3
        )
        rest = (offsets,) if pooling == "none" or clock % 2 else (offsets, factors)
        ids = universe[rows].view("u8") if clock % 3 else universe[rows]
        assert_close(tables(ids, *rest), out := plain(rows, *rest), 1e-4)
        grad = rng.standard_normal(out.shape, "f4")
        step = dk.jit(tables.step) if clock % 5 == 4 else tables.step
        for_factors, wanted = step(grad, ids, *rest), plain.step(grad, rows, *rest)
        if wanted is not None:
            assert_close(for_factors, wanted, 1e-4)
        for feature, table in enumerate(mapping):
            own = rows[offsets[feature * bags] : offsets[(feature + 1) * bags]]
            last_used[table] |= dict.fromkeys(own.tolist(), clock)
        for table, used in enumerate(last_used if capacity else ()):
            gone = sorted(used, key=lambda row: (used[row], universe[row]))[: -capacity[table]]
            for array, value in [
                (plain.weights[table], starts[table][gone]),
                *((x, 0) for x in plain.optimizer_state[table::2]),
            ]:
                array[...] = dk.at(array)[np.array(gone, int)].set(value)
            for row in gone:
                del used[row]
        for ids, used in zip(tables.ids, last_used):
            assert_equal(np.sort(dk.asnumpy(ids)), np.sort(universe[list(used)]))
    order = np.argsort(universe)
    held = [order[np.searchsorted(universe[order], dk.asnumpy(ids))] for ids in tables.ids]
    pairs = zip(
        tables.weights + tables.optimizer_state, plain.weights + plain.optimizer_state, strict=True
    )
    for number, (ours, theirs) in enumerate(pairs):
        assert_close(ours, dk.asnumpy(theirs)[held[number % 2]], 1e-4)
