import random
import types

import numpy as np
import pytest

import dpkernels as dk
from tests.support import assert_equal

GAIN = 2.0


def amplified(x):
    return x * GAIN


def test_a_fused_function_is_traced_once_for_each_signature(device):
    log, counts, calls = [], {"n": 0}, 0

    @dk.fuse
    def leaky(x, slope, flipped=False):
        nonlocal calls
        calls += 1
        counts["n"] += 1
        log.append(flipped)
        return np.where(x > 0, amplified(x), slope * x) * (-1 if flipped else 1)

    for size in (1, 2, 3):
        x = dk.asarray(np.full(size, -2, "f4"))
        assert_equal(leaky(x, size / 2), [-size] * size)
        assert_equal(leaky(x, size / 2, True), [size] * size)
    assert (log, counts["n"], calls) == ([False, True], 2, 2)


class Holder:
    shared = 2.0

    def __init__(self):
        self.own = 2.0

    @property
    def doubled(self):
        return self.own

    def scale(self, x):
        return x * self.own


def changeable():
    """Functions that multiply by 2, each with the change that makes that 3."""
    holder, listed, table, array, cell = Holder(), [2.0], {"k": [2.0]}, np.full(2, 2, "f4"), 2.0
    nested, inner = types.SimpleNamespace(holder=Holder()), dk.fuse(amplified)

    def rebind(_):
        nonlocal cell
        cell = 3.0

    def with_default(x, k=2.0):
        return x * k

    def own(patch):
        patch.setattr(holder, "own", 3.0)

    def gain(patch):
        patch.setitem(globals(), "GAIN", 3.0)

    return {
        "global": (lambda x: x * GAIN, gain),
        "helper's global": (lambda x: amplified(x), gain),
        "fused helper": (lambda x: inner(x), gain),
        "comprehension": (lambda x: sum([x * GAIN for _ in range(1)]), gain),
        "helper": (
            lambda x: amplified(x),
            lambda p: p.setitem(globals(), "amplified", lambda x: x * 3.0),
        ),
        "cell": (lambda x: x * cell, rebind),
        "default": (with_default, lambda p: p.setattr(with_default, "__defaults__", (3.0,))),
        "attribute": (lambda x: x * holder.own, own),
        "property": (lambda x: x * holder.doubled, own),
        "method": (lambda x: holder.scale(x), own),
        "bound method": (holder.scale, own),
        "getattr": (lambda x: x * getattr(holder, "own"), own),  # noqa: B009
        "class": (lambda x: x * holder.shared, lambda p: p.setattr(Holder, "shared", 3.0)),
        "chain": (lambda x: x * nested.holder.own, lambda p: p.setattr(nested.holder, "own", 3.0)),
        "list": (lambda x: x * listed[0], lambda p: listed.insert(0, 3.0)),
        "dict": (lambda x: x * table["k"][0], lambda p: table["k"].insert(0, 3.0)),
        "array": (lambda x: x * array[1], lambda p: array.fill(3)),
    }


@pytest.mark.parametrize("name", changeable())
def test_no_stale_value_is_served(monkeypatch, name):
    function, change = changeable()[name]
    fused, x = dk.fuse(function), dk.asarray(np.ones(1, "f4"))
    assert_equal([dk.asnumpy(fused(x)) for _ in range(2)], [[2], [2]])
    change(monkeypatch)
    assert_equal(fused(x), [3])


def test_state_that_the_function_itself_changes():
    x, calls, generator = dk.asarray(np.ones(1, "f4")), 1.0, random.Random(0)

    @dk.fuse
    def counting(x):
        nonlocal calls
        calls += 1
        return x * calls

    assert [dk.asnumpy(counting(x))[0] for _ in range(2)] == [2, 3]
    drawing = dk.fuse(lambda x: x * generator.choice([2.0, 3.0]))
    assert {dk.asnumpy(drawing(x))[0] for _ in range(8)} == {2, 3}
