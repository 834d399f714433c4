"""A step of velocity Verlet; with friction, of Leimkuhler and Matthews's BAOAB.

Each structure has a clock of its own. One whose edges are not all usable waits, with its atoms
moved and its momenta half a step behind, until the host has made room.
"""

import math

from dpkernels import language as dl
from dpkernels.atomistic.neighbours.selection import is_within
from dpkernels.atomistic.stepping.sites import FORCE, TALLY_WIDTH
from dpkernels.extending import Item, Memory, philox, serial_kernel

STEP, LEFT, WAITING, FAULT = range(4)  # a clock's columns
TOO_FAST, NOT_FINITE = 1, 2
LONGEST_MOVE = 1.0  # angstroms in one step, which no integration that means anything comes near


def _normals(atom: int, owner: int, step: int, seed: int, like: Memory) -> tuple:
    counter = dl.uint32(atom), dl.uint32(owner), dl.uint32(step), dl.uint32(step >> 32)
    a, b, c, d = philox(counter[0], counter[1], counter[2], counter[3], seed, seed >> 32)
    unit, turn = dl.cast(2.0**-32, like.dtype), dl.cast(2 * math.pi * 2.0**-32, like.dtype)
    first = math.sqrt(-2 * math.log(dl.cast(dl.int64(a) + 1, like.dtype) * unit))
    second = math.sqrt(-2 * math.log(dl.cast(dl.int64(b) + 1, like.dtype) * unit))
    angle, other = dl.cast(c, like.dtype) * turn, dl.cast(d, like.dtype) * turn
    return first * math.cos(angle), first * math.sin(angle), second * math.cos(other)


@serial_kernel
def kick_and_drift(
    item: Item, owners: Memory, firsts: Memory, masses: Memory, tallies: Memory, timestep: float,
    decay: float, warmth: float, seed: int, unit: float, clocks: Memory, momenta: Memory,
    positions: Memory,
) -> None:  # fmt: skip
    """A fixed atom has no mass. `warmth` is kT (1 - decay**2)."""
    atom = item.get_id(0)
    owner, mass, squares = owners[atom], masses[atom], dl.cast(0, masses.dtype)
    if not clocks[owner, LEFT] or clocks[owner, WAITING] or not mass > 0:
        return
    noise = _normals(atom - firsts[owner], owner, clocks[owner, STEP], seed, masses)
    for axis in dl.static_range(3):
        before = momenta[atom, axis] + timestep / 2 * tallies[atom, FORCE + axis]
        after = decay * before + math.sqrt(mass * warmth) * noise[axis]
        move = timestep / 2 * (before + after) / mass
        momenta[atom, axis] = after
        positions[atom, axis] += dl.cast(move / unit, positions.dtype)
        squares += move * move
    if not squares <= LONGEST_MOVE**2:
        clocks[owner, FAULT] = TOO_FAST


@serial_kernel
def finish_kick(
    item: Item, owners: Memory, masses: Memory, found: Memory, facts: Memory, limits: tuple,
    flag: Memory, timestep: float, clocks: Memory, momenta: Memory, tallies: Memory,
) -> None:  # fmt: skip
    atom = item.get_id(0)
    owner = owners[atom]
    if not clocks[owner, LEFT] or flag[0] or not is_within(facts, owner, limits):
        return
    for column in range(TALLY_WIDTH):
        tallies[atom, column] = found[atom, column]
        if not math.isfinite(found[atom, column]):
            clocks[owner, FAULT] = NOT_FINITE
    for axis in range(3 if masses[atom] > 0 else 0):
        momenta[atom, axis] += timestep / 2 * found[atom, FORCE + axis]


@serial_kernel
def tick(item: Item, facts: Memory, limits: tuple, flag: Memory, clocks: Memory) -> None:
    owner = item.get_id(0)
    if clocks[owner, FAULT]:
        clocks[owner, LEFT] = 0
    elif clocks[owner, LEFT]:
        done = not flag[0] and is_within(facts, owner, limits)
        clocks[owner, STEP] += done
        clocks[owner, LEFT] -= done
        clocks[owner, WAITING] = not done
