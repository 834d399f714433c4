"""Choosing whole jagged rows, in any order and any number of times."""

import numpy as np

from dpkernels.core.registry import custom_op
from dpkernels.embedding.jagged.offsets import (
    Bounds,
    expect_vector,
    located,
    offsets_of,
    running_total,
    size_of,
)
from dpkernels.functions.creation import iota
from dpkernels.functions.elementwise.catalogue import minimum, subtract, where
from dpkernels.functions.elementwise.op import fixed
from dpkernels.functions.indexing.grouping import RowIndex
from dpkernels.functions.indexing.segments import take_rows
from dpkernels.functions.indexing.sorting import MAX_KEYS, POSITION_BITS, POSITION_MASK
from dpkernels.functions.views import broadcast_to
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array

_record = fixed(lambda row, at: row << POSITION_BITS | at, "record")
_source = fixed(
    lambda row, rows, start, place, end: where(row < rows, minimum(start + place, end), end),
    "source_of_position",
)


def _positions(
    offsets: Array, chosen: RowIndex, end: int, caller: str, name: str, size: int | None
) -> RowIndex:
    """Where each position of the chosen rows comes from. Any further positions are padding."""
    starts = take_rows(offsets[:-1], chosen)
    lengths = subtract(take_rows(offsets[1:], chosen), starts)
    count = size_of(caller, name, size, running_total(lengths))
    if count > POSITION_MASK or end >= MAX_KEYS:
        raise ValueError(
            f"{caller}: {count:,} of {end:,} values are past the limit of 2**31 - 1 of 2**32 - 1"
        )
    bounds = Bounds(caller, "the chosen lengths", count, name)
    rows, places = located(offsets_of(lengths, bounds), count)
    numbers = iota(count, arrays.device_of(offsets))
    own_starts = take_rows(starts, RowIndex(_record(rows, numbers), len(starts)))
    return RowIndex(_record(_source(rows, len(starts), own_starts, places, end), numbers), end)


@custom_op("fbgemm::jagged_index_select", composite=True)
def jagged_index_select(
    values: Array, lengths: Array, indices: Array, num_dense_output_rows: int | None = None
) -> list[Array]:
    """The values of the rows at `indices`, and those rows' lengths."""
    caller = "jagged_index_select"
    expect_vector(caller, "lengths", lengths)
    expect_vector(caller, "indices", indices)
    if not values.ndim:
        raise ValueError(f"{caller}: values needs an axis, got a 0-d array")
    offsets = offsets_of(lengths, Bounds(caller, "lengths", len(values), "len(values)"))
    chosen = RowIndex.of(caller, "indices", indices, len(lengths))
    size = ("num_dense_output_rows", num_dense_output_rows)
    positions = _positions(offsets, chosen, len(values), caller, *size)
    return [take_rows(values, positions), take_rows(lengths, chosen)]


@custom_op("fbgemm::permute_2D_sparse_data", composite=True)
def permute_2D_sparse_data(
    permute: Array,
    lengths: Array,
    values: Array,
    weights: Array | None = None,
    permuted_lengths_sum: int | None = None,
) -> tuple[Array, Array, Array | None]:
    """The lengths (features, batch), values and weights of the features at `permute`."""
    caller = "permute_2D_sparse_data"
    expect_vector(caller, "permute", permute)
    if lengths.ndim != 2 or not values.ndim:
        raise ValueError(
            f"{caller}: expected lengths of (features, batch) and values with an axis, "
            f"got the shapes {lengths.shape} and {values.shape}"
        )
    if weights is not None and weights.shape[:1] != values.shape[:1]:
        raise ValueError(f"{caller}: weights has shape {weights.shape}, and values {values.shape}")
    features, batch = lengths.shape
    offsets = offsets_of(lengths, Bounds(caller, "lengths", len(values), "len(values)"))
    by_feature = offsets[::batch] if batch else broadcast_to(offsets, (features + 1,))
    chosen = RowIndex.of(caller, "permute", permute, features)
    size = ("permuted_lengths_sum", permuted_lengths_sum)
    positions = _positions(by_feature, chosen, len(values), caller, *size)
    moved = None if weights is None else take_rows(weights, positions)
    return take_rows(lengths, chosen), take_rows(values, positions), moved


_LENGTHS, _CHOSEN = np.array([[2, 0], [0, 0], [1, 4]], np.int32), np.array([2, 1, 2, 0])
jagged_index_select.register_samples(
    lambda rng: [(rng.standard_normal((7, 3), np.float32), _LENGTHS.sum(1), _CHOSEN, 14)]
)
permute_2D_sparse_data.register_samples(
    lambda rng: [(_CHOSEN, _LENGTHS, rng.integers(0, 99, 7), rng.random(7, np.float32), 12)]
)
