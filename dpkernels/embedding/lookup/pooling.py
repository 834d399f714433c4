"""The lookup as ops. sum(g * lookup(table, s)) is linear in each of the table, s and g, so its
three partial derivatives are each other's gradients, to any order."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dpkernels.core.registry import custom_op
from dpkernels.core.rules import declare_linear
from dpkernels.embedding.lookup import backward, forward, layout
from dpkernels.embedding.lookup.bags import Bags, in_single_bags
from dpkernels.embedding.lookup.joining import Joined, own_elements
from dpkernels.embedding.lookup.layout import Table
from dpkernels.embedding.lookup.updates import Trained, Update
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array


def expect_fit(bags: Bags, table_size: int, factors: Array | None, grad: Array | None) -> None:
    lookup = bags.lookup
    if table_size < lookup.elements:
        raise ValueError(
            f"{lookup.caller}: the tables need {lookup.elements} weights, got {table_size}"
        )
    if factors is not None and factors.shape != bags.indices.shape:
        raise ValueError(
            f"{lookup.caller}: expected {bags.indices.size} sample weights, got {factors.shape}"
        )
    if grad is not None and grad.shape != lookup.shape:
        raise ValueError(
            f"{lookup.caller}: the gradient has shape {grad.shape}, and the output {lookup.shape}"
        )


@custom_op("dk::_pool", prepared=True)
def pooled(weights: Array, factors: Array | None, bags: Bags, dtype: DTypeLike) -> Array:
    expect_fit(bags, weights.size, factors, None)
    return forward.pool(weights, factors, bags, np.dtype(dtype))


@custom_op("dk::_pool_table_gradient", prepared=True)
def table_gradient(
    grad: Array, factors: Array | None, bags: Bags, shape: tuple, dtype: DTypeLike
) -> Array:
    expect_fit(bags, math.prod(shape), factors, grad)
    lookups = backward.sort_lookups(bags, factors, np.dtype(dtype))
    out = arrays.zeros(shape, dtype, arrays.device_of(grad))
    backward.apply_gradient(grad, bags, lookups, Update("store"), Trained(out))
    return out


@custom_op("dk::_pool_factor_gradient", prepared=True)
def factor_gradient(grad: Array, weights: Array, bags: Bags) -> Array:
    expect_fit(bags, weights.size, None, grad)
    return backward.sample_weight_gradient(grad, weights, bags)


def gradients(grad: Any, weights: Any, factors: Any, bags: Bags, needs: Sequence[bool]) -> tuple:
    return (
        table_gradient(grad, factors, bags, weights.shape, weights.dtype) if needs[0] else None,
        factor_gradient(grad, weights, bags) if needs[1] else None,
    )


@pooled.register_vjp
def _pooled_vjp(
    grad: Array,
    out: Array,
    weights: Array,
    factors: Array | None,
    bags: Bags,
    dtype: DTypeLike,
    needs: tuple,
) -> tuple:
    return *gradients(grad, weights, factors, bags, needs), None, None


@table_gradient.register_vjp
def _table_vjp(
    table: Array,
    out: Array,
    grad: Array,
    factors: Array | None,
    bags: Bags,
    *_: object,
    needs: tuple,
) -> tuple:
    for_grad = pooled(table, factors, bags, grad.dtype) if needs[0] else None
    return for_grad, factor_gradient(grad, table, bags) if needs[1] else None, None, None, None


@factor_gradient.register_vjp
def _factor_vjp(
    factors: Array | None, out: Array, grad: Array, weights: Array, bags: Bags, needs: tuple
) -> tuple:
    for_grad = pooled(weights, factors, bags, grad.dtype) if needs[0] else None
    return for_grad, gradients(grad, weights, factors, bags, (needs[1], False))[0], None


pooled.rules.returns_bfloat16 = True
declare_linear(pooled, table_gradient, factor_gradient)


@pooled.register_batch
def _pooled_batch(
    size: int, batched: tuple, weights: Array, factors: Array | None, bags: Bags, dtype: DTypeLike
) -> Array:
    whole = Joined.of(size, batched[2], bags, own_elements(batched[0], weights))
    return whole.output(pooled(weights, whole.positions(batched[1], factors), whole.bags, dtype))


@table_gradient.register_batch
def _table_batch(size: int, batched: tuple, grad: Array, *arguments: Any) -> Array:
    factors, bags, shape, dtype = arguments
    whole = Joined.of(size, batched[2], bags, math.prod(shape))
    given = whole.gradient(batched[0], grad), whole.positions(batched[1], factors)
    return table_gradient(*given, whole.bags, (size, *shape), dtype)


@factor_gradient.register_batch
def _factor_batch(size: int, batched: tuple, grad: Array, weights: Array, bags: Bags) -> Array:
    whole = Joined.of(size, batched[2], bags, own_elements(batched[1], weights))
    return whole.by_example(factor_gradient(whole.gradient(batched[0], grad), weights, whole.bags))


def terms(bags: Bags) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
    """Per block: the positions that count, their factors c, and their output and table elements."""
    bags = in_single_bags(bags)
    lookup, indices, offsets = (
        bags.lookup,
        arrays.asnumpy(bags.indices),
        arrays.asnumpy(bags.offsets),
    )
    for block in lookup.blocks:
        ends = offsets[block.first_bag : block.first_bag + block.bags + 1]
        positions, samples = (
            np.arange(ends[0], ends[-1]),
            np.repeat(np.arange(block.bags), np.diff(ends)),
        )
        kept = indices[positions] != np.int64(lookup.padding)
        positions, samples, columns = positions[kept], samples[kept], np.arange(block.table.width)
        scale = (
            1 / np.bincount(samples)[samples]
            if lookup.pooling == layout.MEAN
            else np.ones(positions.size)
        )
        rows = block.table.start + indices[positions].astype(np.int64) * block.table.width
        yield (
            positions,
            scale,
            (block.out_start + samples * block.out_step)[:, None] + columns,
            rows[:, None] + columns,
        )


def scattered(
    source: np.ndarray, factors: Array | None, bags: Bags, shape: tuple, to_table: bool
) -> np.ndarray:
    out = np.zeros(math.prod(shape))
    for positions, scale, outputs, rows in terms(bags):
        scale = scale if factors is None else scale * factors[positions]
        read, written = (outputs, rows) if to_table else (rows, outputs)
        np.add.at(out, written, scale[:, None] * source.ravel()[read])
    return out.reshape(shape)


@pooled.register_reference
def pooled_reference(
    weights: np.ndarray, factors: np.ndarray | None, bags: Bags, dtype: DTypeLike = None
) -> np.ndarray:
    return scattered(weights, factors, bags, bags.lookup.shape, to_table=False)


@table_gradient.register_reference
def _table_reference(
    grad: np.ndarray, factors: np.ndarray | None, bags: Bags, shape: tuple, dtype: DTypeLike
) -> np.ndarray:
    return scattered(grad, factors, bags, shape, to_table=True)


@factor_gradient.register_reference
def _factor_reference(grad: np.ndarray, weights: np.ndarray, bags: Bags) -> np.ndarray:
    out = np.zeros(bags.indices.size)
    for positions, scale, outputs, rows in terms(bags):
        out[positions] = scale * (grad.ravel()[outputs] * weights.ravel()[rows]).sum(1)
    return out


def sample_batch(rng: np.random.Generator) -> tuple:
    lookup = layout.fixed_batch("sample", (Table(0, 5, 8, 0), Table(40, 5, 8, 5)), 2, layout.MEAN)
    bags = Bags(
        lookup, arrays.asarray(rng.integers(0, 5, 9)), arrays.asarray(np.array([0, 3, 3, 7, 9]))
    )
    return *(rng.standard_normal(shape, np.float32) for shape in (80, 9, (2, 16))), bags


@pooled.register_samples
def _pooled_samples(rng: np.random.Generator) -> Iterator[Sequence[object]]:
    weights, factors, _, bags = sample_batch(rng)
    yield weights, factors, bags, np.float32


@table_gradient.register_samples
def _table_samples(rng: np.random.Generator) -> Iterator[Sequence[object]]:
    weights, factors, grad, bags = sample_batch(rng)
    yield grad, factors, bags, weights.shape, np.float32


@factor_gradient.register_samples
def _factor_samples(rng: np.random.Generator) -> Iterator[Sequence[object]]:
    weights, _, grad, bags = sample_batch(rng)
    yield grad, weights, bags
