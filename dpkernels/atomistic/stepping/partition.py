"""Cutting a graph into chunks of one shape. A chunk's ghosts are its senders from other chunks."""

import math
from typing import NamedTuple

import numpy as np

import dpkernels as dk
from dpkernels import Array
from dpkernels.atomistic.neighbours.selection import Pairs
from dpkernels.atomistic.structure import capacity_for
from dpkernels.extending import Item, Memory, builtin_kernel


class Chunk(NamedTuple):
    """Padding is at -1."""

    atoms: Array  # the places in the whole of its own atoms, and then of its ghosts
    edges: Array  # and of its edges
    receivers: Array  # in its own numbering
    senders: Array
    used: Array


@builtin_kernel
def gather_rows(item: Item, whole: Memory, places: Memory, part: Memory) -> None:
    """Padding gets the first row, which a model can be run on."""
    row, column = item.get_id(0), item.get_id(1)
    part[row, column] = whole[max(places[row], 0), column]


@builtin_kernel
def add_rows(item: Item, part: Memory, places: Memory, whole: Memory) -> None:
    row, column = item.get_id(0), item.get_id(1)
    if places[row] >= 0:
        whole[places[row], column] += part[row, column]


def _as_matrix(x: Array) -> Array:
    return dk.reshape(x, (len(x), math.prod(x.shape[1:])))


def rows_of(whole: Array, places: Array) -> Array:
    part = dk.empty((len(places), *whole.shape[1:]), whole.dtype, dk.device_of(whole))
    matrix = _as_matrix(part)
    dk.launch(gather_rows, matrix.shape, _as_matrix(whole), places, matrix)
    return part


def added_rows(whole: Array, places: Array, part: Array) -> None:
    """The first places are those of the part's rows, and differ."""
    matrix = _as_matrix(part)
    dk.launch(add_rows, matrix.shape, matrix, places, _as_matrix(whole))


@builtin_kernel
def mark_ghosts(item: Item, senders: Memory, low: int, first: int, end: int, marks: Memory) -> None:
    sender = senders[low + item.get_id(0)]
    if not first <= sender < end:
        marks[sender] = 1


@builtin_kernel
def list_atoms(item: Item, before: Memory, first: int, end: int, size: int, atoms: Memory) -> None:
    atom = item.get_id(0)
    if first <= atom < end:
        atoms[atom - first] = atom
    elif before[atom + 1] > before[atom]:
        atoms[size + before[atom]] = atom


@builtin_kernel
def renumber_edges(
    item: Item, receivers: Memory, senders: Memory, before: Memory, low: int, high: int, first: int,
    end: int, size: int, edges: Memory, own_receivers: Memory, own_senders: Memory, used: Memory,
) -> None:  # fmt: skip
    at = item.get_id(0)
    edges[at], own_receivers[at], own_senders[at] = -1, 0, 0
    if at == 0:
        used[0] = high - low
    if low + at < high:
        sender = senders[low + at]
        edges[at], own_receivers[at] = low + at, receivers[low + at] - first
        own_senders[at] = sender - first if first <= sender < end else size + before[sender]


def chunks_of(pairs: Pairs, nodes: int, senders: int, most: int) -> tuple[list[Chunk], int]:
    """Of at most so many atoms in a row, and the number that each has room for."""
    device, size = dk.device_of(pairs.used), -(-nodes // -(-nodes // most))
    firsts = np.array([*range(0, nodes, size), nodes])
    live = pairs.receivers[: int(dk.asnumpy(pairs.used)[0])]
    lows = dk.asnumpy(dk.searchsorted(live, dk.asarray(firsts, live.dtype, device))).tolist()
    spans = list(zip(lows, lows[1:], firsts.tolist(), firsts[1:].tolist()))

    def ghosts_before(low: int, high: int, first: int, end: int) -> Array:
        marks = dk.zeros(senders, np.int8, device)
        dk.launch(mark_ghosts, high - low, pairs.senders, low, first, end, marks)
        return dk.cumulative_sum(marks, include_initial=True)

    counts = dk.concatenate([dk.copy(ghosts_before(*span)[-1:]) for span in spans])
    ghosts, edges = (capacity_for(int(x.max())) for x in (dk.asnumpy(counts), np.diff(lows)))
    chunks = []
    for span in spans:
        before, atoms = ghosts_before(*span), dk.full(size + ghosts, -1, np.int32, device=device)
        dk.launch(list_atoms, senders, before, *span[2:], size, atoms)
        made = [dk.empty(edges, np.int32, device) for _ in range(3)] + [dk.empty_like(pairs.used)]
        dk.launch(renumber_edges, edges, pairs.receivers, pairs.senders, before, *span, size, *made)
        chunks.append(Chunk(atoms, *made))
    return chunks, size
