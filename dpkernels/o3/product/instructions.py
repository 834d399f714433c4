"""Checking a tensor product's instructions, and e3nn's normalisation of its paths."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from dpkernels.o3.algebra.irreps import Irrep, Irreps
from dpkernels.o3.algebra.wigner import MAX_DEGREE
from dpkernels.o3.product.kernels.general import MODES, index_sizes
from dpkernels.plumbing.choices import choice

MAX_PATHS = 1024
MAX_COMPONENT_PAIRS = 20_000  # summed over the paths; compile time follows it
MAX_ELEMENTS = 2**26  # in one sample's inputs, output or weights
MAX_COUPLINGS = 2**18
_NAME = "TensorProduct"

T = TypeVar("T")


class Instruction(NamedTuple):
    """As in e3nn, `path_weight` is the path's final coefficient here."""

    i_in1: int
    i_in2: int
    i_out: int
    connection_mode: str
    has_weight: bool
    path_weight: float
    path_shape: tuple[int, ...]


def _checked(
    number: int, given: Sequence[Any], irreps: Sequence[Irreps]
) -> tuple[Instruction, int]:
    """The instruction with its path weight as given, and its fan-in."""

    def refuse(problem: str) -> ValueError:
        return ValueError(f"{_NAME}: instruction {number}, {tuple(given)}: {problem}")

    if len(given) not in (5, 6):
        raise refuse(
            "expected (i_in1, i_in2, i_out, mode, has_weight) and optionally a path weight"
        )
    *positions, mode, weighted, weight = given if len(given) == 6 else [*given, 1]
    for name, position, listed in zip(
        ("irreps_in1", "irreps_in2", "irreps_out"), positions, irreps
    ):
        if not 0 <= operator.index(position) < len(listed):
            raise refuse(f"{name} = {listed} has no segment {position}")
    (m1, ir1), (m2, ir2), (m3, ir3) = (
        listed[position] for listed, position in zip(irreps, positions)
    )
    if max(ir1.l, ir2.l, ir3.l) > MAX_DEGREE:
        raise refuse(f"the limit on degrees is {MAX_DEGREE}, got {ir1} x {ir2} -> {ir3}")
    if ir3 not in ir1 * ir2:
        raise refuse(f"{ir1} and {ir2} do not couple to {ir3}")
    if (mode := str(mode).strip().lower()) not in MODES:
        raise refuse(f"the mode must be one of {list(MODES)}")
    indices, sizes = MODES[mode], index_sizes(m1, m2, m3)
    if (indices.y == "u" or "q" in indices.w) and m1 != m2:
        raise refuse(f"mode {mode} needs equal input multiplicities, got {m1} and {m2}")
    if m3 != (wanted := math.prod(sizes[name] for name in indices.z)):
        raise refuse(f"mode {mode} needs an output multiplicity of {wanted}, got {m3}")
    if not weighted and indices.z == "r" and (mode != "uuw" or m3 != 1):
        raise refuse(f"mode {mode} needs weights")
    if not 0 <= weight < math.inf:
        raise refuse("the path weight must be finite and not negative")
    shape = tuple(sizes[name] for name in indices.w)
    fan_in = math.prod(sizes[name] for name in indices.w if name not in indices.z)
    return Instruction(*map(int, positions), mode, bool(weighted), float(weight), shape), fan_in  # type: ignore[call-arg, arg-type]


def within_limit(paths: Iterable[T]) -> list[T]:
    listed = list(itertools.islice(paths, MAX_PATHS + 1))
    if len(listed) > MAX_PATHS:
        raise ValueError(f"{_NAME}: the limit is {MAX_PATHS} paths, and there are more")
    return listed


def couplings(first: Irreps, second: Irreps, outs: Irreps | None) -> list[tuple[int, int, Irrep]]:
    """Each two segments with each irrep that they couple to, if `outs` has it."""
    steps = sum(ir.dim for _, ir in first) * len(second)
    if steps > MAX_COUPLINGS:
        raise ValueError(
            f"{_NAME}: the limit is {MAX_COUPLINGS:,} couplings to choose the paths from, "
            f"got up to {steps:,}"
        )
    kept = None if outs is None else {ir for _, ir in outs}
    return within_limit(
        (i, j, out)
        for i, (_, a) in enumerate(first)
        for j, (_, b) in enumerate(second)
        for out in a * b
        if kept is None or out in kept
    )


def _variances(name: str, given: Any, irreps: Irreps) -> list[float]:
    values = [1.0] * len(irreps) if given is None else [float(value) for value in given]
    if len(values) != len(irreps) or not all(0 <= value < math.inf for value in values):
        raise ValueError(
            f"{_NAME}: {name} needs a variance for each segment of {irreps}, got {given}"
        )
    return values


def normalised(
    instructions: Iterable[Sequence[object]],
    irreps: Sequence[Irreps],
    variances: Sequence[object],
    irrep_normalization: str,
    path_normalization: str,
) -> list[Instruction]:
    """c = sqrt(a * out_var * path_weight / D), with a and D set by the two normalisations."""
    irrep_normalization = choice(
        _NAME, "irrep_normalization", irrep_normalization, ("component", "norm", "none")
    )
    path_normalization = choice(
        _NAME, "path_normalization", path_normalization, ("element", "path", "none")
    )
    instructions = within_limit(instructions)
    in1_var, in2_var, out_var = map(
        _variances, ("in1_var", "in2_var", "out_var"), variances, irreps
    )
    checked = [_checked(number, given, irreps) for number, given in enumerate(instructions)]
    siblings: dict[int, list[float]] = {}
    for each, fan_in in checked:
        siblings.setdefault(each.i_out, []).append(
            in1_var[each.i_in1] * in2_var[each.i_in2] * fan_in
        )
    result, pairs = [], 0
    for each, fan_in in checked:
        d1, d2, d3 = (listed[position].ir.dim for listed, position in zip(irreps, each[:3]))
        own, family = in1_var[each.i_in1] * in2_var[each.i_in2] * fan_in, siblings[each.i_out]
        scale = {"component": d3, "norm": d1 * d2, "none": 1}[irrep_normalization]
        divisor = {"element": math.fsum(family), "path": own * len(family), "none": 1}[
            path_normalization
        ]
        result.append(
            each._replace(
                path_weight=math.sqrt(
                    scale * out_var[each.i_out] * each.path_weight / (divisor or 1)
                )
            )
        )
        pairs += d1 * d2
    largest = max(
        sum(math.prod(each.path_shape) for each in result), *(each.dim for each in irreps)
    )
    if pairs > MAX_COMPONENT_PAIRS or largest > MAX_ELEMENTS:
        raise ValueError(
            f"{_NAME}: the limits are {MAX_COMPONENT_PAIRS:,} component pairs over all paths and "
            f"{MAX_ELEMENTS:,} elements a sample, got {pairs:,} and {largest:,}; split the product"
        )
    return result
