"""FBGEMM's `dense_embedding_codegen_lookup_function`, with the meaning of its CUDA build."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dpkernels.core.registry import custom_op
from dpkernels.core.tracer import as_constant, is_differentiated
from dpkernels.embedding.lookup import pooling
from dpkernels.embedding.lookup.bags import Bags, arrange, even_offsets, sample_weights
from dpkernels.embedding.lookup.layout import NONE, Block, Lookup, Table
from dpkernels.functions.elementwise.catalogue import astype, total, where
from dpkernels.functions.views import reshape
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array
from dpkernels.transforms.batching import over_first_axis

_NAME = "dense_embedding_codegen_lookup_function"
_POOLING = {0: "sum", 1: "mean", 2: "none"}
_OUTPUT_TYPES = {0: np.float32, 1: np.float16, 5: np.uint16}


def _integers(name: str, values: Any, shape: tuple | None = None) -> np.ndarray:
    if values is None:
        raise ValueError(f"{_NAME}: {name} is missing")
    host = arrays.description(values)
    if host.dtype.kind not in "biu":
        raise TypeError(f"{_NAME}: {name} must hold integers, got {host.dtype}")
    if shape is not None and host.shape != shape:
        raise ValueError(f"{_NAME}: {name} must have shape {shape}, got {host.shape}")
    return host.astype(np.int64)


def _expect(name: str, given: object, derived: object) -> None:
    if np.asarray(given).tolist() != np.asarray(derived).tolist():
        raise ValueError(f"{_NAME}: {name} is {given}, but the other arguments make it {derived}")


@functools.lru_cache(maxsize=64)
def _tables(
    starts: tuple, columns: tuple, keys: tuple, size: int, total: int, widest: int
) -> tuple[Table, ...]:
    widths = np.diff(columns)
    if columns[0] != 0 or widths.min() < 1:
        raise ValueError(f"{_NAME}: D_offsets must rise from 0, got {list(columns)}")
    _expect("total_D", total, columns[-1])
    _expect("max_D", widest, widths.max())
    if min(keys) < 0 or max(keys) > keys[-1]:
        raise ValueError(
            f"{_NAME}: hash_size_cumsum must lie between 0 and its last entry, got {list(keys)}"
        )
    following = dict(itertools.pairwise(sorted(set(keys))))
    features = tuple(
        Table(start, following.get(key, key) - key, int(width), key)
        for start, width, key in zip(starts, widths, keys)
    )
    for number, table in enumerate(features):
        if table.start < 0 or table.start + table.rows * table.width > size:
            raise ValueError(
                f"{_NAME}: feature {number}'s table of {table.rows} x {table.width} starts at "
                f"weights_offsets[{number}] = {table.start}, "
                f"and does not fit dev_weights of size {size}"
            )
    distinct = sorted({table for table in features if table.rows})
    shares_keys = len({table.first_key for table in distinct}) < len(distinct)
    if shares_keys or any(
        a.start + a.rows * a.width > b.start for a, b in itertools.pairwise(distinct)
    ):
        raise ValueError(
            f"{_NAME}: features that share a table must agree in weights_offsets, width and "
            "hash_size_cumsum, and other tables must not overlap"
        )
    return features


def _batch_sizes(
    features: Sequence[Table],
    B_offsets: Array,
    output_offsets: Array,
    rank_offsets: Array,
    size: int,
) -> np.ndarray:
    """The batch size of each feature and rank, once the redundant VBE arguments agree."""
    running = _integers("vbe_B_offsets_rank_per_feature", rank_offsets)
    if (
        running.ndim != 2
        or len(running) != len(features)
        or running.shape[1] < 2
        or running[:, 0].any()
        or (np.diff(running) < 0).any()
    ):
        raise ValueError(
            f"{_NAME}: vbe_B_offsets_rank_per_feature must have a row rising from 0 for each of "
            f"{len(features)} features, got {running.tolist()}"
        )
    sizes = np.diff(running)
    starts = np.cumsum([0, *(sizes.T * [table.width for table in features]).ravel()])
    _expect("B_offsets", _integers("B_offsets", B_offsets), np.cumsum([0, *running[:, -1]]))
    name = "vbe_output_offsets_feature_rank"
    _expect(name, _integers(name, output_offsets), starts)
    _expect("vbe_output_size", size, starts[-1])
    return sizes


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
    if pooling_mode not in _POOLING:
        raise ValueError(
            f"{_NAME}: pooling_mode must be 0 (SUM), 1 (MEAN) or 2 (NONE), got {pooling_mode}"
        )
    if dev_weights.ndim != 1:
        raise ValueError(f"{_NAME}: dev_weights must be 1-D, got shape {dev_weights.shape}")
    starts = _integers("weights_offsets", weights_offsets)
    if starts.ndim != 1 or not starts.size:
        raise ValueError(
            f"{_NAME}: weights_offsets needs an entry per feature, got shape {starts.shape}"
        )
    columns = _integers("D_offsets", D_offsets, (starts.size + 1,))
    keys = _integers("hash_size_cumsum", hash_size_cumsum, (starts.size + 1,))
    listed = (tuple(each.tolist()) for each in (starts, columns, keys))
    features = _tables(*listed, dev_weights.size, total_D, max_D)
    if feature_requires_grad is not None:
        _integers("feature_requires_grad", feature_requires_grad, starts.shape)
    sizes = None
    if B_offsets is not None:
        sizes = _batch_sizes(features, B_offsets, output_offsets, rank_offsets, vbe_output_size)
    elif output_offsets is not None or rank_offsets is not None:
        raise ValueError(
            f"{_NAME}: the vbe_ offsets take effect only with B_offsets, which is None"
        )
    bags = arrange(_NAME, features, _POOLING[pooling_mode], indices, offsets, sizes)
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
    if output_dtype == 2:
        raise NotImplementedError(f"{_NAME}: 8-bit output (output_dtype=2, INT8) is not supported")
    if output_dtype not in _OUTPUT_TYPES:
        raise ValueError(
            f"{_NAME}: output_dtype must be 0 (fp32), 1 (fp16) or 5 (bf16), got {output_dtype}"
        )
    bags, factors = _arranged(*arguments)
    factors = sample_weights(_NAME, "indice_weights", factors, indices)
    return pooling.pooled(dev_weights, factors, bags, _OUTPUT_TYPES[output_dtype])


_op = dense_embedding_codegen_lookup_function
_op.rules.returns_bfloat16 = True
_WEIGHTS, _INDICES, _OFFSETS, _FACTORS, _MASK = 0, 7, 8, 10, 11


@_op.register_vjp
def _gradient(grad: Any, out: Any, *arguments: Any, needs: Sequence[bool]) -> list[Any]:
    bags, factors = _arranged(*arguments)
    factors = sample_weights(_NAME, "indice_weights", factors, bags.indices)
    wanted = (needs[_WEIGHTS], needs[_FACTORS] and factors is not None)
    found: list[Any] = [None] * len(arguments)
    found[_WEIGHTS], found[_FACTORS] = pooling.gradients(
        grad, arguments[_WEIGHTS], factors, bags, wanted
    )
    found[_FACTORS] = _where_trained(arguments[_MASK], bags, found[_FACTORS], 0)
    return found


@_op.register_jvp
def _tangent(tangents: tuple, out: Array, *arguments: Any, needs: Sequence[bool]) -> Array | None:
    bags, factors = _arranged(*arguments)
    factors, moved = (
        sample_weights(_NAME, "indice_weights", each, bags.indices)
        for each in (factors, None if factors is None else tangents[_FACTORS])
    )
    moved = _where_trained(arguments[_MASK], bags, moved, 0)
    pairs = [(tangents[_WEIGHTS], factors)] * needs[_WEIGHTS]
    pairs += [(arguments[_WEIGHTS], moved)] * (moved is not None)
    return total(pooling.pooled(*pair, bags, out.dtype) for pair in pairs)


@_op.register_batch
def _batch(size: int, batched: tuple, *arguments: object) -> Array:
    """Its body is written in ops that have rules."""

    def look_up(*example: Any) -> Array:
        given, (bags, factors) = list(example), _arranged(*example)
        if is_differentiated(factors):
            given[_FACTORS] = _where_trained(given[_MASK], bags, factors, as_constant(factors))
        return _op.__wrapped__(*given)  # type: ignore[attr-defined]

    return over_first_axis(look_up, size, batched, arguments)


def _where_trained(mask: object, bags: Bags, values: Array | None, others: object) -> Array | None:
    """`values` at the positions of the features whose sample weights have a gradient."""
    if mask is None or values is None:
        return values
    kept = _integers("feature_requires_grad", mask) != 0
    return where(_by_position(tuple(kept.tolist()), bags), values, others)


@functools.lru_cache(maxsize=64)
def _flag_lookup(flags: tuple[bool, ...], lookup: Lookup, count: int) -> Lookup:
    each = len(lookup.blocks) // len(flags)
    blocks = (
        Block(block.first_bag, block.bags, 0, 1, Table(int(flags[n // each]), 1, 1, 0))
        for n, block in enumerate(lookup.blocks)
    )
    return Lookup(_NAME, tuple(blocks), (count, 1), NONE)


def _by_position(flags: tuple[bool, ...], bags: Bags) -> Array:
    """Each position's feature's flag: an unpooled lookup in tables that are a lone 0 or 1."""
    device, count = arrays.device_of(bags.indices), bags.indices.size
    first_rows = arrays.zeros(count, bags.indices.dtype, device)
    spread = Bags(_flag_lookup(flags, bags.lookup, count), first_rows, bags.offsets)
    zero_and_one = astype(even_offsets(1, 1, device), np.float32)
    return reshape(pooling.pooled(zero_and_one, None, spread, np.float32), (count,))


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
