"""Draws a chart for each kind of device, from the tables in docs/benchmarks.md."""

import collections
import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
DEVICES = {
    "cpu": ("Two CPU cores", ("EPYC",)),
    "gpu": ("An NVIDIA H200", ("H200",)),
}
_PEER = re.compile(
    "torch|jax|dpnp|numpy|cupy|cublas|call_kernel|fbgemm|e3nn|oeq|sevenn|mace|symmetrix|transformers",
    re.IGNORECASE,
)


def ratios(page: str, machines: tuple[str, ...]) -> dict[str, list[float]]:
    """For each section, every workload's ratio to its fastest peer."""
    found: dict[str, dict[tuple, float]] = collections.defaultdict(dict)
    section, header, workload = "", [], ("", "")
    for line in page.splitlines():
        section = line[3:] if line.startswith("## ") else section
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if not cells or not header:
            header = cells
        elif "Machine" in header and header[-1] == "Ratio":
            workload = (cells[0], cells[1]) if cells[0] else workload
            beside = dict(zip(header, cells)).get("Beside", "jax.jit")
            if workload[1] in machines and _PEER.match(beside):
                ratio = float(cells[-1].replace(",", ""))
                found[section][workload] = min(found[section].get(workload, ratio), ratio)
    return {section: list(own.values()) for section, own in found.items()}


def draw(title: str, by_section: dict[str, list[float]], path: Path) -> None:
    figure = Figure(figsize=(8, 1.2 + 0.42 * len(by_section)), layout="constrained")
    axes = figure.subplots()
    for row, own in enumerate(map(np.sort, by_section.values())):
        heights = row + 0.16 * (np.arange(len(own)) % 3 - 1)
        axes.scatter(own, heights, 28, np.where(own < 1, "#c1440e", "#2a6f97"), alpha=0.8, zorder=2)
    axes.set(xscale="log", title=title, xlabel="Our speed over the fastest peer's")
    axes.set_yticks(range(len(by_section)), list(by_section))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(axis="x", which="both", color="0.92")
    axes.invert_yaxis()
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    for kind, (label, names) in DEVICES.items():
        text = (DOCS / "benchmarks.md").read_text("utf-8")
        draw(label, ratios(text, names), DOCS / "pictures" / f"{kind}.png")
