"""A step of L-BFGS for each structure, by a team of work-items of its own.

The unknowns are rows of three: a move for each atom, and then three rows of a symmetric strain,
scaled so that it is about as stiff as the atoms. Each step is taken from the last point that was
accepted, its *base*, and is shortened while the energy rises by more than its rounding.
"""

import math

from dpkernels import language as dl
from dpkernels.atomistic.neighbours.selection import is_within
from dpkernels.atomistic.stepping.sites import ENERGY, FORCE, TALLY_WIDTH, VIRIAL
from dpkernels.extending import Item, Memory, serial_kernel

HISTORY = 16
# A row's vectors: past steps, the gradient's changes along them, the base's gradient and its step.
_CHANGES, _GRADIENT, _STEP, VECTORS = HISTORY, 2 * HISTORY, 2 * HISTORY + 1, 2 * HISTORY + 2
# A structure's numbers. After them come the projector on its periodic directions and 1 / (s . y).
_ENERGY, _SHARE, _SLOPE, SOFTNESS, SCALE, PROJECTOR = range(6)
_RHO = PROJECTOR + 9
NUMBERS = _RHO + HISTORY
STATUS, EVALUATIONS, _STORED, _REFUSALS, COUNTS = range(5)
RUNNING, CONVERGED, EXHAUSTED, NOT_FINITE, DONE = range(5)

FIRST_SOFTNESS = 1 / 20  # square angstroms per eV
_LONGEST_MOVE, _LARGEST_STRAIN = 0.2, 0.04
_MOST_REFUSALS = 4


def _length(x: float, y: float, z: float) -> float:
    return math.sqrt(x * x + y * y + z * z)


def _sum(item: Item, team: dl.constexpr, value: float) -> float:
    return dl.group_sum(item, value) if team > 1 else value


def _largest(item: Item, team: dl.constexpr, value: float) -> float:
    return dl.group_max(item, value) if team > 1 else value


def _dot(
    item: Item, team: dl.constexpr, vectors: Memory, rows: tuple, first: int, second: int
) -> float:
    total = dl.cast(0, vectors.dtype)
    for row in range(rows[0], rows[1], rows[2]):
        for axis in range(3):
            total += vectors[row, first, axis] * vectors[row, second, axis]
    return _sum(item, team, total)


def _combine(vectors: Memory, rows: tuple, kept: float, factor: float, n: int) -> None:
    """The step becomes `kept` of itself, and `factor` of another vector."""
    for row in range(rows[0], rows[1], rows[2]):
        for axis in range(3):
            step = kept * vectors[row, _STEP, axis]
            vectors[row, _STEP, axis] = step + factor * vectors[row, n, axis]


def _projected_virial(virial: Memory, numbers: Memory, out: Memory) -> float:
    """Returns the length of its longest row."""
    longest = dl.cast(0, out.dtype)
    for i in range(3):
        squares = dl.cast(0, out.dtype)
        for j in range(3):
            entry = dl.cast(0, out.dtype)
            for a in range(3):
                for b in range(3):
                    ends = numbers[PROJECTOR + 3 * i + a] * numbers[PROJECTOR + 3 * j + b]
                    entry += ends * virial[a if a == b else 6 - a - b]
            out[3 * i + j] = entry
            squares += entry * entry
        longest = max(longest, math.sqrt(squares))
    return longest


def _choose_step(
    item: Item, team: dl.constexpr, vectors: Memory, rows: tuple, rhos: Memory, stored: int,
    softness: float, scale: float,
) -> None:  # fmt: skip
    """By the two-loop recursion, and no longer than is safe."""
    alphas = dl.private_array(HISTORY, vectors.dtype)
    for row in range(rows[0], rows[1], rows[2]):
        for axis in range(3):
            vectors[row, _STEP, axis] = -vectors[row, _GRADIENT, axis]
    for age in range(min(stored, HISTORY)):
        n = (stored - 1 - age) % HISTORY
        alphas[n] = rhos[n] * _dot(item, team, vectors, rows, n, _STEP)
        _combine(vectors, rows, 1, -alphas[n], _CHANGES + n)
    _combine(vectors, rows, softness, 0, _GRADIENT)
    for count in range(max(stored - HISTORY, 0), stored):
        n = count % HISTORY
        beta = rhos[n] * _dot(item, team, vectors, rows, _CHANGES + n, _STEP)
        _combine(vectors, rows, 1, alphas[n] - beta, n)
    excess = dl.cast(1, vectors.dtype)
    for row in range(rows[0], rows[1], rows[2]):
        length = _length(vectors[row, _STEP, 0], vectors[row, _STEP, 1], vectors[row, _STEP, 2])
        is_atom = row < rows[1] - 3
        excess = max(
            excess, length / _LONGEST_MOVE if is_atom else length / scale / _LARGEST_STRAIN
        )
    _combine(vectors, rows, 1 / _largest(item, team, excess), 0, _GRADIENT)


def _move(
    vectors: Memory, bases: Memory, rows: tuple, share: float, scale: float, unit: float,
    owner: int, boxes: Memory, positions: Memory,
) -> None:  # fmt: skip
    box = rows[1] - 3
    for row in range(rows[0], rows[1], rows[2]):
        for j in range(3):
            move = vectors[row, _STEP, j] / unit if row < box else dl.cast(0, vectors.dtype)
            for i in range(3):
                move += dl.cast(bases[row, i], vectors.dtype) * vectors[box + i, _STEP, j] / scale
            moved = bases[row, j] + dl.cast(share * move, bases.dtype)
            if row < box:
                positions[row - 3 * owner, j] = moved
            else:
                boxes[owner, row - box, j] = moved


@serial_kernel
def take_step(
    item: Item, firsts: Memory, free: Memory, found: Memory, facts: Memory, limits: tuple,
    fmax: float, steps: int, rounding: float, unit: float, counts: Memory, numbers: Memory,
    vectors: Memory, bases: Memory, tallies: Memory, owners: Memory, boxes: Memory,
    positions: Memory, team: dl.constexpr,
) -> None:  # fmt: skip
    owner, member = item.get_id(0) // team, item.get_id(0) % team
    if counts[owner, STATUS] != RUNNING or not is_within(facts, owner, limits):
        return
    first, end, own = int(firsts[owner]), int(firsts[owner + 1]), numbers[owner]
    rows = first + 3 * owner + member, end + 3 * owner + 3, team
    evaluations, stored = int(counts[owner, EVALUATIONS]), int(counts[owner, _STORED])
    refusals, share, slope = int(counts[owner, _REFUSALS]), own[_SHARE], own[_SLOPE]
    softness, scale, base_energy = own[SOFTNESS], own[SCALE], own[_ENERGY]
    rhos, virial = dl.private_array(HISTORY, own.dtype), dl.private_array(6, own.dtype)
    strain_gradient = dl.private_array(9, own.dtype)
    for n in range(HISTORY):
        rhos[n] = own[_RHO + n]

    energy = size = largest = dl.cast(0, own.dtype)
    for atom in range(first + member, end, team):
        force = _length(found[atom, FORCE], found[atom, FORCE + 1], found[atom, FORCE + 2])
        largest = max(largest, force * free[atom])
        energy += found[atom, ENERGY]
        size += abs(found[atom, ENERGY]) + force + 1
    energy, size = _sum(item, team, energy), _sum(item, team, size)
    for n in range(6):
        total = dl.cast(0, own.dtype)
        for atom in range(first + member, end, team):
            total += found[atom, VIRIAL + n]
        virial[n] = _sum(item, team, total)
    stress = _projected_virial(virial, own, strain_gradient) / dl.cast(end - first, own.dtype)
    largest, rise, status = (
        max(_largest(item, team, largest), stress),
        energy - base_energy,
        RUNNING,
    )

    may_refuse = evaluations > 0 and refusals < _MOST_REFUSALS
    if may_refuse and not (math.isfinite(size) and rise <= rounding * size):
        lowest = -slope * share / (2 * (rise - slope * share))  # of the parabola
        share *= min(lowest, 0.5) if lowest > 0.1 else dl.cast(0.1, own.dtype)
        refusals += 1
    elif not math.isfinite(size):
        status = NOT_FINITE
    else:
        newest = stored % HISTORY
        for row in range(rows[0], rows[1], team):
            atom, side = row - 3 * owner, row - rows[1] + 3
            for column in range(TALLY_WIDTH if side < 0 else 0):
                tallies[atom, column] = found[atom, column]
            for axis in range(3):
                if side < 0:
                    gradient, base = -found[atom, FORCE + axis] * free[atom], positions[atom, axis]
                else:
                    gradient, base = (
                        strain_gradient[3 * side + axis] / scale,
                        boxes[owner, side, axis],
                    )
                vectors[row, newest, axis] = share * vectors[row, _STEP, axis]
                vectors[row, _CHANGES + newest, axis] = gradient - vectors[row, _GRADIENT, axis]
                vectors[row, _GRADIENT, axis], bases[row, axis] = gradient, base
        if evaluations > 0:
            curvature = _dot(item, team, vectors, rows, newest, _CHANGES + newest)
            change = _dot(item, team, vectors, rows, _CHANGES + newest, _CHANGES + newest)
            if curvature > 1e-3 * change * FIRST_SOFTNESS and refusals < _MOST_REFUSALS:
                rhos[newest], softness, stored = 1 / curvature, curvature / change, stored + 1
            else:  # the surface curves downwards, or is not smooth
                grown = 2 * softness if refusals == 0 else dl.cast(FIRST_SOFTNESS, own.dtype)
                softness, stored = min(grown, 1e3), 0
        _choose_step(item, team, vectors, rows, rhos, stored, softness, scale)
        slope, base_energy = _dot(item, team, vectors, rows, _GRADIENT, _STEP), energy
        share, refusals = dl.cast(1, own.dtype), 0
        status = CONVERGED if largest < fmax else RUNNING
    if status == RUNNING and evaluations >= steps:
        status = EXHAUSTED

    if team > 1:
        dl.barrier(item)
    if status == RUNNING:
        _move(vectors, bases, rows, share, scale, unit, owner, boxes, positions)
    else:
        for atom in range(first + member, end, team):
            owners[atom] = -1
    if member == 0:
        counts[owner, STATUS], counts[owner, EVALUATIONS] = status, evaluations + 1
        counts[owner, _STORED], counts[owner, _REFUSALS] = stored, refusals
        own[_ENERGY], own[_SHARE], own[_SLOPE], own[SOFTNESS] = base_energy, share, slope, softness
        for n in range(HISTORY):
            own[_RHO + n] = rhos[n]
