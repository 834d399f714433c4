"""`embedding_bag`, with the meaning of `torch.nn.functional.embedding_bag`."""

import functools
import operator

import numpy as np

from dpkernels import language as dl
from dpkernels.core.placement import Placement
from dpkernels.core.registry import custom_op
from dpkernels.core.tracer import as_constant
from dpkernels.embedding.lookup import forward, pooling
from dpkernels.embedding.lookup.bags import (
    Bags,
    conclude,
    even_offsets,
    index_vector,
    sample_weights,
)
from dpkernels.embedding.lookup.joining import Joined, own_elements
from dpkernels.embedding.lookup.layout import (
    BAGS,
    MEAN,
    NO_PADDING,
    ROWS,
    START,
    SUM,
    Block,
    Lookup,
    Table,
    open_ended,
    plans,
)
from dpkernels.functions.elementwise.catalogue import full, maximum, where
from dpkernels.functions.elementwise.op import fixed
from dpkernels.functions.indexing.alarm import Alarm
from dpkernels.functions.indexing.segments import take
from dpkernels.functions.shapes import concatenate
from dpkernels.functions.views import reshape
from dpkernels.kernels.kernel import builtin_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language import promotion
from dpkernels.language.types import Item, Memory
from dpkernels.plumbing.choices import choice
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array

_NAME = "embedding_bag"


@builtin_kernel
def find_largest(
    item: Item,
    weight: Memory,
    blocks: Memory,
    indices: Memory,
    offsets: Memory,
    padding: int,
    out: Memory,
    alarm: Memory,
) -> None:
    """Where in the table each column's first largest value lies, or -1 for an empty bag."""
    bag, column, width = item.get_id(0), item.get_id(1), out.shape[1]
    start, rows = blocks[bag // blocks[0, BAGS], START], blocks[0, ROWS]  # a block for each example
    best, largest = -1, dl.cast(0, weight.dtype)
    for at in range(max(offsets[bag], 0), min(offsets[bag + 1], indices.size)):
        index = indices[at]
        if index < 0 or index >= rows:
            alarm[0] = 1
        elif index != padding:
            value = weight[start + index * width + column]
            if best < 0 or value > largest or (value != value and largest == largest):
                best, largest = index * width + column, value
    out[bag, column] = best


_or_zero = fixed(lambda places, values: where(places < 0, 0, values), _NAME)


@custom_op("dk::_places_of_largest", prepared=True)
def _places_of_largest(weight: Array, bags: Bags) -> Array:
    lookup, source = bags.lookup, forward.flat(weight)
    pooling.expect_fit(bags, weight.size, None, None)
    places, alarm = arrays.empty(lookup.shape, np.int64, source.device), Alarm(source.device)
    for plan in plans(lookup, source.device):
        out = arrays.view(places, (bags.offsets.size - 1, plan.width))
        given = (source, plan.blocks, bags.indices, bags.offsets, lookup.padding)
        launch(find_largest, out.shape, *given, out, alarm.flag)
    conclude(bags, alarm)
    return places


@_places_of_largest.register_batch
def _places_batch(size: int, batched: tuple[bool, bool], weight: Array, bags: Bags) -> Array:
    whole = Joined.of(size, batched[1], bags, own_elements(batched[0], weight))
    return _places_of_largest(weight, whole.bags)


@_places_of_largest.register_reference
def _places_reference(weight: np.ndarray, bags: Bags) -> np.ndarray:
    indices, width = arrays.asnumpy(bags.indices), weight.shape[1]
    places = np.full(bags.lookup.shape, -1)
    for bag, rows in enumerate(np.split(indices, arrays.asnumpy(bags.offsets)[1:-1])):
        if (rows := rows[rows != bags.lookup.padding]).size:
            places[bag] = rows[weight[rows].argmax(0)] * width + np.arange(width)
    return places


@_places_of_largest.register_samples
def _places_samples(rng: np.random.Generator) -> list[tuple]:
    batch = map(arrays.asarray, (rng.integers(0, 5, 9), np.array([0, 3, 3, 9])))
    return [(rng.standard_normal((5, 8), np.float32), Bags(_lookup(5, 8, 3, False, 2), *batch))]


def _pool_largest(weight: Array, bags: Bags) -> Array:
    places = _places_of_largest(as_constant(weight), bags)
    if not weight.size:
        return arrays.zeros(places.shape, weight.dtype, arrays.device_of(places))
    return _or_zero(places, take(weight, maximum(places, 0)))


@functools.lru_cache(maxsize=256)
def _lookup(rows: int, width: int, bags: int, mean: bool, padding: int) -> Lookup:
    return Lookup(
        _NAME,
        (Block(0, bags, 0, width, Table(0, rows, width, 0)),),
        (bags, width),
        MEAN if mean else SUM,
        padding,
    )


def _bounds(indices: Array, offsets: Array | None, include_last_offset: bool) -> Array:
    if indices.ndim == 2:
        if offsets is not None:
            raise ValueError(
                f"{_NAME}: a 2-D input holds bags of one length, so offsets must be None"
            )
        return even_offsets(*indices.shape, arrays.device_of(indices))
    if indices.ndim != 1 or offsets is None:
        raise ValueError(
            f"{_NAME}: input must be 2-D, or 1-D with offsets; got shape {indices.shape}"
        )
    offsets = index_vector(_NAME, "offsets", offsets)
    if not include_last_offset:
        end = full((1,), indices.size, offsets.dtype, arrays.device_of(offsets))
        return concatenate([offsets, end])
    if not offsets.size:
        raise ValueError(f"{_NAME}: with include_last_offset, offsets needs at least one entry")
    return offsets


def embedding_bag(
    input: Array,
    weight: Array,
    offsets: Array | None = None,
    *,
    mode: str = "mean",
    per_sample_weights: Array | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    padded: bool = False,
) -> Array:
    """The sum, mean or max of each bag of rows of `weight`. An empty bag gives zeros.

    With `padded` and `include_last_offset`, indices past the last offset are ignored.
    """
    if padded and not include_last_offset:
        raise ValueError(f"{_NAME}: padded needs include_last_offset=True, to mark the end")
    mode = choice(_NAME, "mode", mode, ("sum", "mean", "max"))
    if per_sample_weights is not None and mode != "sum":
        raise ValueError(f"{_NAME}: per_sample_weights needs mode='sum', got {mode!r}")
    call = Placement(
        _NAME, input=input, weight=weight, offsets=offsets, per_sample_weights=per_sample_weights
    )
    indices, weight, offsets, factors = call.arrays
    if weight.dtype.kind != "f":
        raise TypeError(f"{_NAME}: weight must hold floats, got {weight.dtype}")
    if weight.ndim != 2 or not weight.shape[1]:
        raise ValueError(
            f"{_NAME}: weight must be (rows, width) with a width above 0, got {weight.shape}"
        )
    rows, padding = weight.shape[0], NO_PADDING
    if padding_idx is not None:
        if not -rows <= operator.index(padding_idx) < rows:
            raise ValueError(
                f"{_NAME}: padding_idx {padding_idx} is outside a table of {rows} rows"
            )
        padding = int(padding_idx) % rows
    offsets = _bounds(indices, offsets, include_last_offset)
    factors = sample_weights(
        _NAME, "per_sample_weights", factors, indices, promotion.working(weight.dtype)
    )
    if indices.ndim == 2:
        indices, factors = (x if x is None else reshape(x, (x.size,)) for x in (indices, factors))
    lookup = _lookup(*weight.shape, offsets.size - 1, mode == "mean", padding)
    bags = Bags(
        open_ended(lookup) if padded else lookup, index_vector(_NAME, "input", indices), offsets
    )
    if mode == "max":
        return call.result(_pool_largest(weight, bags))
    return call.result(pooling.pooled(weight, factors, bags, weight.dtype))
