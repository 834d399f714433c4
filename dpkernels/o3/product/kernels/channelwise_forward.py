"""The generator of the channelwise forward kernel. `channelwise` gives the formulas."""

import functools
from collections.abc import Sequence

from dpkernels.language.formula import Formula
from dpkernels.language.types import Lanes
from dpkernels.o3.product.form import Form, Path, Segment, Z
from dpkernels.o3.product.kernels.channelwise import (
    Generated,
    Group,
    Writer,
    loads_alike,
    packed,
    rows_of,
    sum_count,
)

_FORWARD_SUMS = {"cpu": 26, "gpu": 100}


def _accumulation(group: Group) -> Formula:
    def step(sums: list, x: list, y: list, w: Sequence = ()) -> list:
        return [
            total + group.weight(path, w) * x[i] * y[group.ys.index(path.y.offsets[j])]
            for total, (path, i, j) in zip(sums, group.pairs)
        ]

    return Formula.trace(step, *group.lengths, names=("T", "x", "y", "w"))


def _coupling(groups: Sequence[Group], z: Segment) -> Formula:
    def couple(*sums: list) -> list:
        out: list[Lanes] = [0.0] * z.dim
        for group, totals in zip(groups, sums):
            for total, (path, i, j) in zip(totals, group.pairs):
                for a, b, k, value in path.terms() if path.z == z else ():
                    if (a, b) == (i, j):
                        out[k] = out[k] + value * total
        return out

    return Formula.trace(couple, *(len(group.pairs) for group in groups), names=["T"])


@functools.cache
def forward(
    form: Form, graph: bool, tuning: str, itemsize: int, tabulated: bool = False
) -> Generated:
    """A task owns some segments of z, and sums every path into them."""
    source, limit = Writer(form, graph, tuning, itemsize, False, tabulated), _FORWARD_SUMS[tuning]
    into: dict[Segment, list[Path]] = {}
    for path in form.paths:
        into.setdefault(path.z, []).append(path)
    tasks = packed(
        list(into), lambda z: loads_alike(into[z][0]), lambda z: sum_count(into[z]), limit
    )
    arguments, every_group = f"x, y, w, links, z, row, first, end{source.table_arguments}", []
    for number, segments in enumerate(tasks):
        rows = [row for z in segments for path in into[z] for row in rows_of(path)]
        binned = packed(rows, lambda row: loads_alike(row.path), lambda row: len(row.js), limit)
        groups = [Group(form, each) for each in binned]
        every_group += groups
        with source.block(f"def task{number}({arguments}{'' if source.on_cpu else ', u'})"):
            source.describe(
                "T[i,j] += w x_i y_j over a node's edges, then z_k = C[i,j,k] T[i,j]",
                (row.path for row in rows),
            )
            for lanes in source.channel_loops(segments[0].mul):
                for n, group in enumerate(groups):
                    source.line(f"T{n} = {source.zeros(len(group.pairs), lanes, 'x')}")
                    for _ in source.edge_loop(group, lanes, "end - first", ahead_on_gpu=True):
                        step = source.constant("accumulate", _accumulation(group))
                        source.line(f"T{n} = {step}(T{n}, {group.operands(source, lanes)})")
                    source.passed([group] if lanes == min(source.lanes, group.x.mul) else [])
                sums = ", ".join(f"T{n}" for n in range(len(groups)))
                for z in segments:
                    values = f"{source.constant('couple', _coupling(groups, z))}({sums})"
                    start = f"row * {form.dims[Z]} + u * {z.channel_step}"
                    source.scatter("z", start, z.offsets, values, z.channel_step)
    shape = (1, 1)
    parameters = f"item, x, y, w, links, starts, z{source.table_arguments}"
    with source.block(f"def channelwise_forward({parameters})"):
        if source.on_cpu:
            source.line("row = item.get_id(1)")
            source.find_edges()
            for number in range(len(tasks)):
                source.line(f"task{number}({arguments})")
        else:
            shape = source.dispatch_by_row([segments[0].mul for segments in tasks], arguments)
    return Generated(source.finished("channelwise_forward", every_group), *shape)
