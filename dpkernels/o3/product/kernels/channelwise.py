"""What the generated kernels share for `uvu` forms, where each channel is a lane and nothing is
stored per edge.

A receiver's z does not change along its edges, so the 3j tensor is applied once per node:

    forward   T[i,j] = sum over edges of (w x_i) y_j, then z_k = sum_ij C[i,j,k] T[i,j]
    backward  N[i,j] = sum_k C[i,j,k] z_k, then per edge t_i = sum_j N[i,j] y_j, and
              dx_i = w t_i,  dw = sum_i x_i t_i,  dy_j = sum over channels and i of N[i,j] w x_i

Paths are grouped so that T or N fits the registers. A plain product is a node with one edge.

Where z is narrow, a GPU walks the backward pass by sender instead. N is then made for each edge,
but dx is summed in registers, and never stored per edge.

With `tabulated` weights, w is a table and an edge's weights are sum_k b[edge, k] w[knot + k]. The
gradient of b then takes the place of dw, and is summed over the channels beside dy.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from dpkernels.kernels.kernel import Kernel
from dpkernels.kernels.source import Source
from dpkernels.language.formula import Formula
from dpkernels.language.types import Lanes
from dpkernels.o3.product.form import Form, Path, Segment, W, X, Y, form_of

WARP = 32  # work-items that share a sum over channels; a work-group, so no hardware width matters
TAPS = 4  # rows of a table that one edge's weights are blended from
_MAX_Y_CHANNELS, _MAX_Y_DIM = 4, 96
_VECTOR_BYTES = 64
_SENDERS_AHEAD = 4
_GPU_EDGES_AHEAD = 3

T = TypeVar("T")


@functools.cache
def as_channelwise(form: Form, transposed_x: bool) -> Form | None:
    """The same form with a path per channel of y, or None if these kernels do not suit it."""
    if form.dims[Y] > _MAX_Y_DIM or any(
        p.mode != "uvu" or p.y.mul > _MAX_Y_CHANNELS for p in form.paths
    ):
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


class Row(NamedTuple):
    """Component i of x on one path, and the components of y that it meets."""

    path: Path
    i: int
    js: tuple[int, ...]


def rows_of(path: Path) -> list[Row]:
    pairs = sorted({(i, j) for i, j, _, _ in path.terms()})
    return [Row(path, i, tuple(j for n, j in pairs if n == i)) for i in range(path.x.dim)]


def sum_count(paths: Sequence[Path]) -> int:
    return sum(len(row.js) for path in paths for row in rows_of(path))


def packed(
    items: Sequence[T], key: Callable[[T], Hashable], size: Callable[[T], int], limit: int
) -> list[list[T]]:
    """First-fit bins of items with equal keys."""
    bins: list[list[T]] = []
    for item in items:
        fitting = (
            b for b in bins if key(b[0]) == key(item) and sum(map(size, b)) + size(item) <= limit
        )
        if (chosen := next(fitting, None)) is None:
            bins.append(chosen := [])
        chosen.append(item)
    return bins


def loads_alike(path: Path) -> Hashable:
    return path.x, path.w and path.w.channel_step


@functools.cache
def _blending(count: int) -> Formula:
    def blend(b: list, taps: list) -> list:
        return [sum(b[k] * taps[k * count + n] for k in range(TAPS)) for n in range(count)]

    return Formula.trace(blend, TAPS, TAPS * count, names=("b", "taps"))


class Group:
    """Rows with one segment of x, which share a loop over the edges."""

    def __init__(self, form: Form, rows: Sequence[Row]) -> None:
        self.form, self.rows, self.x = form, rows, rows[0].path.x
        self.pairs = [(row.path, row.i, j) for row in rows for j in row.js]
        self.ys = sorted({path.y.offsets[j] for path, _, j in self.pairs})
        self.ws = sorted({row.path.w.offset for row in rows if row.path.w})
        self.w_step = rows[0].path.w.channel_step if rows[0].path.w else 1
        self.lengths = [
            len(self.pairs),
            self.x.dim,
            len(self.ys),
            *([len(self.ws)] if self.ws else []),
        ]

    def weight(self, path: Path, w: Sequence[Lanes]) -> Lanes:
        return w[self.ws.index(path.w.offset)] if path.w else 1.0

    def x_start(self, row: str) -> str:
        return f"{row} * {self.form.dims[X]} + u * {self.x.channel_step}"

    def w_start(self, edge: str) -> str:
        return f"{edge} * {0 if self.form.shared else self.form.dims[W]} + u * {self.w_step}"

    def operands(self, source: "Writer", lanes: int) -> str:
        dim = self.form.dims[Y]
        found = [
            source.gather("x", self.x_start("sender"), self.x.offsets, lanes, self.x.channel_step),
            source.gather("y", f"edge * {dim}", self.ys, 1),
        ]
        if not source.on_cpu and dim % 4 == 0:  # a quarter of the load instructions
            for quad in sorted({offset // 4 for offset in self.ys}):
                source.line(f"y{quad} = dl.load(y, edge * {dim} + {4 * quad}, 4)")
            found[1] = f"({''.join(f'y{offset // 4}[{offset % 4}], ' for offset in self.ys)})"
        if source.tabulated:
            places = [k * self.form.dims[W] + offset for k in range(TAPS) for offset in self.ws]
            taps = source.gather("w", self.w_start("knot"), places, lanes, self.w_step)
            source.line(f"taps = {taps}")
            if source.on_cpu:
                source.line(f"shares = {source.gather('b', f'at * {TAPS}', range(TAPS), 1)}")
            else:
                source.line(f"quad = dl.load(b, at * {TAPS}, {TAPS})")
                source.line(f"shares = ({', '.join(f'quad[{k}]' for k in range(TAPS))})")
            found.append(f"{source.constant('blend', _blending(len(self.ws)))}(shares, taps)")
        elif self.ws:
            found.append(source.gather("w", self.w_start("edge"), self.ws, lanes, self.w_step))
        return ", ".join(found)


class Writer(Source):
    def __init__(
        self,
        form: Form,
        graph: bool,
        tuning: str,
        itemsize: int,
        by_sender: bool = False,
        tabulated: bool = False,
    ) -> None:
        super().__init__()
        self.by_sender, self.tabulated = by_sender, tabulated
        self.table_arguments = ", b, knots, low, high" * tabulated
        self.summed_width = form.dims[Y] + TAPS * tabulated
        self.form, self.graph, self.on_cpu = form, graph, tuning == "cpu"
        self.lanes = _VECTOR_BYTES // itemsize if self.on_cpu else 1
        self._prefetched, self._words = 0, itemsize // 4

    def finished(self, name: str, groups: Iterable[Group]) -> Kernel:
        sums = max((sum(group.lengths) for group in groups), default=0)
        return self.kernel(name, sums=(sums + self.summed_width) * self._words)

    def describe(self, formula: str, paths: Iterable[Path]) -> None:
        self.line(f"# {formula}, for channels u of")
        for path in dict.fromkeys(paths):
            self.line(f"#   {path}")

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

    def edge_loop(
        self, group: Group, lanes: int, ahead: str, ahead_on_gpu: bool = False
    ) -> Iterator[None]:
        """Loop over `edge` and `sender`. Meanwhile a CPU fetches, in order, later edges'
        weights."""
        if self.graph and not self.on_cpu:  # one edge ahead, to shorten the chain of loads
            self.line("coming = dl.load(links, 2 * first, 2, 1, 2 * (end - first))")
            if self.tabulated:
                self.line("next_knot = dl.load(knots, first, 1, 1, end - first)")
        streams = bool(group.ws) and not self.form.shared and not self.tabulated
        with self.block("for at in range(first, end)"):
            if self.tabulated:
                knot = "dl.load(knots, at, 1)" if self.on_cpu else "next_knot"
                self.line(f"knot = min(max({knot}, 0), w.shape[0] - {TAPS})")
                if not self.on_cpu:
                    self.line("next_knot = dl.load(knots, min(at + 1, end - 1), 1)")
            if not self.graph:
                self.line("edge = sender = at")
            elif self.on_cpu:
                self.line("edge, sender = dl.load(links, 2 * at, 1), dl.load(links, 2 * at + 1, 1)")
            else:
                self.line("edge, sender = coming[0], coming[1]")
                self.line("coming = dl.load(links, 2 * min(at + 1, end - 1), 2)")
            if self.on_cpu and streams:
                later = (
                    f"dl.load(links, 2 * min(at + {ahead}, links.shape[0] - 1), 1)"
                    if self.graph
                    else "(at + 1)"
                )
                start = f"{later} * {self.form.dims[W]} + {self._prefetched} + u * {len(group.ws)}"
                self.line(f"dl.prefetch(w, {start}, {len(group.ws) * lanes})")
            if not self.on_cpu and self.graph and streams and ahead_on_gpu:
                self.line(f"soon = dl.load(links, 2 * min(at + {_GPU_EDGES_AHEAD}, end - 1), 1)")
                for offset in group.ws:
                    self.line(f"dl.prefetch(w, {group.w_start('soon')} + {offset})")
            if self.on_cpu and self.graph:
                self.line(f"soon = dl.load(links, 2 * min(at + {_SENDERS_AHEAD}, end - 1) + 1, 1)")
                for offset in sorted({group.x.offsets[row.i] for row in group.rows}):
                    self.line(f"dl.prefetch(x, {group.x_start('soon')} + {offset}, 1, True)")
            yield

    def early_loop(self, loads: Callable[[str, str], Sequence[str]]) -> Iterator[None]:
        """Loop over `edge`, with `loaded` = `loads(edge, its far end)` begun an edge earlier."""
        fetch = f"next_edge, fetched = link[0], ({', '.join(loads('link[0]', 'link[1]'))},)"
        with self.block("if first < end"):
            self.line("link = dl.load(links, 2 * first, 2)")
            self.line(fetch)
            self.line("link = dl.load(links, 2 * min(first + 1, end - 1), 2)")
            with self.block("for at in range(first, end)"):
                self.line("edge, loaded = next_edge, fetched")
                self.line(fetch)
                self.line("link = dl.load(links, 2 * min(at + 2, end - 1), 2)")
                yield

    def passed(self, groups: Sequence[Group]) -> None:
        self._prefetched += sum(len(group.ws) * group.x.mul for group in groups)

    def find_edges(self) -> None:
        self.line(
            "first, end = starts[row], starts[row + 1]"
            if self.graph
            else "first, end = row, row + 1"
        )
        if self.tabulated:
            self.line("first, end = max(first, low), min(end, high)")

    def dispatch_by_row(self, muls: Sequence[int], arguments: str) -> tuple[int, int]:
        """On a GPU, a row's tasks run side by side, and read its weights together."""
        members = sum(map(padded, muls))
        self.line(f"row, member = item.get_id(1) // {members}, item.get_id(1) % {members}")
        self.find_edges()
        for number, start in enumerate(itertools.accumulate(map(padded, muls[:-1]), initial=0)):
            with self.block(f"if {start} <= member < {start + muls[number]}"):
                self.line(f"task{number}({arguments}, member - {start})")
        return 1, members

    def dispatch_by_task(self, muls: Sequence[int], arguments: str) -> tuple[int, int]:
        """On a GPU, one task runs for all rows before the next, so its code stays in the cache."""
        for number, members in enumerate(map(padded, muls)):
            self.line(f"row = item.get_id(1) // {members}")
            rows = "x.shape[0]" if self.by_sender else "z.shape[0]"
            with self.block(f"if item.get_id(0) == {number} and row < {rows}"):
                self.find_edges()
                with self.block("if first < end" if self.tabulated else None):
                    self.line(f"task{number}({arguments}, item.get_id(1) % {members})")
        return len(muls), padded(max(muls))


def padded(mul: int) -> int:
    return -(-mul // WARP) * WARP


class Generated(NamedTuple):
    kernel: Kernel
    layers: int  # the launch's first axis
    members: int  # work-items per row, along its second
    slots: int = 1  # partial sums of dy per edge
