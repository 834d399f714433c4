import importlib
import itertools
import math
import random

import numpy as np
import pytest

import dpkernels as dk
from dpkernels import language as dl
from dpkernels.dpex import kernel_api
from dpkernels.kernels import bounds
from tests.support import assert_equal, host_only

TABLE = np.arange(4)


def second(x):
    return x[1]


def twice(value):
    return 2 * value


def plain(item, x, n):
    x[item.get_id(0)] = math.sqrt(twice(n))


def guarded(item, x, n):
    i = item.get_id(0)
    if i >= len(x) - 1 or i < 1:
        return
    x[i] = x[i - 1] + x[i + 1]


def tiled(item, x, n):
    tile, lane = item.get_local_range(0), item.get_local_id(0)
    shared = dl.local_array(4, x.dtype)
    for start in range(0, n, tile):
        shared[lane] = x[start + lane] + TABLE[start % 4]


def carried(item, x, n):
    i = 0
    for _ in range(n):
        x[i] = 1
        i += 2


def by_data(item, x, n):
    x[int(x[0])] = 1


def through_an_alias(item, x, n):
    y = x
    y[n] = 1


def through_a_helper(item, x, n):
    x[0] = second(x)


def through_a_builtin(item, x, n):
    dl.atomic_add(x, n, 1.0)


def maybe_unassigned(item, x, n):
    if x[0] > 0:
        i = 0
    x[i] = 1


@pytest.mark.parametrize(
    ("function", "items", "n", "wanted"),
    [
        *[(plain, 8, 0, True), (plain, 12, 0, False), (guarded, 12, 0, True)],
        *[(tiled, 8, 8, True), (tiled, 8, 9, False), (carried, 8, 8, False)],
        *[(each, 8, 8, False) for each in (by_data, through_an_alias, through_a_helper)],
        *[(each, 8, 8, False) for each in (through_a_builtin, maybe_unassigned)],
    ],
)
def test_what_is_proven(function, items, n, wanted):
    capture, given = dk.kernel(function).captured(), {"x": dk.zeros(8), "n": n}
    assert bounds.stays_inside(capture, (items,), (4,), given) == wanted


@pytest.mark.parametrize("size", [3, 4])
def test_a_local_accessor_is_known_by_its_shape(size):
    given = {"x": kernel_api.LocalAccessor(size, "f4"), "n": 1}
    assert bounds.stays_inside(dk.kernel(plain).captured(), (4,), (4,), given) == (size == 4)


def random_kernel(rng):
    def number(depth=2):
        if not depth or rng.random() < 0.3:
            return rng.choice(["i", "j", "n", "len(x)", "x.shape[0]", "1", "2", "3"])
        form = rng.choice(["({} + {})", "({} - {})", "({} * {})", "min({}, {})", "max({}, {})"])
        form = rng.choice([form, form, "({} // 2)", "({} % 3)"])
        return form.format(number(depth - 1), number(depth - 1))

    def test():
        one = f"{rng.choice('ij')} {rng.choice(['<', '<=', '>', '>='])} {number(1)}"
        return one if rng.random() < 0.7 else f"{one} {rng.choice(['and', 'or'])} {test()}"

    def block(depth, inside):
        for _ in range(rng.randint(1, 2)):
            kind = rng.randrange(6 if depth else 3)
            if kind < 3:
                yield [f"x[{number()}] = 1", f"j = {number()}", f"j += {number(0)}"][kind]
            elif kind == 3:
                yield f"if {test()}:"
                yield "    " + rng.choice(["return", *["break", "continue"] * inside])
            else:
                loop = f"for j in range({number(0)}, {number(1)}, {rng.randint(1, 3)}):"
                for head in [[f"if {test()}:", "else:"], [loop]][kind - 4]:
                    yield head
                    yield from (f"    {line}" for line in block(depth - 1, inside or kind == 5))

    return ["i, j = item.get_id(0), 0", *block(2, False), f"x[{number()}] = 1"]


def test_a_proven_kernel_stays_inside_as_plain_python(tmp_path, monkeypatch):
    rng, proofs = random.Random(0), 0
    bodies = ["\n    ".join(random_kernel(rng)) for _ in range(300)]
    text = "".join(f"def k{n}(item, x, n):\n    {body}\n" for n, body in enumerate(bodies))
    (tmp_path / "random_kernels.py").write_text(text, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    module, arrays = importlib.import_module("random_kernels"), [dk.zeros(5), dk.zeros(12)]
    for number in range(len(bodies)):
        capture = dk.kernel(function := getattr(module, f"k{number}")).captured()
        for x, n, items in itertools.product(arrays, (0, 4), (1, 5)):
            if bounds.stays_inside(capture, (items,), None, {"x": x, "n": n}):
                proofs += 1
                for i in range(items):
                    function(type("Item", (), {"get_id": lambda _, i=i: i}), np.zeros(len(x)), n)
    assert proofs > 500


@host_only
def test_a_large_launch_drops_only_checks_that_cannot_fail():
    kernel, x = dk.kernel(plain), dk.zeros(2**18)
    dk.launch(kernel, len(x), x, 8)
    assert_equal(x, 4)
    assert [each.may_fail for each in kernel._loaded.values()] == [False]
    with pytest.raises(IndexError, match="index 262144 is out of bounds"):
        dk.launch(kernel, len(x) + 1, x, 8)
