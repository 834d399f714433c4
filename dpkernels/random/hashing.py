"""Helpers for kernels that draw from a number of their own, without a key."""

import math

import numpy as np

from dpkernels import language as dl
from dpkernels.language.types import Lanes

GOLDEN, _MIX_A, _MIX_B = map(
    np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


def mixed(state: Lanes) -> Lanes:
    """SplitMix64's output function."""
    state = (state ^ state >> dl.uint64(30)) * _MIX_A
    state = (state ^ state >> dl.uint64(27)) * _MIX_B
    return state ^ state >> dl.uint64(31)


def to_a_neighbouring_half(x: Lanes, state: Lanes) -> Lanes:
    """One of the two float16 around x, with chances that make its mean x."""
    bits = dl.cast(mixed(state) >> dl.uint64(40), dl.int32)
    draw = dl.cast(bits, dl.float32) * dl.float32(2**-24)
    power = dl.bitcast(dl.cast(dl.bitcast(x, dl.int32) & 0x7F800000, dl.int32), dl.float32)
    gap = min(max(power * dl.float32(2**-10), dl.float32(2**-24)), dl.float32(32))
    below = math.floor(x / gap)
    return dl.where(draw < x / gap - below, below + dl.float32(1), below) * gap
