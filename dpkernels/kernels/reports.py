"""What a kernel leaves for the host to read: a checked build's fault, and what it printed."""

import operator
import struct
import sys
from collections.abc import Iterator, Sequence

import numpy as np

from dpkernels import compiler
from dpkernels.errors import OutOfBoundsError, located
from dpkernels.kernels.capture import Capture
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array


def raise_fault(name: str, capture: Capture, faults: Array) -> None:
    _, site, index, length, tripped = arrays.asnumpy(faults)[:5].tolist()
    if not tripped:
        return
    problem = f"{name}: index {index} is out of bounds for an axis of size {length}"
    if site == -2:
        problem = f"{name}: a work-item stopped early, at an index outside a tuple or at a None"
    number, offset = divmod(max(site, 0), compiler.SITES_PER_FUNCTION)
    filename, first_line = capture.places[number]
    raise OutOfBoundsError(located(problem, filename, first_line + offset))


class _Single(float):
    """A float32, which shows no digits that it lacks."""

    def __repr__(self) -> str:
        return str(np.float32(self))


def _value(layout: list, words: Iterator[int]) -> object:
    kind, *members = layout
    if kind == "constant":
        return members[0]
    if kind in ("tuple", "vector", "complex"):
        values: list = [_value(member, words) for member in members]
        return (
            values if kind == "vector" else tuple(values) if kind == "tuple" else complex(*values)
        )
    (number,) = struct.unpack_from(f"<{kind}", struct.pack("<q", next(words)))
    return _Single(number) if kind == "f" else number


def show_printed(name: str, prints: Sequence[list], record: Array) -> None:
    """In the order of the work-items, whichever ran first."""
    claimed, *held = arrays.asnumpy(record).tolist()
    words, texts = iter(held), []
    while number := next(words, 0):
        (template, layouts), work_item = prints[number - 1], next(words)
        texts.append((work_item, template.format(*[_value(each, words) for each in layouts])))
    texts.sort(key=operator.itemgetter(0))
    print(*(text for _, text in texts), sep="", end="", flush=True)
    if claimed > len(held):
        print(
            f"dpkernels: {name} printed more than one launch can hold, so only {len(texts):,} "
            "calls are shown; print from fewer work-items",
            file=sys.stderr,
        )
