"""FBGEMM's `int_nbit_split_embedding_codegen_lookup_function`, for its inference tables."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from dpkernels.core.registry import custom_op
from dpkernels.core.tracer import is_differentiated
from dpkernels.embedding.fbgemm import arguments
from dpkernels.embedding.lookup.bags import arrange, sample_weights
from dpkernels.embedding.lookup.layout import Lookup, Table
from dpkernels.embedding.quantized.formats import RowFormat, checked_alignment
from dpkernels.embedding.quantized.pooling import pool
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array

_NAME = "int_nbit_split_embedding_codegen_lookup_function"
_BITS = {0: 32, 1: 16, 2: 8, 3: 4, 4: 2}  # by FBGEMM's SparseType
_PRUNED = -1


def _formats(types: np.ndarray, alignment: int) -> tuple[RowFormat, ...]:
    if unknown := set(types.tolist()) - set(_BITS):
        error = NotImplementedError if unknown <= {5, 6} else ValueError
        raise error(
            f"{_NAME}: weights_tys must hold 0 (FP32), 1 (FP16), 2 (INT8), 3 (INT4) or 4 (INT2); "
            f"BF16 and FP8 are not supported; got {types.tolist()}"
        )
    return tuple(RowFormat(_BITS[each], "serving", alignment) for each in types.tolist())


def _tables(
    starts: list[int], widths: list[int], formats: tuple[RowFormat, ...], size: int
) -> tuple[Table, ...]:
    """The operator is not told a table's rows. It has those that fit before the next one starts."""
    if min(starts) < 0 or max(starts) > size:
        raise ValueError(
            f"{_NAME}: weights_offsets must lie within dev_weights of size {size}, got {starts}"
        )
    if len(set(zip(starts, widths, formats))) > len(set(starts)):
        raise ValueError(f"{_NAME}: features that share a table must agree in its width and type")
    ends = dict(itertools.pairwise([*sorted(set(starts)), size]))
    return tuple(
        Table(start, (ends[start] - start) // form.row_bytes(width), width, 0)
        for start, width, form in zip(starts, widths, formats)
    )


@functools.lru_cache(maxsize=64)
def _pruning(lookup: Lookup) -> Lookup:
    return dataclasses.replace(lookup, padding=_PRUNED)


@custom_op(f"fbgemm::{_NAME}", composite=True, prepared=True)
def int_nbit_split_embedding_codegen_lookup_function(
    dev_weights: Array,
    uvm_weights: Array | None,
    weights_placements: ArrayLike,
    weights_offsets: ArrayLike,
    weights_tys: ArrayLike,
    D_offsets: ArrayLike,
    total_D: int,
    max_int2_D: int,
    max_int4_D: int,
    max_int8_D: int,
    max_float16_D: int,
    max_float32_D: int,
    indices: Array,
    offsets: Array,
    pooling_mode: int,
    indice_weights: Array | None = None,
    output_dtype: int = 1,
    lxu_cache_weights: Array | None = None,
    lxu_cache_locations: Array | None = None,
    row_alignment: int | None = None,
    max_float8_D: int | None = 0,
    fp8_exponent_bits: int | None = -1,
    fp8_exponent_bias: int | None = -1,
) -> Array:
    """Look up and pool bags of rows in the serving layout. See docs/fbgemm.md."""
    arguments.refuse_filled(_NAME, "managed memory (UVM)", uvm_weights=uvm_weights)
    caches = {"lxu_cache_weights": lxu_cache_weights, "lxu_cache_locations": lxu_cache_locations}
    arguments.refuse_filled(_NAME, "a cache", **caches)
    if dev_weights.dtype != np.uint8 or dev_weights.ndim != 1:
        raise TypeError(
            f"{_NAME}: dev_weights must be 1-D uint8, got {dev_weights.dtype} of shape "
            f"{dev_weights.shape}"
        )
    if is_differentiated(indice_weights):
        raise TypeError(f"{_NAME} is for inference, and has no gradient")
    mode, dtype = (
        arguments.pooling_of(_NAME, pooling_mode),
        arguments.output_type(_NAME, output_dtype),
    )
    starts = arguments.table_starts(_NAME, weights_offsets)
    arguments.expect_on_device(_NAME, "weights_placements", weights_placements, starts.size)
    columns = arguments.integers(_NAME, "D_offsets", D_offsets, (starts.size + 1,))
    widths = arguments.widths_of(_NAME, columns.tolist(), total_D)
    if row_alignment is None:
        row_alignment = 1 if arrays.device_of(dev_weights).kind == "cpu" else 16
    types = arguments.integers(_NAME, "weights_tys", weights_tys, starts.shape)
    formats = _formats(types, checked_alignment(_NAME, row_alignment))
    features = _tables(starts.tolist(), widths.tolist(), formats, dev_weights.size)
    bags = arrange(_NAME, features, mode, indices, offsets)
    factors = None if mode == "none" else indice_weights
    factors = sample_weights(_NAME, "indice_weights", factors, indices)
    return pool(dev_weights, formats, factors, bags._replace(lookup=_pruning(bags.lookup)), dtype)


int_nbit_split_embedding_codegen_lookup_function.rules.returns_bfloat16 = True


@int_nbit_split_embedding_codegen_lookup_function.register_samples
def _samples(rng: np.random.Generator) -> Iterator[Sequence[object]]:
    codes = np.hstack(
        [rng.random((5, 2)).astype("f2").view("u1"), rng.integers(0, 256, (5, 4), "u1")]
    )
    stored = np.concatenate([codes.ravel(), rng.random(40).astype("f2").view("u1")])
    tables = (stored, None, [0, 0], [0, 40], [3, 1], [0, 8, 16], 16, 0, 8, 0, 8, 0)
    batch = (rng.integers(-1, 5, 9), np.array([0, 3, 3, 7, 9]))
    for mode in (1, 2):
        yield *tables, *batch, mode, None, 0, None, None, 1
