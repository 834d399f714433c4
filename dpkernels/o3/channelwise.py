"""Generated kernels for `uvu` forms, where each channel is a lane and nothing is stored per edge.

A receiver's z does not change along its edges, so the 3j tensor is applied once per node:

    forward   T[i,j] = sum over edges of (w x_i) y_j, then z_k = sum_ij C[i,j,k] T[i,j]
    backward  N[i,j] = sum_k C[i,j,k] z_k, then per edge t_i = sum_j N[i,j] y_j, and
              dx_i = w t_i,  dw = sum_i x_i t_i,  dy_j = sum over channels and i of N[i,j] w x_i

Paths are grouped so that T or N fits the registers. A plain product is a node with one edge.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from dpkernels.jit.kernel import Kernel
from dpkernels.language.formula import Formula
from dpkernels.o3.form import Form, Path, Segment, W, X, Y, Z, form_of
from dpkernels.o3.source import Source

WARP = 32  # work-items that share a sum over channels; a work-group, so no hardware width matters
_TILE_ROW = WARP + 4
_MAX_Y_CHANNELS, _MAX_Y_DIM = 4, 96
_FORWARD_SUMS = {"cpu": 26, "gpu": 56}
_BACKWARD_SUMS = {"cpu": 256, "gpu": 64}
_EDGE_BLOCK_VECTORS = 256
_VECTOR_BYTES = 64
_SENDERS_AHEAD = 4

T = TypeVar("T")


@functools.cache
def as_channelwise(form: Form, transposed_x: bool) -> Form | None:
    """The same form with a path per channel of y, or None if these kernels do not suit it."""
    if form.dims[Y] > _MAX_Y_DIM or any(p.mode != "uvu" or p.y.mul > _MAX_Y_CHANNELS for p in form.paths):
        return None
    paths = tuple(
        path._replace(
            x=path.x.in_ir_mul() if transposed_x else path.x,
            y=path.y._replace(offset=path.y.offset + v * path.y.channel_step, mul=1),
            w=path.w and Segment(path.w.offset + v, path.x.mul, 1, path.y.mul, 1),
        )
        for path in form.paths
        for v in range(path.y.mul)
    )
    return form_of(paths, form.dims, form.shared)


class _Row(NamedTuple):
    """Component i of x on one path, and the components of y that it meets."""

    path: Path
    i: int
    js: tuple[int, ...]


def _rows(path: Path) -> list[_Row]:
    pairs = sorted({(i, j) for i, j, _, _ in path.terms()})
    return [_Row(path, i, tuple(j for n, j in pairs if n == i)) for i in range(path.x.dim)]


def _sums(paths: Sequence[Path]) -> int:
    return sum(len(row.js) for path in paths for row in _rows(path))


def _packed(items: Sequence[T], key: Callable[[T], Hashable], size: Callable[[T], int], limit: int) -> list[list[T]]:
    """First-fit bins of items with equal keys."""
    bins: list[list[T]] = []
    for item in items:
        fitting = (b for b in bins if key(b[0]) == key(item) and sum(map(size, b)) + size(item) <= limit)
        if (chosen := next(fitting, None)) is None:
            bins.append(chosen := [])
        chosen.append(item)
    return bins


def _loads_alike(path: Path) -> Hashable:
    return path.x, path.w and path.w.channel_step


class _Group:
    """Rows with one segment of x, which share a loop over the edges."""

    def __init__(self, form: Form, rows: Sequence[_Row]) -> None:
        self.form, self.rows, self.x = form, rows, rows[0].path.x
        self.pairs = [(row.path, row.i, j) for row in rows for j in row.js]
        self.ys = sorted({path.y.offsets[j] for path, _, j in self.pairs})
        self.ws = sorted({row.path.w.offset for row in rows if row.path.w})
        self.w_step = rows[0].path.w.channel_step if rows[0].path.w else 1
        self.lengths = [len(self.pairs), self.x.dim, len(self.ys), *([len(self.ws)] if self.ws else [])]

    def weight(self, path: Path, w: Sequence[Any]) -> Any:
        return w[self.ws.index(path.w.offset)] if path.w else 1.0

    def x_start(self, row: str) -> str:
        return f"{row} * {self.form.dims[X]} + u * {self.x.channel_step}"

    def w_start(self, edge: str) -> str:
        return f"{edge} * {0 if self.form.shared else self.form.dims[W]} + u * {self.w_step}"

    def operands(self, source: Source, lanes: int) -> str:
        found = [
            source.gather("x", self.x_start("sender"), self.x.offsets, lanes, self.x.channel_step),
            source.gather("y", f"edge * {self.form.dims[Y]}", self.ys, 1),
        ]
        if self.ws:
            found.append(source.gather("w", self.w_start("edge"), self.ws, lanes, self.w_step))
        return ", ".join(found)


class _Writer(Source):
    def __init__(self, form: Form, graph: bool, tuning: str, itemsize: int) -> None:
        super().__init__()
        self.form, self.graph, self.on_cpu = form, graph, tuning == "cpu"
        self.lanes = _VECTOR_BYTES // itemsize if self.on_cpu else 1
        self._prefetched = 0

    def channel_loops(self, mul: int) -> Iterator[int]:
        """On a CPU, loop `u` over whole vectors and then the rest. Yields the lanes."""
        whole = mul - mul % self.lanes
        if not self.on_cpu:
            yield 1
            return
        for first, end, lanes in ((0, whole, self.lanes), (whole, mul, mul - whole)):
            if end > first:
                with self.block(f"for u in range({first}, {end}, {lanes})"):
                    yield lanes

    def edge_loop(self, group: _Group, lanes: int, ahead: str) -> Iterator[None]:
        """Loop over `edge` and `sender`. Meanwhile a CPU fetches, in order, later edges' weights."""
        if self.graph and not self.on_cpu:  # one edge ahead, to shorten the chain of loads
            self.line("coming = dl.load(links, 2 * first, 2, 1, 2 * (end - first))")
        with self.block("for at in range(first, end)"):
            if not self.graph:
                self.line("edge = sender = at")
            elif self.on_cpu:
                self.line("edge, sender = dl.load(links, 2 * at, 1), dl.load(links, 2 * at + 1, 1)")
            else:
                self.line("edge, sender = coming[0], coming[1]")
                self.line("coming = dl.load(links, 2 * min(at + 1, end - 1), 2)")
            if self.on_cpu and group.ws and not self.form.shared:
                later = f"dl.load(links, 2 * min(at + {ahead}, links.shape[0] - 1), 1)" if self.graph else "(at + 1)"
                start = f"{later} * {self.form.dims[W]} + {self._prefetched} + u * {len(group.ws)}"
                self.line(f"dl.prefetch(w, {start}, {len(group.ws) * lanes})")
            if self.on_cpu and self.graph:
                self.line(f"soon = dl.load(links, 2 * min(at + {_SENDERS_AHEAD}, end - 1) + 1, 1)")
                for offset in sorted({group.x.offsets[row.i] for row in group.rows}):
                    self.line(f"dl.prefetch(x, {group.x_start('soon')} + {offset}, 1, True)")
            yield

    def passed(self, groups: Sequence[_Group]) -> None:
        self._prefetched += sum(len(group.ws) * group.x.mul for group in groups)

    def find_edges(self) -> None:
        self.line("first, end = starts[row], starts[row + 1]" if self.graph else "first, end = row, row + 1")

    def dispatch(self, muls: Sequence[int], arguments: str, guarded: bool) -> int:
        """On a GPU, give each task its run of work-items. Returns the work-items per row."""
        members = sum(-(-mul // WARP) * WARP for mul in muls)
        self.line(f"row, member = item.get_id(0) // {members}, item.get_id(0) % {members}")
        self.find_edges()
        start = 0
        for number, mul in enumerate(muls):
            padded = -(-mul // WARP) * WARP
            with self.block(f"if {start} <= member < {start + (mul if guarded else padded)}"):
                self.line(f"task{number}({arguments}, member - {start})")
            start += padded
        return members


def _accumulation(group: _Group) -> Formula:
    def step(sums: list, x: list, y: list, w: Sequence = ()) -> list:
        return [
            total + group.weight(path, w) * x[i] * y[group.ys.index(path.y.offsets[j])]
            for total, (path, i, j) in zip(sums, group.pairs)
        ]

    return Formula.trace(step, *group.lengths)


def _coupling(groups: Sequence[_Group], z: Segment) -> Formula:
    def couple(*sums: list) -> list:
        out: list[Any] = [0.0] * z.dim
        for group, totals in zip(groups, sums):
            for total, (path, i, j) in zip(totals, group.pairs):
                for a, b, k, value in path.terms() if path.z == z else ():
                    if (a, b) == (i, j):
                        out[k] = out[k] + value * total
        return out

    return Formula.trace(couple, *(len(group.pairs) for group in groups))


class Generated(NamedTuple):
    kernel: Kernel
    members: int  # work-items per row
    slots: int = 1  # partial sums of dy per edge


@functools.cache
def forward(form: Form, graph: bool, tuning: str, itemsize: int) -> Generated:
    """A task owns some segments of z, and sums every path into them."""
    source, limit = _Writer(form, graph, tuning, itemsize), _FORWARD_SUMS[tuning]
    into: dict[Segment, list[Path]] = {}
    for path in form.paths:
        into.setdefault(path.z, []).append(path)
    tasks = _packed(list(into), lambda z: _loads_alike(into[z][0]), lambda z: _sums(into[z]), limit)
    arguments = "x, y, w, links, z, row, first, end"
    for number, segments in enumerate(tasks):
        rows = [row for z in segments for path in into[z] for row in _rows(path)]
        binned = _packed(rows, lambda row: _loads_alike(row.path), lambda row: len(row.js), limit)
        groups = [_Group(form, each) for each in binned]
        with source.block(f"def task{number}({arguments}{'' if source.on_cpu else ', u'})"):
            for lanes in source.channel_loops(segments[0].mul):
                for n, group in enumerate(groups):
                    source.line(f"sums{n} = {source.zeros(len(group.pairs), lanes, 'x')}")
                    for _ in source.edge_loop(group, lanes, "end - first"):
                        step = source.constant("ACCUMULATE", _accumulation(group))
                        source.line(f"sums{n} = {step}(sums{n}, {group.operands(source, lanes)})")
                    source.passed([group] if lanes == min(source.lanes, group.x.mul) else [])
                sums = ", ".join(f"sums{n}" for n in range(len(groups)))
                for z in segments:
                    values = f"{source.constant('COUPLE', _coupling(groups, z))}({sums})"
                    start = f"row * {form.dims[Z]} + u * {z.channel_step}"
                    source.scatter("z", start, z.offsets, values, z.channel_step)
    members = 1
    with source.block("def channelwise_forward(item, x, y, w, links, starts, z)"):
        if source.on_cpu:
            source.line("row = item.get_id(0)")
            source.find_edges()
            for number in range(len(tasks)):
                source.line(f"task{number}({arguments})")
        else:
            members = source.dispatch([segments[0].mul for segments in tasks], arguments, guarded=True)
    return Generated(source.kernel("channelwise_forward"), members)


def _decoupling(group: _Group, segments: Sequence[Segment]) -> Formula:
    def decouple(*z: list) -> list:
        return [
            sum(value * z[segments.index(path.z)][k] for a, b, k, value in path.terms() if (a, b) == (i, j))
            for path, i, j in group.pairs
        ]

    return Formula.trace(decouple, *(segment.dim for segment in segments))


def _gradients(group: _Group, wanted: Sequence[int], adds: Sequence[int], every_y: bool) -> Formula:
    """From (N, x, y, w, the earlier value of each slot in `adds`) to the wanted slots' gradients."""
    counts = {X: group.x.dim, Y: len(group.ys), W: len(group.ws)}

    def step(*arguments: list) -> list:
        (table, x, y), w = arguments[:3], arguments[3] if group.ws else []
        found: dict[int, list] = {slot: [0.0] * count for slot, count in counts.items()}
        found.update(zip(adds, map(list, arguments[len(group.lengths) :])))
        # Path by path, and within one by j, so that few values are live at a time.
        paths = sorted(dict.fromkeys(row.path for row in group.rows), key=lambda path: path.y)
        entries = sorted(zip(group.pairs, table), key=lambda entry: (paths.index(entry[0][0]), entry[0][2]))
        for path, own in itertools.groupby(entries, lambda entry: entry[0][0]):
            weight, along = group.weight(path, w), [0.0] * len(x)
            for (_, i, j), entry in own:
                place = group.ys.index(path.y.offsets[j])
                along[i] = along[i] + entry * y[place]
                found[Y][place] = found[Y][place] + entry * (weight * x[i])
            found[X] = [total + weight * each for total, each in zip(found[X], along)]
            if path.w:
                found[W][group.ws.index(path.w.offset)] = sum(each * value for each, value in zip(along, x))
        if every_y:
            by_offset = dict(zip(group.ys, found[Y]))
            found[Y] = [by_offset.get(offset, 0.0) for offset in range(group.form.dims[Y])]
        return [value for slot in wanted for value in found[slot]]

    return Formula.trace(step, *group.lengths, *(counts[slot] for slot in adds))


def _backward_group(source: _Writer, group: _Group, wanted: Sequence[int], lanes: int, place: tuple[int, int, int], slots: int) -> None:
    """`place` is the group's number in its task, the groups there, and its first slot for dy."""
    form, x, (number, groups, slot), on_cpu = source.form, group.x, place, source.on_cpu
    ragged = not on_cpu and x.mul % WARP != 0
    segments = list(dict.fromkeys(row.path.z for row in group.rows))
    loaded = [source.gather("z", f"row * {form.dims[Z]} + u * {z.channel_step}", z.offsets, lanes, z.channel_step) for z in segments]
    source.line(f"table{number} = {source.constant('DECOUPLE', _decoupling(group, segments))}({', '.join(loaded)})")
    for _ in source.edge_loop(group, lanes, str(_edge_block(form))):
        y_start, y_offsets = f"(at - first) * {form.dims[Y] * source.lanes}", [n * source.lanes for n in group.ys]
        earlier = {}
        if X in wanted and number:
            earlier[X] = source.gather("dx", group.x_start("edge"), x.offsets, lanes, x.channel_step)
        if Y in wanted and on_cpu:
            earlier[Y] = source.gather("sums", y_start, y_offsets, lanes)
        counts = {X: x.dim, Y: len(group.ys) if on_cpu else form.dims[Y], W: len(group.ws)}
        made = [each for each in wanted if counts[each]]
        if not made:
            source.line("pass")
            continue
        step = source.constant("GRADIENTS", _gradients(group, made, list(earlier), not on_cpu))
        source.line(f"found = {step}({', '.join([f'table{number}', group.operands(source, lanes), *earlier.values()])})")
        parts, start = {}, 0
        for each in made:
            parts[each], start = f"found[{start}:{start + counts[each]}]", start + counts[each]
        with source.block("if live" if ragged and made != [Y] else None):
            if X in parts:
                source.scatter("dx", group.x_start("edge"), x.offsets, parts[X], x.channel_step, groups == 1)
            if W in parts:
                source.scatter("dw", group.w_start("edge"), group.ws, parts[W], group.w_step, True)
        if Y in parts and on_cpu:
            source.scatter("sums", y_start, y_offsets, parts[Y])
        elif Y in parts:
            source.scatter("sums", f"channel % {WARP}", [n * _TILE_ROW for n in range(form.dims[Y])], parts[Y])
            source.line("dl.barrier(item)")
            with source.block(f"for j in range(channel % {WARP}, {form.dims[Y]}, {WARP})"):
                count = f", 1, {x.mul} - channel // {WARP} * {WARP}" if ragged else ""
                target = f"(edge * {slots} + {slot} + channel // {WARP}) * {form.dims[Y]} + j"
                source.line(f"dl.store(dy, {target}, dl.lane_sum(dl.load(sums, j * {_TILE_ROW}, {WARP}{count})))")
            source.line("dl.barrier(item)")


def _edge_block(form: Form) -> int:
    """How many edges a CPU takes at a time, keeping a vector for each element of their dy."""
    return max(_EDGE_BLOCK_VECTORS // form.dims[Y], 4)


@functools.cache
def backward(form: Form, wanted: tuple[int, ...], graph: bool, tuning: str, itemsize: int) -> Generated:
    """A task owns a segment of x. dx is left per edge, and on a GPU dy in partial sums."""
    source, tasks = _Writer(form, graph, tuning, itemsize), []
    for segment in dict.fromkeys(path.x for path in form.paths):
        paths = [path for path in form.paths if path.x == segment]
        binned = _packed(paths, _loads_alike, lambda path: _sums([path]), _BACKWARD_SUMS[tuning])
        tasks.append([_Group(form, [row for path in each for row in _rows(path)]) for each in binned])
    slots = 1 if source.on_cpu else sum(-(-group.x.mul // WARP) for groups in tasks for group in groups)
    arguments, slot = "item, x, y, w, z, links, dx, dy, dw, sums, row, first, end", 0
    for number, groups in enumerate(tasks):
        mul = groups[0].x.mul
        with source.block(f"def task{number}({arguments}{'' if source.on_cpu else ', channel'})"):
            if not source.on_cpu:
                source.line(f"u, live = min(channel, {mul - 1}), channel < {mul}")
            for n, group in enumerate(groups):
                for lanes in source.channel_loops(mul):
                    _backward_group(source, group, wanted, lanes, (n, len(groups), slot), slots)
                source.passed([group])
                slot += -(-mul // WARP)
    members, dim, block = 1, form.dims[Y], _edge_block(form)
    with source.block("def channelwise_backward(item, x, y, w, z, links, starts, dx, dy, dw)"):
        if not source.on_cpu:
            source.line(f"sums = dl.local_array({dim * _TILE_ROW}, x.dtype)" if Y in wanted else "sums = None")
            members = source.dispatch([groups[0].x.mul for groups in tasks], arguments, guarded=False)
        else:
            source.line(f"row, sums = item.get_id(0), dl.private_array({block * dim * source.lanes}, x.dtype)")
            source.find_edges()
            source.line("last = end")
            with source.block(f"for first in range(first, last, {block})"):
                source.line(f"end = min(first + {block}, last)")
                if Y in wanted:
                    with source.block(f"for n in range((end - first) * {dim})"):
                        source.line(f"dl.store(sums, n * {source.lanes}, dl.full({source.lanes}, 0, x.dtype))")
                for number in range(len(tasks)):
                    source.line(f"task{number}({arguments})")
                if Y in wanted:
                    with source.block("for at in range(first, end)"), source.block(f"for j in range({dim})"):
                        total = f"dl.lane_sum(dl.load(sums, ((at - first) * {dim} + j) * {source.lanes}, {source.lanes}))"
                        source.line(f"dy[{'links[at, 0]' if graph else 'at'} * {dim} + j] = {total}")
    return Generated(source.kernel("channelwise_backward"), members, slots)
