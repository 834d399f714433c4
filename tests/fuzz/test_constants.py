"""Random kernels that mix constants with run-time values, against the same text run by Python.

The compiler follows constants through assignments, branches and loops. A variable that it wrongly
takes for constant would give a wrong result without a word.
"""

import types

import numpy as np

import dpkernels as dk
from tests.fuzz.budget import seeds
from tests.fuzz.sources import kernel_of

VARIABLES = ["a", "b", "c"]
ITEMS, MODULUS = 24, 101


def term(rng, names):
    first, second = rng.choice([*names, "2", "5", "(-3)"], 2)
    forms = ["{0}", "{0} + {1}", "{0} - {1}", "{0} * {1}", "{0} // 3", "{0} % 4", "max({0}, {1})"]
    forms += ["min({0}, {1})", "table[{0} % 3]", "({0} if {0} > {1} else {1} + 1)", "{0} & {1}"]
    return rng.choice([*forms, "helper({0}, n)", "({0} or {1})"]).format(first, second)


def condition(rng, names):
    compared = f"{term(rng, names)} {rng.choice(['<', '==', '>='])} {term(rng, names)}"
    return rng.choice(["{0}", "{0}", "flag", "not flag and {0}", "{0} or flag"]).format(compared)


def block(rng, names, depth, may_leave=False):
    def inner(more=(), may_leave=may_leave):
        return [f"    {line}" for line in block(rng, [*names, *more], depth - 1, may_leave)]

    lines = []
    for _ in range(rng.integers(1, 4)):
        kind, (one, other) = rng.integers(10 if depth else 5), rng.permutation(VARIABLES)[:2]
        value, index = f"({term(rng, names)}) % {MODULUS}", f"k{depth}"
        if kind == 0 and may_leave:
            lines += [f"if {condition(rng, names)}:", f"    {rng.choice(['break', 'continue'])}"]
        elif kind < 3:
            lines.append(f"{one} {rng.choice(['=', '=', '+='])} {value}")
        elif kind == 3:
            lines.append(f"{one}, {other} = {other}, {value}")
        elif kind == 4:
            lines.append(f"trace = (31 * trace + {term(rng, names)}) % 1000003")
        elif kind < 7:
            lines += [f"if {condition(rng, names)}:", *inner()]
            lines += ["else:", *inner()] if kind == 6 else []
        elif kind == 7:
            steps = rng.choice(["n", "0", "2, -1, -2", "1, n"])
            lines += [f"for {index} in dl.static_range({steps}):", *inner([index], False)]
        elif kind == 8:
            lines += [f"for {index} in range({rng.choice(['n', 'i % 3'])}):", *inner([index], True)]
        else:
            lines += [f"{index} = 0", f"while {index} < n:", f"    {index} += 1"]
            lines += inner([index], True)
    return lines


@seeds(4)
def test_folding_and_unrolling_change_no_result(device, seed, tmp_path):
    rng = np.random.default_rng(seed)
    body = ["i, trace = item.get_id(0), 0", "a = n", "b, c = 1, table[1]"]
    for _ in range(3):
        body += block(rng, [*VARIABLES, *VARIABLES, "n", "i"], 2)
    lines = [
        "def helper(x, times: dl.constexpr):",
        "    for step in dl.static_range(times):",
        "        x = x + step",
        "    return x",
        "def body(item, out, n: dl.constexpr, flag: dl.constexpr, table: dl.constexpr):",
        *(f"    {line}" for line in body),
        *(f"    out[i, {at}] = {name}" for at, name in enumerate([*VARIABLES, "trace"])),
    ]
    kernel = kernel_of(["from dpkernels import language as dl", *lines], tmp_path / "body.py")
    scope = {"dl": types.SimpleNamespace(constexpr=None, static_range=range)}
    exec("\n".join(lines), scope)
    for constants in [(seed % 2, True, (4, 0, -7)), (3, False, (1, 9, 2))]:
        out, wanted = dk.zeros((ITEMS, 4), "int64"), np.zeros((ITEMS, 4), "int64")
        dk.launch(kernel, ITEMS, out, *constants)
        for i in range(ITEMS):
            scope["body"](types.SimpleNamespace(get_id=lambda axis, i=i: i), wanted, *constants)
        assert dk.asnumpy(out).tolist() == wanted.tolist(), "\n".join([str(constants), *lines])
