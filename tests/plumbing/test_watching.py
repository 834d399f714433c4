"""What a fused or compiled function reads besides its arguments."""

import dataclasses
import functools
import itertools
import random
import time
import types

import numpy as np
import pytest

import dpkernels as dk
from dpkernels.kernels.store import lookup
from tests.support import assert_close, assert_equal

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


class Derived(Holder):
    def __call__(self, x):
        return super().scale(x)


def changeable():
    """Functions that multiply by 2, each with the change that makes that 3."""
    holder, listed, table, array, cell = Holder(), [2.0], {"k": [2.0]}, np.full(2, 2, "f4"), 2.0
    nested, inner = types.SimpleNamespace(holder=Holder()), dk.fuse(amplified)

    derived = Derived()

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
        "super": (derived, lambda p: p.setattr(derived, "own", 3.0)),
        "loop": (lambda x: sum(x * each.own for each in [holder]), own),
        "partial": (functools.partial(Holder.scale, holder), own),
        "list": (lambda x: x * listed[0], lambda p: listed.insert(0, 3.0)),
        "dict": (lambda x: x * table["k"][0], lambda p: table["k"].insert(0, 3.0)),
        "array": (lambda x: x * array[1], lambda p: array.fill(3)),
    }


both = pytest.mark.parametrize("compiled", [dk.fuse, dk.jit])


@both
@pytest.mark.parametrize("name", changeable())
def test_no_stale_value_is_served_and_no_fresh_one_traced_again(monkeypatch, name, compiled):
    (function, change), traces = changeable()[name], []
    run, x = compiled(lambda x: traces.append(1) or function(x)), dk.asarray(np.ones(1, "f4"))
    assert_equal([dk.asnumpy(run(x)) for _ in range(2)], [[2], [2]])
    change(monkeypatch)
    assert_equal([dk.asnumpy(run(x)) for _ in range(2)], [[3], [3]])
    assert len(traces) == 2


class Trainer:
    def __init__(self):
        self.layers, self.training, self.losses, self.steps = [Holder(), Holder()], True, [], 0
        self.bias, self.data = dk.zeros(1), np.zeros(5)

    def forward(self, x):
        assert x.ndim == 1
        for layer in self.layers:
            x = layer.scale(x)
        return x * (len(self.data) if self.training else 1) + self.bias


def test_a_model_is_traced_again_for_what_it_reads_and_for_nothing_else(device):
    model, x, traces = Trainer(), dk.ones(1), []
    runs = [dk.jit(model.forward), functools.partial(dk.jit(Trainer.forward, 0), model)]
    runs.append(dk.jit(lambda x: traces.append(1) or model.forward(x)))
    for change in [
        lambda: None,
        lambda: (model.losses.append(1.0), setattr(model, "steps", 5), model.data.fill(1)),
        lambda: setattr(model, "training", False),
        lambda: setattr(model, "training", True),
        lambda: setattr(model.layers[1], "own", 5.0),
        lambda: setattr(model, "bias", dk.ones(1)),
        lambda: model.layers.pop(),
    ]:
        change()
        for run in runs:
            assert_equal(run(x), dk.asnumpy(model.forward(x)))
    assert len(traces) == 5


@dataclasses.dataclass(frozen=True)
class Config:
    gain: object
    note: float = dataclasses.field(default=0, compare=False)


def test_equal_static_values_that_differ_have_programs_of_their_own(device):
    x = dk.asarray(np.array([200], "u1"))
    scaled = dk.jit(lambda x, config: x * max(config.gain) + config.note, static_argnums=1)
    for kind in (tuple, frozenset):
        configs = [Config(kind([2])), Config(kind([2.0])), Config(kind([2]), 1)]
        assert [dk.asnumpy(scaled(x, each))[0] for each in configs] == [144, 400, 145]


def test_an_ops_body_and_rule_are_watched(device):
    gains = {"body": 2.0, "rule": 2.0}

    @dk.custom_op("test_watching::scaled")
    def scaled(x: dk.Array) -> dk.Array:
        return dk.multiply(x, gains["body"])

    scaled.register_vjp(lambda grad, out, x: (grad * gains["rule"],))
    step = dk.jit(dk.value_and_grad(lambda x: dk.sum(dk.ops.test_watching.scaled(x))))
    for name, wanted in [("none", [2, 2]), ("body", [3, 2]), ("rule", [3, 3])]:
        gains[name] = 3.0
        assert [dk.asnumpy(each).item() for each in step(dk.ones(1))] == wanted


def test_new_closed_over_numbers_and_schedules_compile_nothing(device, monkeypatch):
    def run(rate, steps):
        schedule = dk.optim.cosine_decay_schedule(rate, steps, alpha=rate)
        fused = dk.fuse(lambda x: 0.5 * x * rate + steps)
        assert_close(schedule(dk.zeros((), "i4")), np.float32(rate))
        assert_close(fused(dk.ones(1)), [0.5 * rate + steps])

    run(0.3, 100)
    monkeypatch.setattr(lookup, "obtain", lambda name, *given: pytest.fail(f"{name} is new"))
    for steps in range(5, 25):
        run(0.011 * steps, steps)


@both
@pytest.mark.filterwarnings("ignore:dk.jit keeps tracing")
def test_draws_and_clocks_are_new_at_each_call(compiled):
    rng, ticks = np.random.default_rng(0), itertools.count()
    sources = [rng.random, np.random.rand, random.random, time.perf_counter, ticks.__next__]
    sources += [lambda: np.random.default_rng().random(), lambda: next(ticks)]
    for source in sources:
        run = compiled(lambda x, source=source: x * source())
        assert len({dk.asnumpy(run(dk.ones(1, "f8")))[0] for _ in range(3)}) == 3


@both
def test_state_that_the_function_itself_changes(compiled):
    x, calls, generator = dk.asarray(np.ones(1, "f4")), 1.0, random.Random(0)

    @compiled
    def counting(x):
        nonlocal calls
        calls += 1
        return x * calls

    assert [dk.asnumpy(counting(x))[0] for _ in range(2)] == [2, 3]
    drawing = compiled(lambda x: x * generator.choice([2.0, 3.0]))
    assert {dk.asnumpy(drawing(x))[0] for _ in range(8)} == {2, 3}
