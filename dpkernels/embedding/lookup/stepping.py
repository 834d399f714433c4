"""An optimizer's step on tables, as an op."""

from collections.abc import Iterator, Sequence

import numpy as np

from dpkernels.core.registry import custom_op
from dpkernels.embedding.lookup import backward, pooling
from dpkernels.embedding.lookup.bags import Bags
from dpkernels.embedding.lookup.updates import (
    ADAM_STEPS,
    GOLDEN,
    MOMENTS,
    NOISE,
    Trained,
    Update,
    mixed,
)
from dpkernels.functions.elementwise.catalogue import written_densely
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import Number


@custom_op("dk::_update_rows", mutates=("weights", "moments", "counters"), prepared=True)
def update_rows(
    weights: Array,
    moments: Array | None,
    counters: Array | None,
    rounds_at_random: bool,
    grad: Array,
    factors: Array | None,
    bags: Bags,
    rate: Array | None,
    rule: str,
    lr: float | Number,
    eps: float | Number,
    l2: float | Number,
    decoupled: float | Number,
    first_share: float | Number,
    second_share: float | Number,
) -> None:
    """Changes the rows that a batch read, once all of the batch is checked."""
    pooling.expect_fit(bags, weights.size, factors, grad)
    needed = bags.lookup.keys if rule == "rowwise" else MOMENTS.get(rule, 0) * weights.size
    if needed and (moments is None or moments.size < needed):
        raise ValueError(f"{bags.lookup.caller}: {rule} needs {needed} moments")
    if (rule == "adam" or rounds_at_random) and (counters is None or counters.shape != (2,)):
        raise ValueError(f"{bags.lookup.caller}: {rule} needs its two counters")
    lookups = backward.sort_lookups(bags, factors, weights.dtype)
    update = Update(rule, lr, eps, l2, decoupled, first_share, second_share)
    with written_densely(weights) as dense:
        trained = Trained(dense, moments, counters, rounds_at_random, rate)
        backward.apply_gradient(grad, bags, lookups, update, trained)


@update_rows.register_reference
def _reference(
    weights: np.ndarray, moments: np.ndarray, counters: np.ndarray | None, rounds_at_random: bool,
    grad: np.ndarray, factors: np.ndarray | None, bags: Bags, factor: np.ndarray | None, rule: str,
    *settings: float,
) -> None:  # fmt: skip
    lr, eps, l2, decoupled, *shares = settings
    lr = lr if factor is None else lr * factor[0]
    if counters is not None:
        counters[ADAM_STEPS] += rule == "adam"
        counters[NOISE:] = mixed(counters[NOISE:].view(np.uint64) + GOLDEN).view(np.int64)
    sums = pooling.scattered(grad, factors, bags, weights.shape, to_table=True)
    touched = np.concatenate([rows[:, 0] for *_, rows in pooling.terms(bags)])
    for start, rows, width, first_key in {block.table for block in bags.lookup.blocks}:
        for row in np.flatnonzero(np.isin(start + np.arange(rows) * width, touched)):
            own = slice(start + row * width, start + (row + 1) * width)
            direction, rate = sums[own], lr
            if rule == "rowwise":
                moments[first_key + row] += np.mean((direction + l2 * weights[own]) ** 2)
                rate = lr / (np.sqrt(moments[first_key + row]) + eps)
            elif rule == "adagrad":
                moments[own] += direction**2
                direction = direction / (np.sqrt(moments[own]) + eps)
            elif rule == "adam" and counters is not None:
                both, share = moments.reshape(2, -1)[:, own], np.array(shares)[:, None]
                both += share * ([direction, direction**2] - both)
                mean, squares = both / (1 - (1 - share) ** counters[ADAM_STEPS])
                direction = mean / (np.sqrt(squares) + eps)
            weights[own] = (1 - rate * l2 - lr * decoupled) * weights[own] - rate * direction


@update_rows.register_samples
def _samples(rng: np.random.Generator) -> Iterator[Sequence[object]]:
    for size, counters, update in [
        (10, None, Update("rowwise", 0.1, 1e-8, 0.01)),
        (80, None, Update("adagrad", 0.1, 1e-8)),
        (160, np.array([3, 5], np.int64), Update("adam", 0.1, 1e-8, 0.0, 0.01, 0.1, 0.001)),
    ]:
        weights, factors, grad, bags = pooling.sample_batch(rng)
        yield (
            weights,
            rng.random(size, np.float32),
            counters,
            False,
            grad,
            factors,
            bags,
            None,
            *update,
        )
