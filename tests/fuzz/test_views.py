"""Random views of one buffer as inputs and as `out=`, against NumPy on copies."""

import math

import numpy as np
import pytest

import dpkernels as dk
from dpkernels.runtime import arrays
from tests.fuzz.budget import seeds
from tests.support import assert_equal

LENGTH = 40_000


@dk.fuse
def both(a, b):
    return a - b, a * b


def geometry(rng, shape, broadcasts):
    """Strides and an offset that keep a view inside the buffer, and mostly near its start."""
    strides, step = [0] * len(shape), int(rng.choice([1, 1, 2, 3]))
    for axis in rng.permutation(len(shape)) if rng.random() < 0.6 else range(len(shape))[::-1]:
        if not (broadcasts and rng.random() < 0.15):
            strides[axis] = step * int(rng.choice([1, 1, -1]))
            step *= max(shape[axis], 1) + int(rng.choice([0, 0, 1]))
    lowest = sum(min(stride * (size - 1), 0) for stride, size in zip(strides, shape) if size)
    return tuple(shape), tuple(strides), int(rng.choice([0, 0, 1, 5, 64])) - lowest


def on_host(buffer, shape, strides, offset):
    return np.lib.stride_tricks.as_strided(buffer[offset:], shape, [4 * n for n in strides])


def random_shape(rng):
    while True:
        sizes = [0, 1, 2, 3, 7, 7, 7, 33, 33, 1100]
        shape = rng.choice(sizes, rng.integers(0, 5)).tolist()
        if math.prod(size + 1 for size in shape) * 3 < LENGTH - 64:
            return shape


@seeds(2)
def test_out_may_overlap_its_inputs_in_any_way(device, seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        host, shape = rng.integers(-9, 9, LENGTH).astype("f4"), random_shape(rng)
        buffer, several = dk.asarray(host), rng.random() < 0.3
        outs = [geometry(rng, shape, False) for _ in range(1 + several)]
        if several and rng.random() < 0.7:
            outs[1] = (*outs[0][:2], outs[0][2] + 1)
        inputs = [
            outs[0] if rng.random() < 0.2 else geometry(rng, shape[rng.integers(2) :], True)
            for _ in range(2)
        ]
        a, b = (on_host(host, *each).copy() for each in inputs)
        given, targets = (
            [arrays.view(buffer, *each) for each in group] for group in (inputs, outs)
        )
        wanted = [on_host(host, *each) for each in outs]
        if several and np.shares_memory(*wanted):
            with pytest.raises(ValueError, match="share memory"):
                both(*given, out=targets)
        elif several:
            both(*given, out=targets)
            wanted[0][...], wanted[1][...] = a - b, a * b
        else:
            assert dk.subtract(*given, out=targets[0]) is targets[0]
            wanted[0][...] = a - b
        np.testing.assert_array_equal(dk.asnumpy(buffer), host, f"{inputs} into {outs}")


@seeds(1)
def test_other_functions_read_any_view(device, seed):
    rng = np.random.default_rng(seed)
    host = rng.integers(-3, 4, LENGTH).astype("f4")
    buffer = dk.asarray(host)
    for _ in range(60):
        place = geometry(rng, random_shape(rng), True)
        x, wanted = arrays.view(buffer, *place), on_host(host, *place)
        assert_equal(x, wanted)
        assert_equal(dk.reshape(x, (x.size,)), wanted.ravel())
        if x.ndim:
            axis = int(rng.integers(x.ndim))
            ids = rng.integers(max(x.shape[axis], 1), size=3 * bool(x.shape[axis]))
            assert_equal(dk.sum(x, axis), wanted.sum(axis))
            assert_equal(dk.take(x, ids, axis), wanted.take(ids, axis))
            assert_equal(dk.concatenate([x, x], axis), np.concatenate([wanted, wanted], axis))
        if x.ndim > 1 and x.shape[-2] < 100:
            order = [*range(x.ndim - 2), -1, -2]
            assert_equal(dk.matmul(x, dk.transpose(x, order)), wanted @ wanted.transpose(order))
