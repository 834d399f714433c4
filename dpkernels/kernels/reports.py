"""What a kernel leaves for the host to read: a checked build's fault, and what it printed."""

import operator
import struct
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dpkernels.compiler import SITES_PER_FUNCTION, Fault
from dpkernels.errors import OutOfBoundsError, located
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array

_OUTSIDE = "index {index} is out of bounds for an axis of size {extent}"
_PROBLEMS: dict[Fault, tuple[type[Exception], str]] = {
    Fault.TUPLE_INDEX: (OutOfBoundsError, "an index is outside its tuple"),
    Fault.UNASSIGNED: (UnboundLocalError, "{variable} is read before it has a value"),
    Fault.ZERO_STEP: (ValueError, "a step must not be 0"),
    Fault.NONE: (TypeError, "None is used as a value; does a helper lack a return on some path?"),
    Fault.OTHER: (ArithmeticError, "a work-item has stopped where Python would raise"),
}


@dataclass(frozen=True)
class FaultReport:
    """Called with a fault record that has tripped, it raises the error."""

    name: str
    places: tuple[tuple[str, int], ...]
    variables: tuple[str, ...]

    def __call__(self, record: list[int]) -> None:
        _, code, index, extent = record[:4]
        site, fault = code // len(Fault), Fault(code % len(Fault))
        if index < 0:
            index += {Fault.WRAPPED_INDEX: -extent, Fault.UNSIGNED_INDEX: 2**64}.get(fault, 0)
        variable = self.variables[index] if fault is Fault.UNASSIGNED else None
        error, template = _PROBLEMS.get(fault, (OutOfBoundsError, _OUTSIDE))
        problem = template.format(index=index, extent=extent, variable=variable)
        number, offset = divmod(site, SITES_PER_FUNCTION)
        filename, first_line = self.places[number]
        raise error(located(f"{self.name}: {problem}", filename, first_line + offset))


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
