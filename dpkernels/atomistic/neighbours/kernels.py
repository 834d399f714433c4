"""The two searches: candidates from a grid of bins, and edges from candidates.

An atom's place is three integers, which `bases` turns into angstroms; a periodic direction repeats
after PERIOD. Differences are exact, so an edge's vector does not depend on how atoms were wrapped,
nor its precision on the size of the cell. A candidate packs a sender and its image in one integer,
and each atom's are sorted, so the edges come in one order whichever search found them.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import dpkernels as dk
from dpkernels import Array
from dpkernels import language as dl
from dpkernels.atomistic.structure import OVERLAP, capacity_for
from dpkernels.extending import Item, Memory, serial_kernel

PERIOD = 2**52
MOST_IMAGES = 512  # to either side
_IMAGE_BITS = 10
_TROUBLE = 2**31  # more edges than a graph takes
_TOO_CLOSE = (0.999 * OVERLAP) ** 2


class Frames(NamedTuple):
    places: Array  # (atoms, 3)
    owners: Array  # each atom's structure
    bases: Array  # (structures, 3, 3)


class Grid(NamedTuple):
    layouts: Array  # (structures, 4, 3): bins, their reach, periodicity, and the first bin's number
    bins: Array  # (atoms, 3)
    order: Array  # the atoms, by bin
    numbers: Array  # their bins' numbers


def _vector(places: Memory, bases: Memory, owner: int, atom: int, candidate: int) -> tuple:
    other, mask = candidate >> 3 * _IMAGE_BITS, 2 * MOST_IMAGES - 1
    a = ((candidate >> 2 * _IMAGE_BITS & mask) - MOST_IMAGES) * PERIOD
    b = ((candidate >> _IMAGE_BITS & mask) - MOST_IMAGES) * PERIOD
    c = ((candidate & mask) - MOST_IMAGES) * PERIOD
    u = dl.cast(places[other, 0] - places[atom, 0] + a, bases.dtype)
    v = dl.cast(places[other, 1] - places[atom, 1] + b, bases.dtype)
    w = dl.cast(places[other, 2] - places[atom, 2] + c, bases.dtype)
    return (
        u * bases[owner, 0, 0] + v * bases[owner, 1, 0] + w * bases[owner, 2, 0],
        u * bases[owner, 0, 1] + v * bases[owner, 1, 1] + w * bases[owner, 2, 1],
        u * bases[owner, 0, 2] + v * bases[owner, 1, 2] + w * bases[owner, 2, 2],
    )


def _span(layouts: Memory, bins: Memory, owner: int, atom: int, axis: int) -> tuple[int, int]:
    own, reach = bins[atom, axis], layouts[owner, 1, axis]
    if layouts[owner, 2, axis]:
        return own - reach, own + reach + 1
    return max(own - reach, 0), min(own + reach + 1, layouts[owner, 0, axis])


def _first_not_below(numbers: Memory, number: int) -> int:
    low, high = 0, numbers.size
    while low < high:
        middle = (low + high) >> 1
        if numbers[middle] < number:
            low = middle + 1
        else:
            high = middle
    return low


def _insert(out: Memory, first: int, at: int, candidate: int) -> None:
    while at > first and out[at - 1] > candidate:
        out[at] = out[at - 1]
        at -= 1
    out[at] = candidate


@functools.partial(serial_kernel, sums=64)
def find_candidates(
    item: Item,
    places: Memory,
    owners: Memory,
    bases: Memory,
    layouts: Memory,
    bins: Memory,
    order: Memory,
    numbers: Memory,
    squared_radius: float,
    starts: Memory,
    counts: Memory,
    out: Memory,
) -> None:
    atom = item.get_id(0)
    owner, first, end, found = owners[atom], starts[atom], starts[atom + 1], 0
    na, nb, nc = layouts[owner, 0, 0], layouts[owner, 0, 1], layouts[owner, 0, 2]
    a_from, a_to = _span(layouts, bins, owner, atom, 0)
    b_from, b_to = _span(layouts, bins, owner, atom, 1)
    c_from, c_to = _span(layouts, bins, owner, atom, 2)
    for a in range(a_from, a_to):
        for b in range(b_from, b_to):
            for c in range(c_from, c_to):
                number = layouts[owner, 3, 0] + (a % na * nb + b % nb) * nc + c % nc
                image = (a // na + MOST_IMAGES << _IMAGE_BITS) + b // nb + MOST_IMAGES
                image = (image << _IMAGE_BITS) + c // nc + MOST_IMAGES
                at_home = 0 <= a < na and 0 <= b < nb and 0 <= c < nc
                at = _first_not_below(numbers, number)
                while at < numbers.size and numbers[at] == number:
                    candidate = order[at] << 3 * _IMAGE_BITS | image
                    x, y, z = _vector(places, bases, owner, atom, candidate)
                    if x * x + y * y + z * z < squared_radius and (
                        order[at] != atom or not at_home
                    ):
                        if first + found < end:
                            _insert(out, first, first + found, candidate)
                        found += 1
                    at += 1
    counts[atom] = found


@serial_kernel
def select_edges(
    item: Item,
    places: Memory,
    owners: Memory,
    bases: Memory,
    bounds: Memory,
    candidates: Memory,
    cutoff: float,
    starts: Memory,
    counts: Memory,
    receivers: Memory,
    senders: Memory,
    vectors: Memory,
) -> None:
    atom = item.get_id(0)
    if atom >= owners.size:
        edge = starts[owners.size] + atom - owners.size
        receivers[edge] = senders[edge] = 0
        vectors[edge, 0] = vectors[edge, 1] = vectors[edge, 2] = cutoff / 2
        return
    edge, end, trouble = starts[atom], starts[atom + 1], 0
    for at in range(bounds[atom], bounds[atom + 1]):
        x, y, z = _vector(places, bases, owners[atom], atom, candidates[at])
        squared = x * x + y * y + z * z
        if squared < _TOO_CLOSE:
            trouble = _TROUBLE
        if squared < cutoff * cutoff:
            if edge < end:
                receivers[edge], senders[edge] = atom, candidates[at] >> 3 * _IMAGE_BITS
                vectors[edge, 0], vectors[edge, 1], vectors[edge, 2] = x, y, z
            edge += 1
    counts[atom] = edge - starts[atom] + trouble


class TroubleError(ValueError):
    """Two atoms overlap, or there are too many edges."""


def _counted(frames: Frames, run: Callable[[Array, Array], object]) -> tuple[Array, Array, int]:
    """A kernel that is given no room only counts."""
    size, device = len(frames.owners), dk.device_of(frames.owners)
    counts = dk.empty(size, np.int64, device)
    run(dk.zeros(size + 1, np.int64, device), counts)
    starts = dk.cumulative_sum(counts, include_initial=True)
    if (total := int(dk.asnumpy(starts[size:])[0])) >= _TROUBLE:
        raise TroubleError("the structures have more than 2**31 - 1 pairs of neighbours")
    return starts, counts, total


@dk.custom_op("atomistic::_candidates")
def candidates_within(frames: Frames, grid: Grid, radius: float) -> tuple[Array, Array]:
    """Where each atom's candidates start, and the candidates."""

    def run(starts: Array, counts: Array, total: int = 0) -> Array:
        out = dk.empty(total, np.int64, dk.device_of(starts))
        dk.launch(find_candidates, len(counts), *frames, *grid, radius**2, starts, counts, out)
        return out

    starts, counts, total = _counted(frames, run)
    return starts, run(starts, counts, total)


@dk.custom_op("atomistic::_edges")
def edges_within(
    frames: Frames, bounds: Array, candidates: Array, cutoff: float
) -> tuple[Array, Array, Array, int]:
    """Receivers, senders and vectors, padded to a capacity, and how many are edges."""

    def run(starts: Array, counts: Array, total: int = 0, capacity: int = 0) -> list[Array]:
        device = dk.device_of(starts)
        out = [dk.empty(capacity, np.int64, device) for _ in range(2)]
        out.append(dk.empty((capacity, 3), frames.bases.dtype, device))
        arguments = (*frames, bounds, candidates, cutoff, starts, counts, *out)
        dk.launch(select_edges, len(counts) + capacity - total, *arguments)
        return out

    starts, counts, total = _counted(frames, run)
    receivers, senders, vectors = run(starts, counts, total, capacity_for(total))
    return receivers, senders, vectors, total
