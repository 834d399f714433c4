"""Choosing whole jagged rows, in any order and any number of times."""

import math
from collections.abc import Sequence

import numpy as np

from dpkernels.core.registry import custom_op
from dpkernels.core.tracer import open_levels
from dpkernels.embedding.jagged.offsets import (
    NO_LIMIT,
    Bounds,
    checked_offsets,
    expect_vector,
    offsets_of,
    size_of,
)
from dpkernels.embedding.jagged.runs import chosen_runs, chosen_starts, copy_runs, copy_runs_into
from dpkernels.functions.elementwise.catalogue import astype, copy
from dpkernels.functions.indexing.grouping import RowIndex
from dpkernels.functions.indexing.segments import take_rows
from dpkernels.functions.shapes import concatenate
from dpkernels.functions.views import reshape
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array


def _choose(
    caller: str, names: tuple[str, str], ids: Array, lengths: Array, values: Array, size: int | None
) -> tuple[Array, Array, Array, int]:
    """The chosen lengths, their runs, and the result's size. `names` has those of `ids` and `size`.
    A row of a matrix of lengths is one run."""
    offsets = offsets_of(lengths, Bounds(caller, "lengths", len(values), "len(values)"))
    starts, sums = chosen_runs(offsets, ids, len(lengths), (caller, names[0]))
    room = NO_LIMIT if size is None else size_of(caller, names[1], size, offsets)
    offsets = offsets_of(sums, Bounds(caller, "the chosen lengths", room, names[1]))
    if lengths.ndim == 1:
        chosen = astype(sums, lengths.dtype)
    else:
        chosen = take_rows(lengths, RowIndex.of(caller, names[0], ids, len(lengths)))
    return chosen, starts, offsets, size_of(caller, names[1], size, offsets)


_choose_at_once = custom_op("dk::_choose_rows", composite=True, prepared=True)(_choose)


def _chosen(
    caller: str, names: tuple[str, str], axes: int, ids: Array, lengths: Array, values: Array,
    weights: Array | None, size: int | None,
) -> tuple[Array, Array, Array, int]:  # fmt: skip
    expect_vector(caller, names[0], ids)
    if lengths.ndim != axes or not values.ndim:
        raise ValueError(
            f"{caller}: expected {axes}-D lengths and values with an axis, "
            f"got the shapes {lengths.shape} and {values.shape}"
        )
    if weights is not None and weights.shape[:1] != values.shape[:1]:
        raise ValueError(f"{caller}: weights has shape {weights.shape}, and values {values.shape}")
    return (_choose if size is None else _choose_at_once)(caller, names, ids, lengths, values, size)


_PERMUTE = ("permute", "permuted_lengths_sum")


def _permuted(
    caller: str, axes: int, permute: Array, lengths: Array, values: Array, weights: Array | None,
    size: int | None,
) -> tuple[Array, Array, Array | None]:  # fmt: skip
    chosen, *runs = _chosen(caller, _PERMUTE, axes, permute, lengths, values, weights, size)
    return chosen, copy_runs(values, *runs), None if weights is None else copy_runs(weights, *runs)


@custom_op("fbgemm::jagged_index_select", composite=True)
def jagged_index_select(
    values: Array, lengths: Array, indices: Array, num_dense_output_rows: int | None = None
) -> list[Array]:
    """The values of the rows at `indices`, and those rows' lengths."""
    names, given = ("indices", "num_dense_output_rows"), (indices, lengths, values, None)
    chosen, *runs = _chosen("jagged_index_select", names, 1, *given, num_dense_output_rows)
    return [copy_runs(values, *runs), chosen]


@custom_op("fbgemm::jagged_index_select_2d_forward", composite=True, prepared=True)
def jagged_index_select_2d_forward(
    values: Array,
    indices: Array,
    input_offsets: Array,
    output_offsets: Array,
    num_dense_output_rows: int,
) -> Array:
    """The values of the rows at `indices`. Both offsets give each row's end, with no 0 first."""
    caller, name = "jagged_index_select_2d_forward", "num_dense_output_rows"
    for each in zip(
        ("indices", "input_offsets", "output_offsets"), (indices, input_offsets, output_offsets)
    ):
        expect_vector(caller, *each)
    if values.ndim != 2:
        raise ValueError(f"{caller}: values must be 2-D, got shape {values.shape}")
    count = size_of(caller, name, num_dense_output_rows, output_offsets)
    zero = arrays.zeros(1, np.int64, arrays.device_of(values))
    given, wanted = (
        concatenate([zero, astype(x, np.int64)]) for x in (input_offsets, output_offsets)
    )
    given = checked_offsets(
        given, Bounds(caller, "0 and input_offsets", len(values), "len(values)")
    )
    wanted = checked_offsets(wanted, Bounds(caller, "0 and output_offsets", count, name))
    starts = chosen_starts(given, indices, wanted, (caller, "indices", "output_offsets"))
    return copy_runs(values, starts, wanted, count)


@custom_op("fbgemm::permute_1D_sparse_data", composite=True)
def permute_1D_sparse_data(
    permute: Array,
    lengths: Array,
    values: Array,
    weights: Array | None = None,
    permuted_lengths_sum: int | None = None,
) -> tuple[Array, Array, Array | None]:
    """The lengths, values and weights of the rows at `permute`."""
    given = (permute, lengths, values, weights, permuted_lengths_sum)
    return _permuted("permute_1D_sparse_data", 1, *given)


@custom_op("fbgemm::permute_2D_sparse_data", composite=True)
def permute_2D_sparse_data(
    permute: Array,
    lengths: Array,
    values: Array,
    weights: Array | None = None,
    permuted_lengths_sum: int | None = None,
) -> tuple[Array, Array, Array | None]:
    """The lengths (features, batch), values and weights of the features at `permute`."""
    given = (permute, lengths, values, weights, permuted_lengths_sum)
    return _permuted("permute_2D_sparse_data", 2, *given)


_PREALLOCATED = "permute_2D_sparse_preallocated_out"
_OUTS = ("permuted_lengths_out", "permuted_indices_out", "permuted_weights_out")


def _leading_part(name: str, out: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """The part of `out` that a result fills."""
    if out.dtype != dtype:
        raise TypeError(f"{_PREALLOCATED}: {name} must hold {dtype}, got {out.dtype}")
    if out.ndim == 1 and out.size >= (size := math.prod(shape)):
        return out if out.size == size else out[:size]
    if out.ndim and out.shape[1:] == shape[1:] and len(out) >= shape[0]:
        return out if out.shape == shape else out[: shape[0]]
    raise ValueError(f"{_PREALLOCATED}: {name} of shape {out.shape} cannot hold {shape}")


@custom_op(f"fbgemm::{_PREALLOCATED}", mutates=_OUTS, composite=True)
def permute_2D_sparse_preallocated_out(
    permute: Array,
    lengths: Array,
    values: Array,
    weights: Array | None = None,
    permuted_lengths_sum: int | None = None,
    permuted_lengths_out: Array | None = None,
    permuted_indices_out: Array | None = None,
    permuted_weights_out: Array | None = None,
) -> tuple[Array | None, ...]:
    """As `permute_2D_sparse_data`, but a result goes to the start of its array if that is given."""
    given = (permute, lengths, values, weights, permuted_lengths_sum)
    chosen, starts, offsets, count = _chosen(_PREALLOCATED, _PERMUTE, 2, *given)
    outs = (permuted_lengths_out, permuted_indices_out, permuted_weights_out)
    shapes = (
        chosen.shape,
        *(() if x is None else (count, *x.shape[1:]) for x in (values, weights)),
    )
    parts = [
        None if out is None or x is None else _leading_part(name, out, shape, x.dtype)
        for name, out, shape, x in zip(_OUTS, outs, shapes, (chosen, values, weights))
    ]
    moved = None if weights is None else copy_runs(weights, starts, offsets, count)
    if parts[1] is not None and not open_levels.get():
        copy_runs_into(parts[1], values, starts, offsets)
        found = (chosen, None, moved)
    else:
        found = (chosen, copy_runs(values, starts, offsets, count), moved)
    for result, part in zip(found, parts):
        if result is not None and part is not None:
            copy(reshape(result, part.shape), part)
    return tuple(x if part is None else out for x, part, out in zip(found, parts, outs))


_LENGTHS, _CHOSEN = np.array([[2, 0], [0, 0], [1, 4]], np.int32), np.array([2, 1, 2, 0])
_choose_at_once.register_samples(
    lambda: [("sample", _PERMUTE, _CHOSEN, _LENGTHS, np.arange(7), 12)]
)
jagged_index_select.register_samples(
    lambda rng: [(rng.standard_normal((7, 3), np.float32), _LENGTHS.sum(1), _CHOSEN, 14)]
)


@jagged_index_select_2d_forward.register_samples
def _forward_samples(rng: np.random.Generator) -> list[Sequence[object]]:
    ends = np.cumsum(_LENGTHS.sum(1)), np.cumsum(_LENGTHS.sum(1)[_CHOSEN])
    return [(rng.standard_normal((7, 3), np.float32), _CHOSEN, *ends, 12)]


for _op, _lengths in (
    (permute_1D_sparse_data, _LENGTHS.sum(1)),
    (permute_2D_sparse_data, _LENGTHS),
    (permute_2D_sparse_preallocated_out, _LENGTHS),
):
    _op.register_samples(
        lambda rng, lengths=_lengths: [
            (_CHOSEN, lengths, rng.integers(0, 99, 7), rng.random(7, np.float32), 12)
        ]
    )
