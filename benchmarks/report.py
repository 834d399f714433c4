"""The benchmark's table and chart."""

import statistics
from pathlib import Path
from typing import Any

HEADER = f"{'workload':36}{'ours, ms':>10}  {'beside':26}{'ms':>10}{'ratio':>8}{'target':>8}"


def failed(record: dict[str, Any]) -> bool:
    return "error" in record or record.get("differs", False)


def rows(case: dict[str, Any]) -> str:
    ours, *others = case["contenders"]
    if "error" in ours:
        return f"{case['name']:36}failed: {ours['error']}"
    lines = []
    for other in others:
        if "error" in other:
            lines.append(f"{other['label']:26}failed: {other['error'][:200]}")
            continue
        ratio, target = other["seconds"] / ours["seconds"], other["target"]
        verdict = "" if target is None else f"{target:8g}" + "  missed" * (ratio < target)
        lines.append(
            f"{other['label']:26}{1e3 * other['seconds']:10.3f}{ratio:8.2f}{verdict}"
            + "  RESULTS DIFFER" * failed(other)
        )
    lines += [
        f"  {each['label']}: a call adds {each['extra'] / 1e6:,.0f} MB; "
        f"the process peaks at {each['peak'] / 1e6:,.0f} MB"
        for each in case["contenders"]
        if "extra" in each
    ]
    return f"{case['name']:36}{1e3 * ours['seconds']:10.3f}  " + f"\n{'':48}".join(lines)


def _against_fastest_peer(case: dict[str, Any]) -> tuple[str, float] | None:
    ours, *others = case["contenders"]
    peers = [
        each
        for each in others
        if "seconds" in each and (each["side"] == "peers" or each["label"] in ("dpnp", "NumPy"))
    ]
    if not peers or "error" in ours:
        return None
    fastest = min(peers, key=lambda each: each["seconds"])
    return fastest["label"], fastest["seconds"] / ours["seconds"]


def summary(cases: list[dict[str, Any]]) -> str:
    lines = []
    for passes in ("forward", "backward"):
        found = [
            _against_fastest_peer(case)
            for case in cases
            if case["parameters"].get("passes") == passes
        ]
        if ratios := [each[1] for each in found if each]:
            lines.append(
                f"{passes}: geometric mean {statistics.geometric_mean(ratios):.2f} over "
                f"{len(ratios)} problems, beside the faster mode"
            )
    programs = (_against_fastest_peer(x) for x in cases if x["name"].startswith("program"))
    if ratios := [each[1] for each in programs if each]:
        lines.append(
            f"programs: geometric mean {statistics.geometric_mean(ratios):.2f} over "
            f"{len(ratios)}, beside the faster peer"
        )
    return "\n".join(lines)


def chart(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    bars = {
        f"{case['name']} ({found[0]})": found[1]
        for case in results["cases"]
        if (found := _against_fastest_peer(case))
    }
    figure = Figure(figsize=(8, 1 + 0.24 * len(bars)), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(list(bars), [ratio - 1 for ratio in bars.values()], left=1, color="#2a6f97")
    axes.bar_label(drawn, [f"{ratio:.1f}x" for ratio in bars.values()], padding=3, fontsize=8)
    axes.set(
        xscale="log",
        xlim=(min(bars.values()) / 3, 4 * max(bars.values())),
        xlabel="speed-up over the fastest peer, in brackets",
        title=results["device"],
    )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.tick_params(labelsize=8)
    axes.margins(y=0.01)
    axes.invert_yaxis()
    figure.savefig(path, dpi=110)
