"""Random loops, branches and assignments under random stacks of transformations, against Python's
own loops on NumPy, and differences."""

import functools

import numpy as np

import dpkernels as dk
from tests.fuzz.budget import seeds
from tests.support import assert_close
from tests.transforms import plainly

SIDE = 3
# Each works on the square arrays a and b, of which it may write to a, and on a row's number i.
SIMPLE = [
    "{a} = dk.sin({a} + {b})",
    "{a} = {a} * 0.5 + {b}[{i}]",
    "{a} = dk.sin({a} @ {b}.T)",
    "{a}[{i}] = dk.cos({b}[{i} - 1])",
    "{a}[:, {i}] *= {b}[0]",
    "{a}[1:] += dk.sin({b}[:-1])",
    "{a}.T[::-2] -= {b}[1]",
    "{a}.reshape(-1)[1::3] = {b}[2] * 0.5",
    "{a}[{i} // 2 : {i} // 2 + 2, 1:] = {b}[:2, :2] * {b}[1:, 1:]",
    "{a} = dk.at({a})[ROWS].add(dk.sin({b}))",
    "{a} = dk.at({a})[ROWS, ROWS[::-1]].multiply(dk.cos({b}[0]))",
    "{a} = dk.at({a})[{b} > 0.2].set(0.5)",
    "new = dk.zeros((3, 3), 'f8'); new[:2] = {b}[1:]; {a} = {a} + new * new",
    "count[...] += 0.25; {a} = {a} * count",
]
# {body} works on p and q.
COMPOUND = [
    """
def body{n}(i{n}, state):
    p{n}, q{n} = state
{body}
    return q{n}, p{n}
{a} = sum(engine.fori_loop(0, 2, body{n}, ({a}, {b}))) * 0.5
""",
    """
def body{n}(p{n}, given):
    i{n}, q{n} = given[0], {b} * given[1]
{body}
    return p{n}, q{n}[0]
{a} = dk.add(*engine.scan({wrap}(body{n}), {a}, (dk.arange(3), {b}), reverse={flag})) * 0.5
""",
    """
def body{n}(p{n}, q{n}):
    i{n} = {i}
{body}
    return p{n} * q{n}
{a} = engine.cond({b}[0, 1] > {a}[2, 0], body{n}, lambda p, q: p - q, {a} + 0, {b} + 0)
""",
    """
def body{n}(p{n}, q{n}):
    i{n} = {i}
{body}
    return p{n}
{a} = engine.switch({i}, [dk.add, body{n}, {wrap}(body{n})], {a} + 0, {b} + 0)
""",
    """
def body{n}(p{n}, q{n}):
    i{n} = {i}
{body}
    return p{n} - q{n}
{a} = {wrap}(body{n})({a} + 0, {b} + 0)
""",
]
WHILE = """
def body{n}(state):
    (i{n}, p{n}), q{n} = state, {b} + 0
{body}
    return i{n} + 1, p{n}
{a} = engine.while_loop(lambda s: s[0] < 1 + dk.sum({b}[0, :2] > 0), body{n}, (0, {a}))[1]
"""


def block(rng, number, depth, kinds):
    """Statements on the variables of level `number`, which may read those of the outermost."""
    lines = []
    for _ in range(2):
        a, b = rng.permutation([f"p{number}", f"q{number}"])
        b = "x" if rng.random() < 0.2 else b
        fields = {"a": a, "b": b, "i": f"i{number}", "n": number + 1, "flag": rng.random() < 0.5}
        if depth and rng.random() < 0.7:
            inner = block(rng, number + 1, depth - 1, kinds)
            wrap = rng.choice(["engine.jit", "engine.checkpoint", ""])
            lines += rng.choice(kinds).format(body=inner, wrap=wrap, **fields).strip().splitlines()
        else:
            lines.append(rng.choice(SIMPLE).format(**fields))
    return "\n".join(f"    {line}" for line in lines)


def random_function(rng, kinds):
    source = f"""
def function(engine, x):
    p0, q0, i0, count = dk.sin(x), dk.cos(2 * x), 1, dk.ones((), 'f8')
{block(rng, 0, 2, kinds)}
    return dk.sin(p0 + q0) * count
"""
    exec(source, names := {"dk": dk, "ROWS": np.array([2, 0, 2])})
    print(source)
    return names["function"]


def by_jvp(engine, f, x):
    return engine.jvp(f, (x,), (dk.cos(x),))[1]


def by_grad(engine, f, x):
    return engine.grad(lambda y: dk.sum(dk.multiply(f(y), x)))(x)


def by_vmap(engine, f, x):
    return dk.mean(engine.vmap(f, 1)(dk.stack([x, dk.sin(3 * x)], 1)), 0)


def by_jit(engine, f, x):
    return engine.jit(f)(x)


def by_checkpoint(engine, f, x):
    return engine.checkpoint(f)(x)


@seeds(4)
def test_control_flow_and_writes_agree_with_pythons(seed):
    rng = np.random.default_rng(seed)
    for _ in range(2):
        has_while = rng.random() < 0.3
        both = random_function(rng, COMPOUND + [WHILE] * 3 * has_while)
        ways = [by_jvp, by_vmap, by_jit, by_checkpoint, *[by_grad] * 2 * (not has_while)]
        x, function = dk.asarray(rng.uniform(-1, 1, (SIDE, SIDE))), functools.partial(both, dk)
        assert_close(function(x), dk.asnumpy(both(plainly, x)), 1e-10)
        for _ in range(3):
            print(way := rng.choice(ways))
            wanted = dk.asnumpy(way(plainly, function, x))
            function = functools.partial(way, dk, function)
            assert_close(dk.add(function(x), 1), wanted + 1, 1e-5)
