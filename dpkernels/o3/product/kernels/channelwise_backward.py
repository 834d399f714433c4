"""The generator of the fused channelwise backward kernel. `channelwise` gives the formulas."""

import functools
import itertools
from collections.abc import Iterator, Sequence

from dpkernels.language.formula import Formula
from dpkernels.o3.product.form import SLOT_NAMES, Form, Segment, W, X, Y, Z
from dpkernels.o3.product.kernels.channelwise import (
    TAPS,
    WARP,
    Generated,
    Group,
    Writer,
    loads_alike,
    packed,
    rows_of,
    sum_count,
)

_BACKWARD_SUMS = {"cpu": 256, "gpu": 160}
_EDGE_BLOCK_VECTORS = 256
_TILE_ROW = WARP + 4


def _decoupling(group: Group, segments: Sequence[Segment]) -> Formula:
    def decouple(*z: list) -> list:
        return [
            sum(
                value * z[segments.index(path.z)][k]
                for a, b, k, value in path.terms()
                if (a, b) == (i, j)
            )
            for path, i, j in group.pairs
        ]

    return Formula.trace(decouple, *(segment.dim for segment in segments))


def _gradients(group: Group, wanted: Sequence[int], adds: Sequence[int], every_y: bool) -> Formula:
    """From (N, x, y, w, the earlier value of each slot in `adds`) to the wanted slots'
    gradients."""
    counts = {X: group.x.dim, Y: len(group.ys), W: len(group.ws)}

    def step(*arguments: list) -> list:
        (table, x, y), w = arguments[:3], arguments[3] if group.ws else []
        found: dict[int, list] = {slot: [0.0] * count for slot, count in counts.items()}
        found.update(zip(adds, map(list, arguments[len(group.lengths) :])))
        # Path by path, and within one by j, so that few values are live at a time.
        paths = sorted(dict.fromkeys(row.path for row in group.rows), key=lambda path: path.y)
        entries = sorted(
            zip(group.pairs, table), key=lambda entry: (paths.index(entry[0][0]), entry[0][2])
        )
        for path, own in itertools.groupby(entries, lambda entry: entry[0][0]):
            weight, along = group.weight(path, w), [0.0] * len(x)
            for (_, i, j), entry in own:
                place = group.ys.index(path.y.offsets[j])
                along[i] = along[i] + entry * y[place]
                found[Y][place] = found[Y][place] + entry * (weight * x[i])
            found[X] = [total + weight * each for total, each in zip(found[X], along)]
            if path.w:
                found[W][group.ws.index(path.w.offset)] = sum(
                    each * value for each, value in zip(along, x)
                )
        if every_y:
            by_offset = dict(zip(group.ys, found[Y]))
            found[Y] = [by_offset.get(offset, 0.0) for offset in range(group.form.dims[Y])]
        return [value for slot in wanted for value in found[slot]]

    names = [*"Nxyw"[: len(group.lengths)], *(f"d{SLOT_NAMES[slot]}" for slot in adds)]
    return Formula.trace(step, *group.lengths, *(counts[slot] for slot in adds), names=names)


@functools.cache
def _unblending(count: int) -> Formula:
    def unblend(dw: list, taps: list, db: list) -> list:
        return [
            sum((dw[n] * taps[k * count + n] for n in range(count)), db[k]) for k in range(TAPS)
        ]

    return Formula.trace(unblend, count, TAPS * count, TAPS, names=("dw", "taps", "db"))


def _add_to_shares(source: Writer, group: Group, dw: str, lanes: int, start: str) -> None:
    """Put the gradient of b after that of y, among the sums over channels."""
    step = source.lanes if source.on_cpu else _TILE_ROW
    places = [n * step for n in range(source.form.dims[Y], source.summed_width)]
    earlier = (
        source.gather("sums", start, places, lanes) if source.on_cpu else source.zeros(TAPS, 1, "x")
    )
    unblend = source.constant("unblend", _unblending(len(group.ws)))
    source.scatter("sums", start, places, f"{unblend}({dw}, taps, {earlier})")


def _each_edge(source: Writer, group: Group, number: int, lanes: int) -> Iterator[str]:
    """Loop over a row's edges. Yields the text of N, x, y and w."""
    form, segments = source.form, list(dict.fromkeys(row.path.z for row in group.rows))
    decouple = source.constant("decouple", _decoupling(group, segments))

    def z_of(node: str) -> list[str]:
        start = f"{node} * {form.dims[Z]} + u * "
        return [
            source.gather("z", f"{start}{z.channel_step}", z.offsets, lanes, z.channel_step)
            for z in segments
        ]

    def loads(edge: str, receiver: str) -> list[str]:
        y = source.gather("y", f"{edge} * {form.dims[Y]}", group.ys, 1)
        w = (
            [source.gather("w", group.w_start(edge), group.ws, lanes, group.w_step)]
            if group.ws
            else []
        )
        return [*z_of(receiver), y, *w]

    if not source.by_sender:
        source.line(f"N{number} = {decouple}({', '.join(z_of('row'))})")
        for _ in source.edge_loop(group, lanes, str(_edge_block(form))):
            yield f"N{number}, {group.operands(source, lanes)}"
        return
    if not number:
        own = source.gather("x", group.x_start("row"), group.x.offsets, lanes, group.x.channel_step)
        source.line(f"own, total = {own}, {source.zeros(group.x.dim, lanes, 'x')}")
    for _ in source.early_loop(loads):
        parts, count = (
            [f"loaded[{n}]" for n in range(len(segments) + 1 + bool(group.ws))],
            len(segments),
        )
        yield f"{decouple}({', '.join(parts[:count])}), own, {', '.join(parts[count:])}"


def _backward_group(
    source: Writer,
    group: Group,
    wanted: Sequence[int],
    lanes: int,
    place: tuple[int, int, int],
    slots: int,
) -> None:
    """`place` is the group's number in its task, the groups there, and its first slot for dy."""
    form, x, (number, groups, slot), on_cpu = source.form, group.x, place, source.on_cpu
    ragged, by_sender = not on_cpu and x.mul % WARP != 0, source.by_sender
    width, edge = source.summed_width, "(at - low)" if source.tabulated else "edge"
    for inputs in _each_edge(source, group, number, lanes):
        y_start, y_offsets = (
            f"(at - first) * {width * source.lanes}",
            [n * source.lanes for n in group.ys],
        )
        earlier = {}
        if by_sender:
            earlier[X] = "total"
        elif X in wanted and number:
            earlier[X] = source.gather("dx", group.x_start(edge), x.offsets, lanes, x.channel_step)
        if Y in wanted and on_cpu:
            earlier[Y] = source.gather("sums", y_start, y_offsets, lanes)
        counts = {X: x.dim, Y: len(group.ys) if on_cpu else form.dims[Y], W: len(group.ws)}
        made = [each for each in wanted if counts[each]]
        if not made:
            source.line("pass")
            continue
        step = source.constant("gradients", _gradients(group, made, list(earlier), not on_cpu))
        operands = [inputs, *earlier.values()]
        source.line(f"found = {step}({', '.join(operands)})")
        parts, start = {}, 0
        for each in made:
            parts[each], start = f"found[{start}:{start + counts[each]}]", start + counts[each]
        if by_sender:
            source.line(f"total = {parts.pop(X)}")
        if source.tabulated:
            own = y_start if on_cpu else f"channel % {WARP}"
            _add_to_shares(source, group, parts.pop(W), lanes, own)
        with source.block("if live" if ragged and parts.keys() - {Y} else None):
            if X in parts:
                source.scatter(
                    "dx", group.x_start(edge), x.offsets, parts[X], x.channel_step, groups == 1
                )
            if W in parts:
                source.scatter("dw", group.w_start("edge"), group.ws, parts[W], group.w_step, True)
        if Y in parts and on_cpu:
            source.scatter("sums", y_start, y_offsets, parts[Y])
        elif Y in parts:
            source.scatter(
                "sums", f"channel % {WARP}", [n * _TILE_ROW for n in range(form.dims[Y])], parts[Y]
            )
            source.line("dl.barrier(item)")
            with source.block(f"for j in range(channel % {WARP}, {width}, {WARP})"):
                count = f", 1, {x.mul} - channel // {WARP} * {WARP}" if ragged else ""
                target = f"({edge} * {slots} + {slot} + channel // {WARP}) * {width} + j"
                source.line(
                    f"dl.store(dy, {target}, dl.lane_sum(dl.load(sums, j * {_TILE_ROW}, "
                    f"{WARP}{count})))"
                )
            source.line("dl.barrier(item)")

    if by_sender and number == groups - 1:
        with source.block("if live" if ragged else None):
            source.scatter("dx", group.x_start("row"), x.offsets, "total", x.channel_step)


def _edge_block(form: Form) -> int:
    """How many edges a CPU takes at a time, keeping a vector for each element of their dy."""
    return max(_EDGE_BLOCK_VECTORS // form.dims[Y], 4)


@functools.cache
def backward(
    form: Form,
    wanted: tuple[int, ...],
    graph: bool,
    tuning: str,
    itemsize: int,
    by_sender: bool,
    tabulated: bool = False,
) -> Generated:
    """A task owns a segment of x. Unless it goes by sender, dx is left per edge. On a GPU, dy is
    left in partial sums. With `tabulated` weights, `wanted` has both Y and W, and the results'
    rows are the edges from `low` to `high`."""
    source, tasks = Writer(form, graph, tuning, itemsize, by_sender, tabulated), []
    for segment in dict.fromkeys(path.x for path in form.paths):
        paths = [path for path in form.paths if path.x == segment]
        binned = packed(paths, loads_alike, lambda path: sum_count([path]), _BACKWARD_SUMS[tuning])
        tasks.append(
            [Group(form, [row for path in each for row in rows_of(path)]) for each in binned]
        )
    slots = (
        1 if source.on_cpu else sum(-(-group.x.mul // WARP) for groups in tasks for group in groups)
    )
    arguments = (
        f"item, x, y, w, z, links, dx, dy, dw, sums, row, first, end{source.table_arguments}"
    )
    slot = 0
    for number, groups in enumerate(tasks):
        mul = groups[0].x.mul
        with source.block(f"def task{number}({arguments}{'' if source.on_cpu else ', channel'})"):
            paths = [row.path for group in groups for row in group.rows]
            source.describe("N[i,j] = C[i,j,k] z_k, then dx, dy and dw for each edge", paths)
            if not source.on_cpu:
                source.line(f"u, live = min(channel, {mul - 1}), channel < {mul}")
            for n, group in enumerate(groups):
                for lanes in source.channel_loops(mul):
                    _backward_group(source, group, wanted, lanes, (n, len(groups), slot), slots)
                source.passed([group])
                slot += -(-mul // WARP)
    shape, dim, block = (1, 1), source.summed_width, _edge_block(form)
    parameters = f"item, x, y, w, z, links, starts, dx, dy, dw{source.table_arguments}"
    with source.block(f"def channelwise_backward({parameters})"):
        if not source.on_cpu:
            source.line(
                f"sums = dl.local_array({dim * _TILE_ROW}, x.dtype)"
                if Y in wanted
                else "sums = None"
            )
            shape = source.dispatch_by_task([groups[0].x.mul for groups in tasks], arguments)
        else:
            source.line(
                f"row, sums = item.get_id(1), dl.private_array({block * dim * source.lanes}, "
                "x.dtype)"
            )
            source.find_edges()
            source.line("last = end")
            with source.block(f"for first in range(first, last, {block})"):
                source.line(f"end = min(first + {block}, last)")
                if Y in wanted:
                    with source.block(f"for n in range((end - first) * {dim})"):
                        source.line(
                            f"dl.store(sums, n * {source.lanes}, dl.full({source.lanes}, 0, "
                            "x.dtype))"
                        )
                for number in range(len(tasks)):
                    source.line(f"task{number}({arguments})")
                if Y in wanted:
                    with (
                        source.block("for at in range(first, end)"),
                        source.block(f"for j in range({dim})"),
                    ):
                        total = (
                            "dl.lane_sum(dl.load(sums, "
                            f"((at - first) * {dim} + j) * {source.lanes}, {source.lanes}))"
                        )
                        edge = "(at - low)" if tabulated else "links[at, 0]" if graph else "at"
                        source.line(f"dy[{edge} * {dim} + j] = {total}")
    return Generated(
        source.finished("channelwise_backward", itertools.chain(*tasks)), *shape, slots
    )
