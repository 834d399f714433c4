"""The search for candidates: the atoms, and their images, within the cutoff and the skin.

The device itself decides which structures to search again. Atoms are binned in a hash table, so an
open direction needs no bounds. A candidate packs a sender and its image in one integer, and each
atom's are sorted, so the edges come in one order whichever search found them.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

import dpkernels as dk
from dpkernels import Array
from dpkernels import language as dl
from dpkernels.atomistic.neighbours.coordinates import Frames, invert_box, unit_on
from dpkernels.atomistic.structure import MAX_DISTANCE, THINNEST_CELL
from dpkernels.extending import Item, Memory, serial_kernel

MARGIN = 1e-3  # angstroms, for rounding
MOST_IMAGES = 512  # to either side
IMAGE_BITS = 10
STALE, LOST, MOST, SEARCHES = range(4)  # the columns of `states`
_GIVES_UP_AT = 8  # times the room for candidates, so that a crowd is refused quickly


class Candidates(NamedTuple):
    """What a search leaves for later steps, which change these arrays in place."""

    states: Array  # of each structure
    positions: Array  # and boxes, when they were searched
    boxes: Array
    wraps: Array  # (atoms, 3): the whole boxes that each lay outside its own
    counts: Array
    packed: Array  # (nodes, room)

    @staticmethod
    def empty(frames: Frames, nodes: int, room: int) -> "Candidates":
        """The atoms from `nodes` on are ghosts, which are found and do not search."""
        atoms, device = len(frames.owners), dk.device_of(frames.owners)
        states = np.zeros((len(frames.boxes), 4), np.int32)
        states[:, STALE] = 1
        return Candidates(
            dk.asarray(states, device=device),
            dk.empty_like(frames.positions),
            dk.empty_like(frames.boxes),
            dk.empty((atoms, 3), np.int64, device),
            dk.empty(nodes, np.int32, device),
            dk.empty((nodes, room), np.int64, device),
        )


def separation(
    positions: Memory, boxes: Memory, wraps: Memory, owner: int, atom: int, candidate: int,
    axis: int,
) -> float:  # fmt: skip
    """One component of the vector to a candidate. It does not depend on the wraps."""
    other = candidate >> 3 * IMAGE_BITS
    total = positions[other, axis] - positions[atom, axis]
    for side in dl.static_range(3):
        image = (candidate >> (2 - side) * IMAGE_BITS & 2 * MOST_IMAGES - 1) - MOST_IMAGES
        whole = image + wraps[atom, side] - wraps[other, side]
        total += dl.cast(whole, boxes.dtype) * boxes[owner, side, axis]
    return total


@serial_kernel
def lay_out_bins(
    item: Item, boxes: Memory, periodic: Memory, then: Memory, states: Memory, cutoff: float,
    radius: float, unit: float, inverses: Memory, strains: Memory, slacks: Memory, grids: Memory,
) -> None:  # fmt: skip
    """A pair that was at least the radius apart is now at least that, times the box's least
    stretch, less both atoms' own moves. The slack is how far those may go."""
    owner, squares = item.get_id(0), dl.cast(0, slacks.dtype)
    invert_box(then, owner, unit, inverses[owner])
    for i in range(3):
        for j in range(3):
            strain = dl.cast(0, slacks.dtype)
            for k in range(3):
                change = dl.cast(boxes[owner, k, j] - then[owner, k, j], slacks.dtype) * unit
                strain += inverses[owner, i, k] * change
            strains[owner, i, j] = strain
            squares += strain * strain
    slacks[owner] = ((1 - math.sqrt(squares)) * radius - cutoff - MARGIN) / 2
    invert_box(boxes, owner, unit, inverses[owner])
    states[owner, LOST] = 0
    for side in range(3):
        x, y, z = inverses[owner, 0, side], inverses[owner, 1, side], inverses[owner, 2, side]
        height = 1 / math.sqrt(x * x + y * y + z * z)
        bins = reach = 1
        if not (0.999 * THINNEST_CELL <= height < math.inf and radius < (MOST_IMAGES - 1) * height):
            states[owner, LOST] = 1
        elif periodic[owner, side]:
            bins = max(int(min(height / radius, 2**15)), 1)
            reach = int(math.ceil(radius * bins / height))  # noqa: RUF046
        grids[owner, 0, side], grids[owner, 1, side] = bins, reach


@serial_kernel
def note_moves(
    item: Item, positions: Memory, owners: Memory, then: Memory, strains: Memory, slacks: Memory,
    unit: float, states: Memory, heads: Memory,
) -> None:  # fmt: skip
    atom = item.get_id(0)
    owner, squares = owners[atom], dl.cast(0, slacks.dtype)
    heads[2 * atom] = heads[2 * atom + 1] = -1
    if owner < 0:
        return
    for j in range(3):
        move = dl.cast(positions[atom, j] - then[atom, j], slacks.dtype)
        for i in range(3):
            move -= dl.cast(then[atom, i], slacks.dtype) * strains[owner, i, j]
        squares += (move * unit) ** 2
        if not abs(dl.cast(positions[atom, j], slacks.dtype)) * unit < MAX_DISTANCE:
            states[owner, LOST] = 1
    if not math.sqrt(squares) <= slacks[owner]:
        states[owner, STALE] = 1


def _bucket(heads: Memory, owner: int, a: int, b: int, c: int) -> int:
    mixed = (owner * 2654435761 + a * 73856093 + b * 19349663 + c * 83492791) & 2**31 - 1
    return mixed % heads.size


@serial_kernel
def bin_atoms(
    item: Item, positions: Memory, boxes: Memory, periodic: Memory, owners: Memory,
    inverses: Memory, grids: Memory, unit: float, states: Memory, then: Memory, wraps: Memory,
    bins: Memory, heads: Memory, links: Memory,
) -> None:  # fmt: skip
    """Whole boxes are taken off exactly, and three times, since a fraction may be float32."""
    atom = item.get_id(0)
    owner = owners[atom]
    if owner < 0 or not states[owner, STALE] or states[owner, LOST]:
        return
    states[owner, MOST] = 0
    rest, fractions = dl.private_array(3, boxes.dtype), dl.private_array(3, inverses.dtype)
    for axis in range(3):
        rest[axis] = then[atom, axis] = positions[atom, axis]
        wraps[atom, axis] = 0
    for _ in range(3):
        for side in range(3):
            fractions[side] = 0
            for axis in range(3):
                length = dl.cast(rest[axis], inverses.dtype) * unit
                fractions[side] += length * inverses[owner, axis, side]
        for side in range(3):
            whole = math.floor(fractions[side])
            fractions[side] -= whole
            wraps[atom, side] += dl.int64(whole)
            for axis in range(3):
                rest[axis] -= dl.cast(whole, boxes.dtype) * boxes[owner, side, axis]
    for side in range(3):
        if periodic[owner, side]:
            count = grids[owner, 0, side]
            bins[atom, side] = min(dl.int64(fractions[side] * dl.float32(count)), count - 1)
        else:
            bins[atom, side], wraps[atom, side] = wraps[atom, side], 0
    bucket = _bucket(heads, owner, bins[atom, 0], bins[atom, 1], bins[atom, 2])
    links[atom] = dl.atomic_exchange(heads, bucket, dl.int32(atom))


def _bin_and_image(periodic: Memory, grids: Memory, owner: int, side: int, n: int) -> tuple:
    if periodic[owner, side]:
        return n % grids[owner, 0, side], n // grids[owner, 0, side] + MOST_IMAGES
    return n, MOST_IMAGES


def _sort(row: Memory, count: int) -> None:
    """Shell's method."""
    gap = count
    while gap > 1:
        gap = max(gap * 5 // 11, 1)
        for start in range(gap, count):
            at, value = start, row[start]
            while at >= gap and row[at - gap] > value:
                row[at] = row[at - gap]
                at -= gap
            row[at] = value


@functools.partial(serial_kernel, sums=64)
def find_candidates(
    item: Item, positions: Memory, boxes: Memory, periodic: Memory, owners: Memory, grids: Memory,
    wraps: Memory, bins: Memory, heads: Memory, links: Memory, radius: float, unit: float,
    states: Memory, counts: Memory, packed: Memory,
) -> None:  # fmt: skip
    atom, room, found = item.get_id(0), packed.shape[1], 0
    owner = owners[atom]
    if owner < 0 or not states[owner, STALE] or states[owner, LOST]:
        return
    ra, rb, rc = grids[owner, 1, 0], grids[owner, 1, 1], grids[owner, 1, 2]
    for da in range(-ra, ra + 1):
        a, image_a = _bin_and_image(periodic, grids, owner, 0, bins[atom, 0] + da)
        for db in range(-rb, rb + 1):
            b, image_b = _bin_and_image(periodic, grids, owner, 1, bins[atom, 1] + db)
            for dc in range(-rc, rc + 1 if found <= _GIVES_UP_AT * room else -rc):
                c, image_c = _bin_and_image(periodic, grids, owner, 2, bins[atom, 2] + dc)
                image = ((image_a << IMAGE_BITS) + image_b << IMAGE_BITS) + image_c
                other = dl.int64(heads[_bucket(heads, owner, a, b, c)])
                while other >= 0 and found <= _GIVES_UP_AT * room:
                    in_bin = bins[other, 0] == a and bins[other, 1] == b and bins[other, 2] == c
                    itself = other == atom and da == 0 and db == 0 and dc == 0
                    if in_bin and owners[other] == owner and not itself:
                        candidate, squares = other << 3 * IMAGE_BITS | image, dl.float32(0)
                        for axis in dl.static_range(3):
                            x = separation(positions, boxes, wraps, owner, atom, candidate, axis)
                            squares += (dl.float32(x) * dl.float32(unit)) ** 2
                        if squares < radius * radius:
                            if found < room:
                                packed[atom, found] = candidate
                            found += 1
                    other = dl.int64(links[other])
    counts[atom] = found * (found <= room)
    _sort(packed[atom], counts[atom])
    dl.atomic_max(states, (owner, MOST), dl.int32(found))


@serial_kernel
def end_search(item: Item, boxes: Memory, room: int, states: Memory, then: Memory) -> None:
    owner = item.get_id(0)
    if states[owner, STALE]:
        states[owner, STALE] = states[owner, LOST] or states[owner, MOST] > room
        states[owner, SEARCHES] += 1
        for i in range(3):
            for j in range(3):
                then[owner, i, j] = boxes[owner, i, j]


def search_where_stale(frames: Frames, found: Candidates, cutoff: float, radius: float) -> None:
    positions, boxes, periodic, _, owners = frames
    device, atoms, structures = dk.device_of(owners), len(owners), len(boxes)
    real, unit, states = device.narrowed(np.float64), unit_on(device), found.states
    inverses, strains = (dk.empty(boxes.shape, real, device) for _ in range(2))
    slacks, grids = dk.empty(structures, real, device), dk.empty((structures, 2, 3), "i4", device)
    heads, links = (dk.empty(n, np.int32, device) for n in (2 * atoms, atoms))
    bins = dk.empty((atoms, 3), np.int64, device)
    dk.launch(
        lay_out_bins, structures, boxes, periodic, found.boxes, states, cutoff, radius, unit,
        inverses, strains, slacks, grids,
    )  # fmt: skip
    dk.launch(
        note_moves, atoms, positions, owners, found.positions, strains, slacks, unit, states, heads
    )
    placed, table = (positions, boxes, periodic, owners), (found.wraps, bins, heads, links)
    dk.launch(bin_atoms, atoms, *placed, inverses, grids, unit, states, found.positions, *table)
    given = (*placed, grids, *table, radius, unit, states, found.counts, found.packed)
    dk.launch(find_candidates, len(found.counts), *given)
    dk.launch(end_search, structures, boxes, found.packed.shape[1], states, found.boxes)
