"""Generated kernels for one partial derivative of a form with paths of any mode.

A team owns a row of the result, and each member its channels there, so no two write one element.
On a CPU, vectors run along the last index of the weights, which is the one that is contiguous.
"""

import contextlib
import functools
from typing import Any, NamedTuple

import numpy as np

from dpkernels.functions.indexing.sorting import POSITION_BITS, POSITION_MASK
from dpkernels.kernels.kernel import Kernel
from dpkernels.kernels.source import Source
from dpkernels.language.formula import Formula
from dpkernels.language.types import Lanes
from dpkernels.o3.product.form import SLOT_NAMES, Form, Path, W, X, Y, Z

TEAM = {"cpu": 1, "gpu": 32}
_MAX_LANES = 64


class Mode(NamedTuple):
    """The indices that make up each slot's channel, slowest first. q numbers the pairs u < v."""

    x: str
    y: str
    w: str
    z: str


MODES = {
    "uvw": Mode("u", "v", "uvr", "r"),
    "uvu": Mode("u", "v", "uv", "u"),
    "uvv": Mode("u", "v", "uv", "v"),
    "uuw": Mode("u", "u", "ur", "r"),
    "uuu": Mode("u", "u", "u", "u"),
    "uvuv": Mode("u", "v", "uv", "uv"),
    "uvu<v": Mode("u", "v", "q", "q"),
    "u<vw": Mode("u", "v", "qr", "r"),
}


def index_sizes(m1: int, m2: int, m3: int) -> dict[str, int]:
    return {"u": m1, "v": m2, "r": m3, "q": m1 * (m1 - 1) // 2}


def _partial(path: Path, slot: int, read: list[int]) -> Formula:
    """From (the sums so far, the slots in `read`) to the new sums."""
    dims = [path.x.dim, path.y.dim, 1, path.z.dim]

    def scalar(x: list, y: list, w: list, z: list) -> list:
        products: list[Lanes] = [0.0] * len(z)
        for i, j, k, value in path.terms():
            products[k] = products[k] + value * y[j] * x[i]
        return [sum(w[0] * z[k] * product for k, product in enumerate(products))]

    gradient = Formula.trace(scalar, *dims).pullback([slot])

    def step(sums: list, *given: list) -> list:
        operands = [dict(zip(read, given)).get(n, [1.0] * dim) for n, dim in enumerate(dims)]
        return [total + term for total, term in zip(sums, gradient(*operands, [1.0]))]

    names = ["sums", *(SLOT_NAMES[n] for n in read)]
    return Formula.trace(step, dims[slot], *(dims[n] for n in read), names=names)


def _write_path(source: Source, path: Path, slot: int, tuning: str) -> None:
    mode, sizes = MODES[path.mode], index_sizes(path.x.mul, path.y.mul, path.z.mul)
    target: Any = path[slot]
    along = next((name for name in reversed(mode.w) if sizes[name] > 1 and tuning == "cpu"), "q")
    lanes = 1 if along == "q" else max(n for n in range(1, _MAX_LANES + 1) if sizes[along] % n == 0)
    own, paired = mode[slot], "q" in mode.w
    own_lanes = lanes if along in own else 1

    def start(n: int) -> str:
        channel = mode[n][0]
        for name in mode[n][1:]:
            channel = f"({channel} * {sizes[name]} + {name})"
        return f"{SLOT_NAMES[n]}_row + {channel} * {path[n].channel_step}"  # type: ignore[union-attr]

    def gather(n: int, array: str) -> str:
        segment: Any = path[n]
        return source.gather(
            array, start(n), segment.offsets, lanes if along in mode[n] else 1, segment.channel_step
        )

    with source.block(
        f"for channel in range(member * {own_lanes}, {target.mul}, {TEAM[tuning] * own_lanes})"
    ):
        rest = "channel"
        for name in reversed(own[1:]):
            source.line(f"{name} = {rest} % {sizes[name]}")
            rest = f"{rest} // {sizes[name]}"
        source.line(f"{own[0]} = {rest}")
        if "q" in own:
            first, second = (
                source.constant("PAIR", each.astype(np.int32))
                for each in np.triu_indices(sizes["u"], 1)
            )
            source.line(f"u, v = {first}[q], {second}[q]")
        source.line(f"sums = {source.zeros(target.dim, lanes, 'out')}")
        known = own.replace("q", "uv")
        with contextlib.ExitStack() as loops:
            for name in mode.w.replace("q", "uv"):
                if name not in known:
                    low = "u + 1" if paired and name == "v" else "0"
                    high = "v" if paired and name == "u" and "v" in known else sizes[name]
                    loops.enter_context(
                        source.block(
                            f"for {name} in range({low}, {high}, {lanes if name == along else 1})"
                        )
                    )
            if paired and "q" not in own:
                source.line(f"q = u * ({2 * sizes['u'] - 1} - u) // 2 + v - u - 1")
            read = [n for n in (X, Y, W, Z) if n != slot and path[n]]
            operands = ", ".join(gather(n, SLOT_NAMES[n]) for n in read)
            add_terms = source.constant("add_terms", _partial(path, slot, read))
            source.line(f"sums = {add_terms}(sums, {operands})")
        if own_lanes < lanes:
            source.line(
                f"totals = ({''.join(f'dl.lane_sum(sums[{n}]), ' for n in range(target.dim))})"
            )
        add = Formula.trace(
            lambda old, new: [a + b for a, b in zip(old, new)], target.dim, target.dim
        )
        values = (
            f"{source.constant('add', add)}({gather(slot, 'out')}, "
            f"{'totals' if own_lanes < lanes else 'sums'})"
        )
        source.scatter("out", start(slot), target.offsets, values, target.channel_step)


@functools.cache
def partial_kernel(form: Form, slot: int, graph: bool, tuning: str) -> Kernel:
    """It adds to `out`. A row takes the edges `order[starts[row]:starts[row + 1]]` if it is a
    graph's node, and otherwise `span` edges in turn."""
    source, paths = Source(), [path for path in form.paths if path[slot]]
    arguments = "x, y, w, z, out, x_row, y_row, w_row, z_row, member"
    for number, path in enumerate(paths):
        with source.block(f"def path{number}({arguments})"):
            source.line(f"# dS/d{SLOT_NAMES[slot]} for {path}, in the mode {path.mode}")
            _write_path(source, path, slot, tuning)
    by_node, team = graph and slot in (X, Z), TEAM[tuning]
    with source.block(
        "def general_partial(item, x, y, w, z, senders, receivers, order, starts, span, edges, out)"
    ):
        source.line(f"row, member = item.get_id(0) // {team}, item.get_id(0) % {team}")
        bounds = (
            "starts[row], starts[row + 1]"
            if by_node
            else "row * span, min(row * span + span, edges)"
        )
        with source.block(f"for at in range({bounds})"):
            source.line(f"edge = order[at] & {POSITION_MASK}" if by_node else "edge = at")
            if graph and not by_node:
                with source.block(f"if receivers[edge] >> {POSITION_BITS} == starts.size - 1"):
                    source.line("continue  # padding")
            ends = [
                f"({name}[edge] >> {POSITION_BITS})" if graph else "edge"
                for name in ("senders", "receivers")
            ]
            rows = {
                X: ends[0],
                Y: "edge",
                W: "0" if form.shared else "edge",
                Z: ends[1],
                slot: "row",
            }
            for n, row in rows.items():
                source.line(f"{SLOT_NAMES[n]}_row = {row} * {form.dims[n]}")
            for number in range(len(paths)):
                source.line(f"path{number}({arguments})")
    return source.kernel("general_partial")
