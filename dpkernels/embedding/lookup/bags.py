"""A batch's indices and offsets: checking them, explaining what is wrong, and repairing it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dpkernels.embedding.lookup import layout
from dpkernels.embedding.lookup.layout import Lookup, Table
from dpkernels.functions.elementwise.catalogue import astype, contiguous
from dpkernels.functions.indexing.alarm import Alarm, expect_integers
from dpkernels.kernels.kernel import kernel
from dpkernels.kernels.launch import launch
from dpkernels.runtime import arrays

_INDEX_TYPES = frozenset(map(np.dtype, (np.int32, np.int64)))


class BadOffsetsError(ValueError):
    """Offsets that do not rise from 0 to the number of indices."""


class Bags(NamedTuple):
    lookup: Lookup
    indices: Any
    offsets: Any


def index_vector(caller: str, name: str, values: Any) -> Any:
    expect_integers(caller, name, values)
    if values.ndim != 1:
        raise ValueError(f"{caller}: {name} must be 1-D, got shape {values.shape}")
    return contiguous(values if values.dtype in _INDEX_TYPES else astype(values, np.int64))


def sample_weights(
    caller: str, name: str, values: Any, indices: Any, dtype: Any = np.float32
) -> Any:
    if values is None:
        return None
    if values.dtype.kind != "f":
        raise TypeError(f"{caller}: {name} must hold floats, got {values.dtype}")
    if values.shape != indices.shape:
        raise ValueError(
            f"{caller}: {name} has shape {values.shape}, and the indices {indices.shape}"
        )
    return astype(values, dtype)


def bag_span(blocks: Any, block: int, sample: int, offsets: Any, count: int) -> tuple[int, int]:
    """In a kernel: a bag's positions, held inside the indices whatever the offsets say."""
    bag = blocks[block, layout.FIRST_BAG] + sample
    first = min(max(offsets[bag], 0), count)
    return first, min(max(offsets[bag + 1], first), count)


@kernel
def check_offsets(item: Any, offsets: Any, count: int, alarm: Any) -> None:
    at = item.get_id(0)
    following = offsets[at + 1] if at + 1 < offsets.size else count
    if (
        offsets[at] > following
        or (at == 0 and offsets[at] != 0)
        or offsets[offsets.size - 1] != count
    ):
        alarm[0] = 1


@kernel
def ramp(item: Any, step: int, out: Any) -> None:
    out[item.get_id(0)] = item.get_id(0) * step


def even_offsets(indices: Any, bags: int, length: int) -> Any:
    offsets = arrays.empty(bags + 1, np.int64, arrays.device_of(indices))
    launch(ramp, bags + 1, length, offsets)
    return offsets


def expect_valid_offsets(caller: str, offsets: np.ndarray, count: int) -> None:
    if offsets[0] != 0:
        raise BadOffsetsError(f"{caller}: offsets must start at 0, got {offsets[0]}")
    if (falls := np.flatnonzero(offsets[1:] < offsets[:-1])).size:
        at = falls[0] + 1
        raise BadOffsetsError(
            f"{caller}: offsets must not fall, "
            f"but offsets[{at}] is {offsets[at]} after {offsets[at - 1]}"
        )
    if offsets[-1] != count:
        raise BadOffsetsError(
            f"{caller}: offsets must end at the number of indices, {count}, got {offsets[-1]}"
        )


def row_counts(lookup: Lookup, offsets: np.ndarray) -> np.ndarray:
    """The size of the table that each position reads."""
    blocks = sorted(lookup.blocks)
    lengths = [offsets[block.first_bag + block.bags] - offsets[block.first_bag] for block in blocks]
    return np.repeat([block.table.rows for block in blocks], lengths)


def conclude(bags: Bags, alarm: Alarm) -> None:
    """After kernels that ring on a bad index: check the offsets too, and raise on either."""
    lookup, count = bags.lookup, bags.indices.size
    launch(check_offsets, bags.offsets.size, bags.offsets, count, alarm.flag)
    if not alarm.rang():
        return
    indices, offsets = arrays.asnumpy(bags.indices), arrays.asnumpy(bags.offsets)
    expect_valid_offsets(lookup.caller, offsets, count)
    rows = row_counts(lookup, offsets)
    at = int(np.argmax((indices < 0) | (indices >= rows)))
    bag = np.searchsorted(offsets, at, "right") - 1
    raise IndexError(
        f"{lookup.caller}: indices[{at}] is {indices[at]} (in bag {bag}), out of range for a table "
        f"of {rows[at]} rows"
    )


def arrange(
    caller: str,
    features: tuple[Table, ...],
    pooling: str,
    indices: Any,
    offsets: Any,
    sizes: Any = None,
) -> Bags:
    """The bags of a feature-major batch. `sizes[feature, rank]` makes its batch sizes variable."""
    indices, offsets = (
        index_vector(caller, "indices", indices),
        index_vector(caller, "offsets", offsets),
    )
    if sizes is not None:
        if pooling == "none":
            raise ValueError(f"{caller}: variable batch sizes need sum or mean pooling")
        if offsets.size != sizes.sum() + 1:
            raise ValueError(
                f"{caller}: the batch sizes add up to {sizes.sum()} bags, "
                "so offsets needs one more "
                f"entry than that, got {offsets.size}"
            )
        return Bags(
            layout.variable_batch(caller, features, sizes, pooling == "mean"), indices, offsets
        )
    batch = layout.batch_of(caller, offsets, len(features))
    if pooling != "none":
        return Bags(
            layout.fixed_batch(caller, features, batch, pooling == "mean"), indices, offsets
        )
    host = arrays.asnumpy(offsets)
    expect_valid_offsets(caller, host, indices.size)
    bounds = [int(host[n * batch]) for n in range(len(features) + 1)]
    return Bags(
        layout.unpooled(caller, features, bounds), indices, even_offsets(indices, indices.size, 1)
    )


def repaired(
    features: Sequence[Table], indices: Any, offsets: Any, sizes: Any
) -> tuple[Any, Any, int, int]:
    """Copies with the offsets clamped into order and bad indices at 0, and how many of each."""
    device, given_offsets, given = (
        arrays.device_of(indices),
        arrays.asnumpy(offsets),
        arrays.asnumpy(indices),
    )
    mended = np.maximum.accumulate(np.clip(np.concatenate([[0], given_offsets[1:]]), 0, given.size))
    mended[-1] = given.size
    per_feature = (
        sizes.sum(1) if sizes is not None else [(mended.size - 1) // len(features)] * len(features)
    )
    lengths = np.diff(mended[np.cumsum([0, *per_feature])])
    bad = (given < 0) | (given >= np.repeat([table.rows for table in features], lengths))
    return (
        arrays.upload(np.where(bad, 0, given).astype(given.dtype), device),
        arrays.upload(mended.astype(given_offsets.dtype), device),
        int(bad.sum()),
        int((mended != given_offsets).sum()),
    )
