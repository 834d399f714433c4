"""Our side of FBGEMM's operators, and of hashed tables."""

import ctypes
import gc
import itertools
import sys
import time
from collections.abc import Callable

import numpy as np
import psutil

import dpkernels as dk
from benchmarks import sparse, workloads

Call = Callable[[], object]


def _placed(tree: object) -> object:
    return dk.tree_map(lambda x: dk.asarray(x) if isinstance(x, np.ndarray) else x, tree)


def sparse_operator(name: str, batch: int) -> Call:
    op, given = getattr(dk.ops.fbgemm, name), _placed(sparse.arguments(name, batch))
    if isinstance(op(*given), tuple):
        return lambda: op(*given)[sparse.OPERATORS[name]]
    return lambda: op(*given)


def serving_lookup(rows: int, width: int, bags: int, bits: int, as_operator: bool = False) -> Call:
    stored = dk.asarray(sparse.serving_rows(rows, width, bits))
    batch = [dk.asarray(x, "int32") for x in workloads.uniform_bags(rows, bags)]
    if as_operator:
        op, flat = getattr(dk.ops.fbgemm, sparse.SERVING), stored.reshape(-1)
        tables = (flat, None, [0], [0], [{8: 2, 4: 3}[bits]], [0, width], *[width] * 6)
        return lambda: op(*tables, *batch, 0, None, 0, row_alignment=1)
    quantized = dk.embedding.QuantizedEmbedding.from_rows([stored], bits, layout="serving")
    return lambda: quantized(*batch)


def training_operator(count: int, rows: int, width: int, batch: int, optimizer: str) -> Call:
    """The work of `table_step`, through FBGEMM's own arguments."""
    start = workloads.normal((rows, width), 0, dk.asarray, dk.concatenate) * 0.01
    flat, keys = dk.tile(start.reshape(-1), count), np.arange(count + 1) * rows
    placements, columns = [0] * count, (np.arange(count + 1) * width).tolist()
    tables = ([flat, placements, (keys[:-1] * width).tolist()], columns, count * width, width)
    bags = (keys.tolist(), 22, *_placed(workloads.zipf_bags(count, rows, batch)), 0, None, None, 0)
    auxiliary = ([None] * 7, [0, 27, 2**27 - 1], [0.0, 1.0], [False] * 7)
    moments = [dk.zeros(count * rows), placements, keys[:-1].tolist()]
    settings = (moments, dk.asarray(np.float32(0.01)), [0], [1e-8, 0.0, 0.0])
    grad = workloads.normal((batch, count * width), 0, dk.asarray, dk.concatenate)
    op, placeholder = getattr(dk.ops.fbgemm, sparse.TRAINING), dk.zeros(0)

    @dk.jit
    def step() -> dk.Array:
        out, pullback = dk.vjp(lambda x: op(x, *tables, *bags, *auxiliary, *settings), placeholder)
        pullback(grad)
        return out

    return lambda: (step(), flat[: rows * width])[1]


def _id_of(rows: np.ndarray) -> np.ndarray:
    return rows * 0x5851F42D4C957F2D


def filled_tables(count: int, rows: int, width: int, **options: object) -> object:
    """Grown by steps, as a user's are."""
    optimizer = dk.embedding.RowwiseAdagrad()
    tables = dk.embedding.HashedEmbedding([width] * count, optimizer=optimizer, **options)
    for part in np.array_split(np.arange(rows), 8):
        ids, offsets = np.tile(_id_of(part), count), np.arange(count + 1) * len(part)
        tables.step(np.zeros((1, count * width), np.float32), ids, offsets)
    return tables


def keyed_step(count: int, rows: int, width: int, batch: int, skewed: bool, kind: str) -> Call:
    """Of "plain" tables, of "hashed" ones, or of full ones "evicting" for 1% of new ids a step."""
    indices, offsets = sparse.hashed_bags(count, rows, batch, skewed)
    if kind == "plain":
        optimizer = dk.embedding.RowwiseAdagrad()
        tables = dk.embedding.TableBatchedEmbedding([(rows, width)] * count, optimizer=optimizer)
    else:
        tables = filled_tables(count, rows, width, capacity=rows if kind == "evicting" else None)
        indices = _id_of(indices)
    grad = workloads.normal((batch, count * width), 0, dk.asarray, dk.concatenate)
    (indices, offsets), steps = _placed((indices, offsets)), itertools.count(1)
    fresh = indices[::100]

    def step() -> None:
        if kind == "evicting":
            dk.add(dk.arange(len(fresh)), next(steps) << 32, fresh)
        tables(indices, offsets)
        tables.step(grad, indices, offsets)

    step.cycle = 100 if kind == "evicting" else None
    return step


def _bytes_in_use() -> int:
    """On a CPU, the process's resident memory."""
    gc.collect()
    dk.default_device().free_idle_memory()
    ctypes.CDLL(None).malloc_trim(0)
    cupy = sys.modules.get("cupy")
    return (
        cupy.get_default_memory_pool().total_bytes() if cupy else psutil.Process().memory_info().rss
    )


def main() -> None:
    """Print what hashed tables take beyond the weights and moments of their ids."""
    count, rows, width = 26, 384_616, 64
    for capacity in (None, 20_000):  # loads the kernels
        filled_tables(count, 20_000, width, capacity=capacity)
    for label, capacity in (("grown by steps", None), ("full, with a capacity", rows)):
        before, start = _bytes_in_use(), time.perf_counter()
        tables = filled_tables(count, rows, width, capacity=capacity)
        seconds, more = time.perf_counter() - start, (_bytes_in_use() - before) / (count * rows)
        print(f"{label}: {more - 4 * (width + 1):.1f} more bytes a row, filled in {seconds:.1f} s")
        del tables


if __name__ == "__main__":
    main()
