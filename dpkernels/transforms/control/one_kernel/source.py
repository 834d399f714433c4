"""The kernel that calls a body's fused parts in a loop. Its table has, for each part, the number of
its work-items, the place and size of each of its arrays, and its sizes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from dpkernels.kernels.kernel import Kernel
from dpkernels.kernels.source import Source
from dpkernels.transforms.fusion.accumulators import GROUP
from dpkernels.transforms.fusion.instances import Signature


class Call(NamedTuple):
    signature: Signature
    arrays: tuple[int, ...]  # which of the kernel's each of its own lies in


class Condition(NamedTuple):
    """The kernel's arrays that hold the flag, and the count of the turns that were left."""

    flag: int
    left: int


def _write_calls(source: Source, calls: Sequence[Call], first: int, way: str) -> None:
    for number, (signature, given) in enumerate(calls, first):
        names = [f"part_{number}_{n}" for n in range(len(given))]
        for n, (name, array) in enumerate(zip(names, given)):
            start, per_step, if_odd, size = (f"places_{number}[{4 * n + k}]" for k in range(1, 5))
            start = f"{start} + step * {per_step} + (step & 1) * {if_odd}"
            source.line(f"{name} = dl.part_of(array_{array}, {start}, {size})")
        numbers = [f"number_{number}_{n}" for n in range(len(signature.numbers))]
        thread = "item.get_id(0)" if way == "apart" else source.name("thread")
        if way != "apart":
            source.line(f"{thread} = item.get_id(0)")
        with source.block(f"while {thread} < places_{number}[0]" if way != "apart" else None):
            signature.write_call(source, thread, names, numbers, f"sizes_{number}")
            if way != "apart":
                source.line(f"{thread} += {GROUP if way == 'group' else 1}")
        if way == "group":
            source.line("dl.barrier(item)")


@functools.lru_cache(maxsize=1024)
def loop_kernel(
    name: str, calls: tuple[Call, ...], once: int, count: int, way: str, condition: Condition | None
) -> Kernel:
    """The first calls are made `once`. The `way` is "apart", by a "group", or "alone"."""
    source, start = Source(), 0
    given = [f"array_{n}" for n in range(count)]
    given += [
        f"number_{n}_{k}" for n, x in enumerate(calls) for k in range(len(x.signature.numbers))
    ]
    with source.block(f"def {name}(item, table, {', '.join(given)}, step, turns, direction)"):
        for number, call in enumerate(calls):
            for stem, length in (
                ("places", 1 + 4 * len(call.arrays)),
                ("sizes", call.signature.sizes),
            ):
                offsets = source.constant("OFFSETS", tuple(range(length)))
                source.line(f"{stem}_{number} = dl.gather(table, {start}, {offsets}, 1)")
                start += length
        _write_calls(source, calls[:once], 0, way)
        test = "turns > 0"
        if condition:
            place = f"dl.load(table, {start}, 1) + (step & 1) * dl.load(table, {start + 1}, 1)"
            test += f" and dl.load(array_{condition.flag}, {place}, 1)"
        with source.block(f"while {test}"):
            _write_calls(source, calls[once:], once, way)
            source.line("step, turns = step + direction, turns - 1")
        if condition:
            with source.block("if item.get_id(0) == 0"):
                place = f"dl.load(table, {start + 2}, 1)"
                source.line(f"dl.store(array_{condition.left}, {place}, turns)")
    signatures = [call.signature for call in calls]
    return source.kernel(
        name, any(x.uses_float64 for x in signatures), max(x.registers for x in signatures)
    )
