"""FBGEMM's `dense_embedding_codegen_lookup_function`, with the meaning of its CUDA build."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dpkernels.core.registry import custom_op
from dpkernels.core.rules import declare_reads
from dpkernels.core.tracer import as_constant, is_differentiated
from dpkernels.embedding.fbgemm.arguments import (
    VariableBatch,
    float_bags,
    output_type,
    where_trained,
)
from dpkernels.embedding.lookup import pooling
from dpkernels.embedding.lookup.bags import Bags, sample_weights
from dpkernels.functions.elementwise.catalogue import total
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array
from dpkernels.transforms.batching import over_first_axis

_NAME = "dense_embedding_codegen_lookup_function"


def _arranged(
    dev_weights: Any,
    weights_offsets: Any,
    D_offsets: Any,
    total_D: int,
    max_D: int,
    hash_size_cumsum: Any,
    total_hash_size_bits: int,
    indices: Any,
    offsets: Any,
    pooling_mode: int,
    indice_weights: Any,
    feature_requires_grad: Any,
    output_dtype: int,
    B_offsets: Any,
    output_offsets: Any,
    rank_offsets: Any,
    max_B: int,
    max_B_feature_rank: int,
    vbe_output_size: int,
    mixed_D: bool,
) -> tuple[Bags, Any]:
    """The bags, and the sample weights that take part."""
    tables = (dev_weights, weights_offsets, D_offsets, total_D, max_D, hash_size_cumsum)
    variable = VariableBatch(B_offsets, output_offsets, rank_offsets, vbe_output_size)
    batch = (indices, offsets, pooling_mode, feature_requires_grad)
    bags = float_bags(_NAME, *tables, *batch, variable)
    return bags, None if pooling_mode == 2 else indice_weights


@custom_op(f"fbgemm::{_NAME}", prepared=True)
def dense_embedding_codegen_lookup_function(
    dev_weights: Array,
    weights_offsets: object,
    D_offsets: object,
    total_D: int,
    max_D: int,
    hash_size_cumsum: object,
    total_hash_size_bits: int,
    indices: Array,
    offsets: Array,
    pooling_mode: int,
    indice_weights: Array | None = None,
    feature_requires_grad: object = None,
    output_dtype: int = 0,
    B_offsets: object = None,
    vbe_output_offsets_feature_rank: object = None,
    vbe_B_offsets_rank_per_feature: object = None,
    max_B: int = -1,
    max_B_feature_rank: int = -1,
    vbe_output_size: int = -1,
    mixed_D: bool = True,
) -> Array:
    """Look up and pool bags of rows from several tables. See docs/embeddings.md."""
    arguments = list(locals().values())
    if dev_weights.dtype not in (np.float32, np.float16):
        raise TypeError(f"{_NAME}: dev_weights must be float32 or float16, got {dev_weights.dtype}")
    dtype = output_type(_NAME, output_dtype)
    bags, factors = _arranged(*arguments)
    factors = sample_weights(_NAME, "indice_weights", factors, indices)
    return pooling.pooled(dev_weights, factors, bags, dtype)


_op = dense_embedding_codegen_lookup_function
_op.rules.returns_bfloat16 = True
_WEIGHTS, _INDICES, _OFFSETS, _FACTORS, _MASK = 0, 7, 8, 10, 11
_ARGUMENTS = len(_op.schema.parameters)
# Only the gradient for the sample weights reads the tables.
declare_reads(_op, lambda moving: range(_WEIGHTS if _FACTORS in moving else 1, _ARGUMENTS))


@_op.register_vjp
def _gradient(grad: Any, out: Any, *arguments: Any, needs: Sequence[bool]) -> list[Any]:
    bags, factors = _arranged(*arguments)
    factors = sample_weights(_NAME, "indice_weights", factors, bags.indices)
    wanted = (needs[_WEIGHTS], needs[_FACTORS] and factors is not None)
    found: list[Any] = [None] * len(arguments)
    found[_WEIGHTS], found[_FACTORS] = pooling.gradients(
        grad, arguments[_WEIGHTS], factors, bags, wanted
    )
    found[_FACTORS] = where_trained(arguments[_MASK], bags, found[_FACTORS], 0)
    return found


@_op.register_jvp
def _tangent(tangents: tuple, out: Array, *arguments: Any, needs: Sequence[bool]) -> Array | None:
    bags, factors = _arranged(*arguments)
    factors, moved = (
        sample_weights(_NAME, "indice_weights", each, bags.indices)
        for each in (factors, None if factors is None else tangents[_FACTORS])
    )
    moved = where_trained(arguments[_MASK], bags, moved, 0)
    pairs = [(tangents[_WEIGHTS], factors)] * needs[_WEIGHTS]
    pairs += [(arguments[_WEIGHTS], moved)] * (moved is not None)
    return total(pooling.pooled(*pair, bags, out.dtype) for pair in pairs)


@_op.register_batch
def _batch(size: int, batched: tuple, *arguments: object) -> Array:
    """Its body is written in ops that have rules."""

    def look_up(*example: Any) -> Array:
        given, (bags, factors) = list(example), _arranged(*example)
        if is_differentiated(factors):
            given[_FACTORS] = where_trained(given[_MASK], bags, factors, as_constant(factors))
        return _op.__wrapped__(*given)  # type: ignore[attr-defined]

    return over_first_axis(look_up, size, batched, arguments)


@_op.register_reference
def _reference(*arguments: Any) -> np.ndarray:
    placed: list[Any] = [
        arrays.asarray(each) if n in (_INDICES, _OFFSETS) else each
        for n, each in enumerate(arguments)
    ]
    bags, factors = _arranged(*placed)
    return pooling.pooled_reference(arguments[_WEIGHTS], factors, bags)


@_op.register_samples
def _samples(rng: np.random.Generator) -> Iterator[Sequence[object]]:
    tables = (rng.standard_normal(80, np.float32), np.array([0, 40]), np.array([0, 8, 16]), 16, 8)
    batch = (np.array([0, 5, 10]), 4, rng.integers(0, 5, 9), np.array([0, 3, 3, 7, 9]))
    yield *tables, *batch, 1, rng.standard_normal(9, np.float32), None
    yield *tables, *batch, 2, None, None
