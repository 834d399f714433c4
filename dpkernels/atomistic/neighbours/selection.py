"""Selecting the edges among the candidates, and the facts that say whether they can be used."""

from typing import NamedTuple

import numpy as np

import dpkernels as dk
from dpkernels import Array, o3
from dpkernels import language as dl
from dpkernels.atomistic.neighbours import candidates
from dpkernels.atomistic.neighbours.candidates import IMAGE_BITS, Candidates, separation
from dpkernels.atomistic.neighbours.coordinates import Frames, unit_on
from dpkernels.atomistic.structure import OVERLAP, Structure
from dpkernels.extending import Item, Memory, edges_in_order, serial_kernel

MOST_EDGES = 2**31 - 2
_NEAREST, _END, _MOST, _LOST = range(4)  # the columns of a survey's facts
_FAR = int(np.float32(np.inf).view(np.int32))


class Pairs(NamedTuple):
    """Edges in the order of their receivers. Those from `used[0]` on are padding."""

    receivers: Array
    senders: Array
    vectors: Array
    used: Array

    def structure(self, species: Array, nodes: int | None = None) -> Structure:
        """The atoms from `nodes` on are ghosts."""
        counts = len(species) if nodes is None else nodes, len(species)
        edges = edges_in_order(self.receivers, self.senders, *counts, self.used)
        return Structure(species, *self[:3], o3.Graph.holding([edges]))


class Survey(NamedTuple):
    places: Array  # for each candidate, the edges before it; and then all
    facts: Array


class Facts(NamedTuple):
    """Of each structure, on the host."""

    shortest: np.ndarray  # distance
    ends: np.ndarray  # of its edges
    most: np.ndarray  # candidates of one atom
    lost: np.ndarray  # a position or the box is past the limits

    @staticmethod
    def of(survey: Survey) -> "Facts":
        nearest, ends, most, lost = dk.asnumpy(survey.facts).T
        return Facts(np.sqrt(nearest.view(np.float32), dtype=float), ends, most, lost != 0)

    @property
    def faulty(self) -> np.ndarray:
        return self.lost | (self.shortest < OVERLAP * 0.9995)


def limits_of(room: int, capacity: int, shortest: float) -> tuple[int, int, int]:
    """For `is_within`: the room for candidates and for edges, and the shortest distance."""
    return room, capacity, int(np.float32((0.999 * max(shortest, OVERLAP)) ** 2).view(np.int32))


def is_within(facts: Memory, owner: int, limits: tuple[int, int, int]) -> bool:
    """In a kernel: whether a structure has all its edges, and none too short."""
    fits = facts[owner, _MOST] <= limits[0] and facts[owner, _END] <= limits[1]
    return fits and facts[owner, _NEAREST] >= limits[2] and not facts[owner, _LOST]


def _vector(
    positions: Memory, boxes: Memory, wraps: Memory, owner: int, atom: int, candidate: int,
    unit: float, real: dl.constexpr,
) -> tuple:  # fmt: skip
    x = dl.cast(separation(positions, boxes, wraps, owner, atom, candidate, 0), real)
    y = dl.cast(separation(positions, boxes, wraps, owner, atom, candidate, 1), real)
    z = dl.cast(separation(positions, boxes, wraps, owner, atom, candidate, 2), real)
    return x * dl.cast(unit, real), y * dl.cast(unit, real), z * dl.cast(unit, real)


@serial_kernel
def mark_edges(
    item: Item, positions: Memory, boxes: Memory, owners: Memory, states: Memory, wraps: Memory,
    counts: Memory, packed: Memory, cutoff: float, unit: float, real: dl.constexpr, marks: Memory,
    nearness: Memory,
) -> None:  # fmt: skip
    """Nearness is the bits of infinity less those of the squared length, so it starts at 0."""
    atom, slot = item.get_id(0), item.get_id(1)
    owner, is_edge = owners[atom], False
    if owner >= 0 and not states[owner, candidates.LOST] and slot < counts[atom]:
        x, y, z = _vector(positions, boxes, wraps, owner, atom, packed[atom, slot], unit, real)
        squared = x * x + y * y + z * z
        is_edge = squared < dl.cast(cutoff * cutoff, real)
        near = _FAR - dl.bitcast(dl.float32(squared), dl.int32)
        if is_edge and near > nearness[owner]:
            dl.atomic_max(nearness, owner, dl.int32(near))
    marks[atom * packed.shape[1] + slot] = is_edge


@serial_kernel
def gather_facts(
    item: Item, firsts: Memory, states: Memory, nearness: Memory, places: Memory, room: int,
    facts: Memory,
) -> None:  # fmt: skip
    owner = item.get_id(0)
    facts[owner, _NEAREST] = _FAR - nearness[owner]
    facts[owner, _END] = min(places[min(firsts[owner + 1] * room, places.size - 1)], MOST_EDGES + 1)
    facts[owner, _MOST] = states[owner, candidates.MOST]
    facts[owner, _LOST] = states[owner, candidates.LOST]


@serial_kernel
def list_edges(
    item: Item, positions: Memory, boxes: Memory, owners: Memory, wraps: Memory, packed: Memory,
    places: Memory, cutoff: float, unit: float, real: dl.constexpr, receivers: Memory,
    senders: Memory, vectors: Memory, used: Memory,
) -> None:  # fmt: skip
    """Each work-item takes a candidate, and an edge that may be padding."""
    at, total = item.get_id(0), places[packed.size]
    if at == 0:
        used[0] = min(total, receivers.size)
    if total <= at < receivers.size:
        receivers[at] = senders[at] = 0
        vectors[at, 0] = vectors[at, 1] = vectors[at, 2] = cutoff / 2
    if at < packed.size and places[at] < min(places[at + 1], receivers.size):
        edge, atom = places[at], at // packed.shape[1]
        candidate = packed[atom, at - atom * packed.shape[1]]
        x, y, z = _vector(positions, boxes, wraps, owners[atom], atom, candidate, unit, real)
        receivers[edge], senders[edge] = atom, candidate >> 3 * IMAGE_BITS
        vectors[edge, 0], vectors[edge, 1], vectors[edge, 2] = x, y, z


def surveyed(frames: Frames, found: Candidates, cutoff: float, real: np.dtype) -> Survey:
    device, structures = dk.device_of(frames.owners), len(frames.boxes)
    marks, nearness = dk.empty(found.packed.size, "i1", device), dk.zeros(structures, "i4", device)
    dk.launch(
        mark_edges, found.packed.shape, frames.positions, frames.boxes, frames.owners, found.states,
        found.wraps, found.counts, found.packed, cutoff, unit_on(device), real, marks, nearness,
    )  # fmt: skip
    places = dk.cumulative_sum(marks, include_initial=True)
    facts, room = dk.empty((structures, 4), np.int32, device), found.packed.shape[1]
    dk.launch(gather_facts, structures, frames.firsts, found.states, nearness, places, room, facts)
    return Survey(places, facts)


def listed(
    frames: Frames, found: Candidates, places: Array, cutoff: float, real: np.dtype, capacity: int
) -> Pairs:
    """The edges past the capacity are left out."""
    device = dk.device_of(places)
    ends = [dk.empty(capacity, np.int64, device) for _ in range(2)]
    pairs = Pairs(
        ends[0], ends[1], dk.empty((capacity, 3), real, device), dk.empty(1, "i8", device)
    )
    dk.launch(
        list_edges, max(found.packed.size, capacity), frames.positions, frames.boxes, frames.owners,
        found.wraps, found.packed, places, cutoff, unit_on(device), real, *pairs,
    )  # fmt: skip
    return pairs
