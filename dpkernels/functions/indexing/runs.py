"""Sums over runs of sorted records with one key, in a fixed order.

A key that most records have would stall its work-item. So a first launch sums, in parallel, each
chunk of records that lies inside one run, and the run's own sum then steps over those.
"""

from collections.abc import Callable

import numpy as np

from dpkernels import language as dl
from dpkernels.functions.indexing.sorting import POSITION_BITS, POSITION_MASK
from dpkernels.functions.reducers.kernels import plus
from dpkernels.language.types import Lanes, Memory

CHUNK = 64


def is_one_run(records: Memory, chunk: int) -> bool:
    first = chunk * CHUNK
    return records[first] >> POSITION_BITS == records[first + CHUNK - 1] >> POSITION_BITS


def end_of_run(records: Memory, at: int) -> int:
    """By steps that double and then halve, since most runs are short and a few are very long."""
    last, step = dl.load(records, at, 1) | POSITION_MASK, 1
    while at + step < records.size and dl.load(records, at + step, 1) <= last:
        at, step = at + step, 2 * step
    while step > 1:
        step >>= 1
        if at + step < records.size and dl.load(records, at + step, 1) <= last:
            at += step
    return at + 1


def summers(
    add_term: Callable[..., Lanes],
    lanes: int,
    exact: bool,
    combine: Callable[..., Lanes] = plus,
    neutral: int | np.generic = 0,
) -> tuple[Callable, Callable]:
    """Two helpers for kernels. `add_term(total, at, column, terms)` adds a vector of the row of
    record `at`. `exact` says that rows are whole vectors."""

    def sum_chunk(chunk: int, column: int, width: int, terms: tuple, partials: Memory) -> None:
        total = dl.full(lanes, neutral, partials.dtype)
        for at in range(chunk * CHUNK, (chunk + 1) * CHUNK):
            total = add_term(total, at, column, terms)
        dl.store(partials, chunk * width + column, total, 1, lanes if exact else width - column)

    def sum_run(
        at: int, end: int, column: int, width: int, terms: tuple, partials: Memory
    ) -> Lanes:
        total = dl.full(lanes, neutral, partials.dtype)
        while at < end:
            if at & (CHUNK - 1) or at + CHUNK > end:
                total = add_term(total, at, column, terms)
                at += 1
                continue
            part, chunks = (
                dl.full(lanes, neutral, partials.dtype),
                min((end - at) // CHUNK, 4 * CHUNK),
            )
            for chunk in range(at // CHUNK, at // CHUNK + chunks):
                start = chunk * width + column
                summed = dl.load(partials, start, lanes, 1, lanes if exact else width - column)
                part = combine(part, summed)
            total = combine(total, part)
            at += chunks * CHUNK
        return total

    return sum_chunk, sum_run
