"""Merging requests that each rank several ads: from request, feature, ad to feature, request, ad.

`batch_offsets` counts the ads before each request. With `broadcast`, a request has one bag for each
feature, which all its ads share.
"""

import math

import numpy as np

from dpkernels import language as dl
from dpkernels.core.registry import custom_op
from dpkernels.embedding.jagged.offsets import (
    Bounds,
    checked_offsets,
    expect_vector,
    row_holding,
    size_of,
)
from dpkernels.embedding.jagged.runs import chosen_starts, copy_runs
from dpkernels.functions.indexing.grouping import RowIndex
from dpkernels.functions.indexing.segments import take_rows
from dpkernels.functions.indexing.sorting import POSITION_MASK
from dpkernels.functions.ordering.keys import flat
from dpkernels.functions.shapes import concatenate
from dpkernels.kernels.kernel import builtin_kernel, serial_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Memory
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array

_SPAN = {"cpu": 4096, "gpu": 1}


@serial_kernel
def find_sources(
    item: Item, firsts: Memory, bags: int, span: int, broadcast: dl.constexpr, sources: Memory
) -> None:
    feature, ad, (features, ads) = item.get_id(0), item.get_id(1) * span, sources.shape
    end, request = min(ad + span, ads), row_holding(firsts, 0, firsts.size, ad)
    while ad < end:
        stop = min(firsts[request + 1], end) if request + 1 < firsts.size else end
        source, step = bags, 0  # an ad of no request is padding
        if 0 <= request < firsts.size - 1:
            first, count = firsts[request], firsts[request + 1] - firsts[request]
            source = features * request + feature
            if not broadcast:
                source, step = features * first + feature * count - first, 1
        for each in range(ad, stop):
            dl.store(sources, feature * ads + each, min(max(source + step * each, 0), bags))
        ad, request = max(ad, stop), request + 1


@custom_op("dk::_sources_of_ads", prepared=True)
def _sources(firsts: Array, bags: int, features: int, ads: int, broadcast: bool) -> Array:
    """The given bag for each feature and ad, or `bags` for an ad that is padding."""
    device = arrays.device_of(firsts)
    found, span = arrays.empty((features, ads), np.int32, device), _SPAN[device.tuning]
    launch(find_sources, (features, -(-ads // span)), flat(firsts), bags, span, broadcast, found)
    return arrays.view(found, (features * ads,))


@builtin_kernel
def list_requests(item: Item, firsts: Memory, ads: int, starts: Memory, offsets: Memory) -> None:
    feature, request, features = item.get_id(0), item.get_id(1), item.get_range(0)
    at, first = feature * (firsts.size - 1) + request, firsts[request]
    starts[at] = max(features * first + feature * (firsts[request + 1] - first), 0)
    offsets[at + 1] = feature * ads + firsts[request + 1]


@custom_op("dk::_runs_of_requests", prepared=True)
def _request_runs(firsts: Array, features: int, ads: int) -> tuple[Array, Array]:
    """The bags of one request and feature stay together."""
    device, extent = arrays.device_of(firsts), (features, firsts.size - 1)
    starts = arrays.empty(math.prod(extent), np.int64, device)
    offsets = arrays.zeros(starts.size + 1, np.int64, device)
    launch(list_requests, extent, flat(firsts), ads, starts, offsets)
    return starts, offsets


_request_runs.register_samples(lambda: [(np.array([0, 1, 1, 3]), 2, 3)])


_sources.register_samples(
    lambda: [(np.array([0, 1, 1, 3]), 6, 2, 4, each) for each in (False, True)]
)


def _requests(
    caller: str, batch_offsets: Array, bags: int, ads: int, broadcast: bool, room: int
) -> tuple[Array, int]:
    """The checked offsets, and the number of features. Of `room` ads, `ads` are real."""
    expect_vector(caller, "batch_offsets", batch_offsets)
    groups = len(batch_offsets) - 1 if broadcast else ads
    if ads < 0 or (bags % groups if groups > 0 else bags):
        kind = "requests" if broadcast else "ads"
        raise ValueError(
            f"{caller}: {bags} bags are not the same number for each of {groups} {kind}"
        )
    features = bags // max(groups, 1)
    if max(features * room, bags) >= POSITION_MASK:
        raise ValueError(f"{caller}: {features * room:,} bags are past the limit of 2**31 - 1")
    bounds = Bounds(caller, "batch_offsets", ads, "num_ads_in_batch", exact=True, from_zero=True)
    return checked_offsets(batch_offsets, bounds), features


@custom_op("fbgemm::reorder_batched_ad_lengths", composite=True, prepared=True)
def reorder_batched_ad_lengths(
    cat_ad_lengths: Array,
    batch_offsets: Array,
    num_ads_in_batch: int,
    broadcast_lengths: bool = False,
    max_batch_size: int = 0,
) -> Array:
    """The bags' lengths by feature. `max_batch_size` pads each feature's with zeros."""
    caller, ads = "reorder_batched_ad_lengths", num_ads_in_batch
    if cat_ad_lengths.ndim != 1:
        raise ValueError(f"{caller}: cat_ad_lengths must be 1-D, got shape {cat_ad_lengths.shape}")
    if 0 < max_batch_size < ads:
        raise ValueError(f"{caller}: max_batch_size is {max_batch_size}, and there are {ads} ads")
    room, bags = max(max_batch_size, ads), len(cat_ad_lengths)
    firsts, features = _requests(caller, batch_offsets, bags, ads, broadcast_lengths, room)
    if room == ads and not broadcast_lengths:
        return copy_runs(cat_ad_lengths, *_request_runs(firsts, features, ads), bags)
    sources = _sources(firsts, bags, features, room, broadcast_lengths)
    return take_rows(
        cat_ad_lengths, RowIndex.of(caller, "sources", sources, bags + 1)._replace(rows=bags)
    )


@custom_op("dk::_reorder_ads", composite=True, prepared=True)
def _reordered(
    given: Array, values: Array, wanted: Array, batch_offsets: Array, room: int, broadcast: bool,
    count: int,
) -> Array:  # fmt: skip
    caller, name = "reorder_batched_ad_indices", "reordered_cat_ad_offsets"
    given = checked_offsets(
        given, Bounds(caller, "cat_ad_offsets", len(values), "len(cat_ad_indices)")
    )
    size = "num_indices_after_broadcast" if broadcast else "len(cat_ad_indices)"
    wanted = checked_offsets(wanted, Bounds(caller, name, count, size, from_zero=True))
    bags, ads, padded = len(given) - 1, room, not broadcast and room and len(wanted) > len(given)
    if padded:  # by max_batch_size, with bags that are empty
        ads, given = bags // max((len(wanted) - 1) // room, 1), concatenate([given, given[-1:]])
    firsts, features = _requests(caller, batch_offsets, bags, ads, broadcast, room)
    sources = _sources(firsts, bags, features, room, broadcast)
    starts = chosen_starts(given, sources, wanted, (caller, "the bags", name))
    return copy_runs(values, starts, wanted, count)


@custom_op("fbgemm::reorder_batched_ad_indices", composite=True)
def reorder_batched_ad_indices(
    cat_ad_offsets: Array,
    cat_ad_indices: Array,
    reordered_cat_ad_offsets: Array,
    batch_offsets: Array,
    num_ads_in_batch: int,
    broadcast_indices: bool = False,
    num_indices_after_broadcast: int = -1,
) -> Array:
    """The bags' indices by feature, given the offsets of `reorder_batched_ad_lengths`'s result."""
    caller, name = "reorder_batched_ad_indices", "num_indices_after_broadcast"
    if not cat_ad_indices.ndim:
        raise ValueError(f"{caller}: cat_ad_indices needs an axis, got a 0-d array")
    count, given = len(cat_ad_indices), (cat_ad_offsets, cat_ad_indices, reordered_cat_ad_offsets)
    if broadcast_indices:
        expect_vector(caller, "reordered_cat_ad_offsets", reordered_cat_ad_offsets)
        size = None if num_indices_after_broadcast < 0 else num_indices_after_broadcast
        count = max(size_of(caller, name, size, reordered_cat_ad_offsets), 0)
    return _reordered(*given, batch_offsets, num_ads_in_batch, broadcast_indices, count)


_FIRSTS, _GIVEN, _WANTED = np.array([0, 1, 2]), np.array([0, 1, 3, 3, 7]), np.array([0, 1, 1, 3, 7])
_reordered.register_samples(lambda: [(_GIVEN, np.arange(7), _WANTED, _FIRSTS, 2, False, 7)])
reorder_batched_ad_lengths.register_samples(
    lambda rng: [(rng.random(4, np.float32), np.array([0, 1, 3]), 3, True)]
)
reorder_batched_ad_indices.register_samples(
    lambda rng: [(_GIVEN, rng.random(7, np.float32), _WANTED, _FIRSTS, 2)]
)
