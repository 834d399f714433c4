"""The benchmark's table."""

import statistics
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
        verdict = "" if target is None else f"{target:8.3g}" + "  missed" * (ratio < target)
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
