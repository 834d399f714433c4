"""Random Python around the ops: aliases, containers, closures that change, and NumPy arguments.
Under a transformation it gives the plain function's result and leaves its state, or is refused."""

import collections
import dataclasses
import types

import numpy as np
import pytest

import dpkernels as dk
from tests.fuzz.budget import seeds

# {n} is a new name, and {a} and {b} are vectors that exist.
NEW = [
    "{n} = {a}",
    "{n} = {a}[::-1]",
    "{n} = dk.zeros(3)",
    "{n} = dk.multiply({a}, {b})",
    "{n} = dk.sin({a})",
    "{n} = {a} * state.rate",
    "{n} = {a} * rate()",
    "{n} = {a} * 2.0 if state.training else {a} - 1.0",
    "{n} = dk.multiply({a}, table)",
    "{n} = {a} * config.gain",
    "{n} = dk.add({a}, box['w'])",
    "{n} = {a} * box['layer'].extra",
    "{n} = {a} * k",
    "{n} = {a} * (2.0 if isinstance(k, float) else 3.0)",
    "{n} = {a} * float(len(f'layer{{k}}'))",
    "{n} = {a} * (2.0 if flag is True else 3.0)",
    "{n} = [{a}, {b}][len(state.history) % 2]",
    "total = {a}[0]; total += {a}[1]; {n} = dk.multiply({b}, total)",
]
CHANGES = [
    "{a} += 1.0",
    "{a} += {b}",
    "{a} *= 0.5",
    "{a}[1] = 2.0",
    "dk.add({a}, 1.0, out={a})",
    "for part in [{a}, dk.zeros(3)]: part += {b}",
    "box['w'] = {a} * 2.0",
    "box['w'] += 1.0",
    "{a} = {a} * {{2: 20.0}}.get(k, 1.0)",
]
BETWEEN_CALLS = [
    "pass",
    "state.rate += 0.5",
    "state.training = not state.training",
    "state.history.append(0)",
    "table[0] += 1",
    "held += 1",
    "held = held * 2",
    "config.gain += 1",
    "step += 1",
    "k = 2 if isinstance(k, float) else 2.5",
    "k = k * 10",
    "flag = not flag",
]
REFUSALS = (TypeError, RuntimeError, ValueError)


@dataclasses.dataclass
class Layer:
    weight: object


class Config:
    gain = 2.0


def random_source(rng):
    names, lines = ["x", "x", "other", "held"], []
    for number in range(rng.integers(2, 6)):
        a, b = rng.choice(names[-3:] if rng.random() < 0.6 else names, 2)
        is_new = rng.random() < 0.65
        lines.append(rng.choice(NEW if is_new else CHANGES).format(n=f"v{number}", a=a, b=b))
        names += [f"v{number}"] * is_new
    result = f"return dk.add(dk.sum(dk.multiply({names[-1]}, x)), dk.sum({rng.choice(names)}))"
    body = "".join(f"    {line}\n" for line in ["held = globals_held()", *lines, result])
    helpers = "def rate():\n    return 1 / step\ndef globals_held():\n    return held\n"
    return f"{helpers}def f(x, other, box, k, flag, config):\n{body}"


def new_world(source, on_host, aliased):
    place = np.array if on_host else dk.asarray
    world = {"dk": dk, "k": 2, "flag": True, "step": 1, "config": Config()}
    world["state"] = types.SimpleNamespace(rate=0.5, training=True, history=[])
    world["table"], world["held"] = np.array([1.0, -2, 3]), dk.asarray([0.5, 1.5, -1])
    world["x"], layer = place([0.3, -0.7, 1.1]), Layer(place([1.0]))
    world["other"], layer.extra = world["x"] if aliased else place([2.0, 1, -1]), 1.5
    world["box"] = {"w": place([0.1, 0.2, 0.3]), "layer": layer}
    exec(source, world)
    return world


def arguments(world):
    return [world[name] for name in ("x", "other", "box", "k", "flag", "config")]


def state_of(world):
    found = (world["x"], world["other"], world["box"]["w"], world["held"], world["table"])
    return np.array([dk.asnumpy(each) for each in found])


def with_jvp(f):
    return lambda x, *rest: dk.jvp(lambda x: f(x, *rest), (x,), (np.array([1.0, 2, 3]),))


def with_grad(f):
    def call(*given):
        value, gradient = dk.value_and_grad(f)(*given)
        return value, dk.asnumpy(gradient) @ [1, 2, 3]

    return call


def with_vmap(f):
    return lambda x, *rest: (dk.vmap(lambda x: f(x, *rest))(x[None])[0], None)


def with_jit(f):
    compiled = dk.jit(f, static_argnames="config")
    return lambda *given: (compiled(*given), None)


def slope(make, history):
    """Along x alone, after the same calls and changes."""
    values = []
    for distance in (1e-6, -1e-6):
        world = make()
        for change in history:
            world["f"](*arguments(world))
            exec(change, world)
        x, *rest = arguments(world)
        values.append(float(world["f"](moved(x, distance), *rest)))
    return (values[0] - values[1]) / 2e-6


def moved(x, distance):
    return dk.add(x, np.array([1.0, 2, 3]) * distance)


def outcome(rng, transformed):
    source, on_host = random_source(rng), rng.random() < 0.4
    aliased = transformed is with_jit and rng.random() < 0.3
    make = lambda: new_world(source, on_host, aliased)  # noqa: E731
    plain, world, history = make(), make(), []
    call = transformed(world["f"])
    for change in rng.choice(BETWEEN_CALLS, 4 if transformed is with_jit else 2):
        try:
            wanted = float(plain["f"](*arguments(plain)))
        except REFUSALS:
            return "invalid"
        try:
            value, derivative = call(*arguments(world))
            state = state_of(world)  # a traced value that was stored is refused here
        except REFUSALS:
            return "refused"
        story = f"{source}on the host: {on_host}; aliased: {aliased}; after {history}"
        assert float(value) == pytest.approx(wanted, 1e-9, 1e-9), story
        np.testing.assert_allclose(state, state_of(plain), 1e-9, 1e-9, err_msg=story)
        if derivative is not None:
            room = 1e-6 * (1 + abs(wanted))
            assert float(derivative) == pytest.approx(slope(make, history), 1e-5, room), story
        history.append(change)
        for each in (plain, world):
            exec(change, each)
    return "same"


@pytest.mark.filterwarnings("ignore:dk.jit keeps tracing")
@pytest.mark.parametrize("transformed", [with_jit, with_grad, with_jvp, with_vmap])
@seeds(1)
def test_python_means_what_it_does_plainly(seed, transformed):
    rng = np.random.default_rng(seed)
    outcomes = collections.Counter(outcome(rng, transformed) for _ in range(30))
    assert outcomes["same"] >= 8, outcomes
