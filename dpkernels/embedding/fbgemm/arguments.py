"""The arguments that FBGEMM's lookups share, checked and turned into bags."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dpkernels.embedding.lookup import pooling
from dpkernels.embedding.lookup.bags import Bags, arrange, even_offsets
from dpkernels.embedding.lookup.layout import NONE, Block, Lookup, Table
from dpkernels.functions.elementwise.catalogue import astype, where
from dpkernels.functions.views import reshape
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array

Values = Array | ArrayLike
_POOLING = {0: "sum", 1: "mean", 2: "none"}
_OUTPUT_TYPES = {0: np.float32, 1: np.float16, 5: np.uint16}


def integers(
    caller: str, name: str, values: Values | None, shape: tuple | None = None
) -> np.ndarray:
    if values is None:
        raise ValueError(f"{caller}: {name} is missing")
    host = arrays.description(values)
    if host.dtype.kind not in "biu":
        raise TypeError(f"{caller}: {name} must hold integers, got {host.dtype}")
    if shape is not None and host.shape != shape:
        raise ValueError(f"{caller}: {name} must have shape {shape}, got {host.shape}")
    return host.astype(np.int64)


def expect(caller: str, name: str, given: object, derived: object) -> None:
    if np.asarray(given).tolist() != np.asarray(derived).tolist():
        raise ValueError(f"{caller}: {name} is {given}, but the other arguments make it {derived}")


def widths_of(caller: str, columns: Sequence[int], total: int) -> np.ndarray:
    widths = np.diff(columns)
    if columns[0] != 0 or widths.min() < 1:
        raise ValueError(f"{caller}: D_offsets must rise from 0, got {list(columns)}")
    expect(caller, "total_D", total, columns[-1])
    return widths


def pooling_of(caller: str, mode: int) -> str:
    if mode not in _POOLING:
        raise ValueError(
            f"{caller}: pooling_mode must be 0 (SUM), 1 (MEAN) or 2 (NONE), got {mode}"
        )
    return _POOLING[mode]


def output_type(caller: str, code: int) -> type:
    """uint16 stands for bfloat16."""
    if code in (2, 3):
        raise NotImplementedError(
            f"{caller}: {16 >> code - 1}-bit output (output_dtype={code}, INT{16 >> code - 1}) is "
            "not supported"
        )
    if code not in _OUTPUT_TYPES:
        raise ValueError(
            f"{caller}: output_dtype must be 0 (fp32), 1 (fp16) or 5 (bf16), got {code}"
        )
    return _OUTPUT_TYPES[code]


def table_starts(caller: str, weights_offsets: Values) -> np.ndarray:
    starts = integers(caller, "weights_offsets", weights_offsets)
    if starts.ndim != 1 or not starts.size:
        raise ValueError(
            f"{caller}: weights_offsets needs an entry per feature, got shape {starts.shape}"
        )
    return starts


def refuse_filled(caller: str, lacking: str, **named: Array | None) -> None:
    """FBGEMM passes an empty array for a feature that is off."""
    for name, array in named.items():
        if array is not None and array.size:
            raise NotImplementedError(
                f"{caller}: {lacking} is not supported, so {name} must be empty"
            )


def expect_on_device(caller: str, name: str, placements: Values, features: int) -> None:
    found = integers(caller, name, placements, (features,))
    if not np.isin(found, (0, 3)).all():
        raise NotImplementedError(
            f"{caller}: managed memory (UVM) and caches are not supported, so {name} must hold "
            f"0 (DEVICE) or 3 (HOST), got {found.tolist()}"
        )


@functools.lru_cache(maxsize=64)
def _tables(
    caller: str, starts: tuple, columns: tuple, keys: tuple, size: int, total: int, widest: int
) -> tuple[Table, ...]:
    widths = widths_of(caller, columns, total)
    expect(caller, "max_D", widest, widths.max())
    if min(keys) < 0 or max(keys) > keys[-1]:
        raise ValueError(
            f"{caller}: hash_size_cumsum must lie between 0 and its last entry, got {list(keys)}"
        )
    following = dict(itertools.pairwise(sorted(set(keys))))
    features = tuple(
        Table(start, following.get(key, key) - key, int(width), key)
        for start, width, key in zip(starts, widths, keys)
    )
    for number, table in enumerate(features):
        if table.start < 0 or table.start + table.rows * table.width > size:
            raise ValueError(
                f"{caller}: feature {number}'s table of {table.rows} x {table.width} starts at "
                f"weights_offsets[{number}] = {table.start}, "
                f"and does not fit dev_weights of size {size}"
            )
    distinct = sorted({table for table in features if table.rows})
    shares_keys = len({table.first_key for table in distinct}) < len(distinct)
    if shares_keys or any(
        a.start + a.rows * a.width > b.start for a, b in itertools.pairwise(distinct)
    ):
        raise ValueError(
            f"{caller}: features that share a table must agree in weights_offsets, width and "
            "hash_size_cumsum, and other tables must not overlap"
        )
    return features


def _batch_sizes(
    caller: str,
    features: Sequence[Table],
    B_offsets: Values | None,
    output_offsets: Values | None,
    rank_offsets: Values | None,
    size: int,
) -> np.ndarray:
    """The batch size of each feature and rank, once the redundant VBE arguments agree."""
    running = integers(caller, "vbe_B_offsets_rank_per_feature", rank_offsets)
    if (
        running.ndim != 2
        or len(running) != len(features)
        or running.shape[1] < 2
        or running[:, 0].any()
        or (np.diff(running) < 0).any()
    ):
        raise ValueError(
            f"{caller}: vbe_B_offsets_rank_per_feature must have a row rising from 0 for each of "
            f"{len(features)} features, got {running.tolist()}"
        )
    sizes = np.diff(running)
    starts = np.cumsum([0, *(sizes.T * [table.width for table in features]).ravel()])
    expect(
        caller,
        "B_offsets",
        integers(caller, "B_offsets", B_offsets),
        np.cumsum([0, *running[:, -1]]),
    )
    name = "vbe_output_offsets_feature_rank"
    expect(caller, name, integers(caller, name, output_offsets), starts)
    expect(caller, "vbe_output_size", size, starts[-1])
    return sizes


class VariableBatch(NamedTuple):
    B_offsets: Array | None
    output_offsets: Array | None
    rank_offsets: Array | None
    output_size: int


def float_bags(
    caller: str, dev_weights: Array, weights_offsets: Values, D_offsets: Values, total_D: int,
    max_D: int, hash_size_cumsum: Values, indices: Array, offsets: Array, pooling_mode: int,
    feature_requires_grad: Values | None, variable: VariableBatch,
) -> Bags:  # fmt: skip
    """The bags of a lookup in tables of floats."""
    mode = pooling_of(caller, pooling_mode)
    if dev_weights.ndim != 1:
        raise ValueError(f"{caller}: dev_weights must be 1-D, got shape {dev_weights.shape}")
    starts = table_starts(caller, weights_offsets)
    columns = integers(caller, "D_offsets", D_offsets, (starts.size + 1,))
    keys = integers(caller, "hash_size_cumsum", hash_size_cumsum, (starts.size + 1,))
    listed = (tuple(each.tolist()) for each in (starts, columns, keys))
    features = _tables(caller, *listed, dev_weights.size, total_D, max_D)
    if feature_requires_grad is not None:
        integers(caller, "feature_requires_grad", feature_requires_grad, starts.shape)
    sizes = None
    if variable.B_offsets is not None:
        sizes = _batch_sizes(caller, features, *variable)
    elif variable.output_offsets is not None or variable.rank_offsets is not None:
        raise ValueError(
            f"{caller}: the vbe_ offsets take effect only with B_offsets, which is None"
        )
    return arrange(caller, features, mode, indices, offsets, sizes)


def where_trained(
    mask: Values | None, bags: Bags, values: Array | None, others: object
) -> Array | None:
    """`values` at the positions of the features whose sample weights have a gradient."""
    if mask is None or values is None:
        return values
    kept = integers(bags.lookup.caller, "feature_requires_grad", mask) != 0
    return where(_by_position(tuple(kept.tolist()), bags), values, others)


@functools.lru_cache(maxsize=64)
def _flag_lookup(flags: tuple[bool, ...], lookup: Lookup, count: int) -> Lookup:
    each = len(lookup.blocks) // len(flags)
    blocks = (
        Block(block.first_bag, block.bags, 0, 1, Table(int(flags[n // each]), 1, 1, 0))
        for n, block in enumerate(lookup.blocks)
    )
    return Lookup(lookup.caller, tuple(blocks), (count, 1), NONE)


def _by_position(flags: tuple[bool, ...], bags: Bags) -> Array:
    """Each position's feature's flag: an unpooled lookup in tables that are a lone 0 or 1."""
    device, count = arrays.device_of(bags.indices), bags.indices.size
    first_rows = arrays.zeros(count, bags.indices.dtype, device)
    spread = Bags(_flag_lookup(flags, bags.lookup, count), first_rows, bags.offsets)
    zero_and_one = astype(even_offsets(1, 1, device), np.float32)
    return reshape(pooling.pooled(zero_and_one, None, spread, np.float32), (count,))
