"""Random scalar kernel bodies over mixed types, against the same text run by Python."""

import math

import numpy as np

import dpkernels as dk
from tests.fuzz.budget import seeds
from tests.fuzz.sources import kernel_of

INTEGERS = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "?"]
NAMES = {f"v{n}": np.dtype(code) for n, code in enumerate([*INTEGERS, "u8", "i8", "f4", "f8"])}
LITERALS = [0, 1, 2, 3, 7, -1, -5, 31, 63, 64, 1000, 2**32, 2**53 + 1, 2**63 + 5]
ARITHMETIC = ["+", "-", "*", "//", "%"]
BITS = ["&", "|", "^", "<<", ">>"]
COMPARISONS = ["<", "<=", "==", "!=", ">", ">="]
SAMPLES, STATEMENTS = 512, 24


class Undefined(Exception):
    """The language promises nothing here: an overflow, or an error in Python."""


class Node:
    """Source text, and a function that finds its value while watching for overflow."""

    def __init__(self, template, *operands, real=False):
        self.template, self.operands = template, operands
        self.text = template.format(*(f"({each.text})" for each in operands))
        self.real = real or any(each.real for each in operands)
        self.code = compile(template.format(*"abc"), "<node>", "eval")

    def value(self, scope):
        """Returns the value, and whether a uint64 took part, and whether a signed integer did."""
        if not self.operands:
            value = eval(self.code, scope)
            dtype = NAMES.get(self.text)
            if dtype is None:
                return value, value >= 2**63, value < 2**63
            return value, dtype == "u8", dtype.kind == "i"
        values, wide, signed = zip(*(each.value(scope) for each in self.operands))
        if any(sign in self.template for sign in ("**", "<<")) and abs(values[1]) > 70:
            raise Undefined
        try:
            value = eval(self.code, {"math": math, **dict(zip("abc", values))})
        except (ArithmeticError, ValueError, TypeError):
            raise Undefined from None
        if self.template.startswith("-") and ((wide[0] and values[0]) or values[0] == -(2**63)):
            raise Undefined  # these negatives wrap, as in NumPy
        if isinstance(value, int):
            direct = self.template[4:6].strip() in ARITHMETIC and all(
                each.text in NAMES for each in self.operands
            )
            low, high = -(2**63), 2**63
            if direct and any(wide) and any(signed):
                low, high = -(2**64) + 1, 2**64
            elif any(wide):
                low, high = (
                    0,
                    2**64
                    if self.template.startswith(("max", "min", "{0} >>")) and wide[0]
                    else high,
                )
            if not low <= value < high:
                raise Undefined
        return value, any(wide), any(signed)


def integer(rng, depth):
    if depth == 0 or rng.random() < 0.15:
        if rng.random() < 0.25:
            return Node(str(LITERALS[rng.integers(len(LITERALS))]))
        return Node(f"v{rng.integers(len(INTEGERS) + 2)}")
    a, b = Node(f"v{rng.integers(len(INTEGERS) + 2)}"), integer(rng, depth - 1)
    a = integer(rng, depth - 1) if depth > 1 and rng.random() < 0.5 else a
    if a.text not in NAMES and not a.operands:
        a = Node("v6")
    kind = rng.random()
    if kind < 0.45:
        return Node(f"{{0}} {rng.choice(ARITHMETIC)} {{1}}", a, b)
    if kind < 0.65:
        return Node(f"{{0}} {rng.choice(BITS)} {{1}}", a, b)
    if kind < 0.8:
        return Node(f"{{0}} {rng.choice(COMPARISONS)} {{1}}", a, b)
    template = rng.choice(
        ["max({0}, {1})", "min({0}, {1})", "{0} if {0} > {1} else {1}", "-{0} + {1} * 0",
         "abs({0} + 0 * {1})", "divmod({0}, {1})[1]", "(not {0}) + {1}", "{0} or {1}"]
    )  # fmt: skip
    return Node(str(template), a, b)


def statement(rng):
    whole, kind = integer(rng, rng.integers(1, 4)), rng.random()
    if kind < 0.6:
        return whole
    if kind < 0.75:
        power = Node("{0} ** {1}", Node(f"v{rng.integers(8)}"), integer(rng, 1), real=True)
        return Node(str(rng.choice(["{0} + {1}", "{0} * {1}", "{0} < {1}"])), power, Node("2"))
    real = Node(f"v{len(NAMES) - 1}", real=True)
    template = rng.choice(
        ["{0} * {1}", "{1} / {0}", "{0} / {1}", "max({0}, {1})", "{0} ** 2 * {1}"]
    )
    return Node(str(template), real, whole)


def samples(rng, dtype):
    if dtype.kind == "b":
        return rng.random(SAMPLES) < 0.5
    if dtype.kind == "f":
        return (rng.standard_normal(SAMPLES) * 10.0 ** rng.integers(-3, 4, SAMPLES)).astype(dtype)
    limits = np.iinfo(dtype)
    special = [limits.min, limits.max, limits.max - 1, limits.max // 2 + 6, 0, 1, 39, 64, 65]
    choices = [
        rng.choice(np.array(special, dtype), SAMPLES),
        rng.integers(limits.min, limits.max, SAMPLES, dtype),
        rng.integers(max(limits.min, -9), 10, SAMPLES, dtype),
    ]
    return np.choose(rng.choice(3, SAMPLES, p=[0.25, 0.15, 0.6]), choices)


def lines_of(statements):
    lines = [
        "import math",
        f"def body(item, bits, reals, {', '.join(f'{name}s' for name in NAMES)}):",
        "    at = item.get_id(0)",
        *(f"    {name} = {name}s[at]" for name in NAMES),
    ]
    for number, node in enumerate(statements):
        lines += [f"    found{number} = {node.text}", f"    reals[{number}, at] = found{number}"]
        lines += [f"    bits[{number}, at] = found{number}"]
    return lines


@seeds(3)
def test_a_kernel_computes_what_python_does(device, seed, tmp_path):
    rng = np.random.default_rng(seed)
    statements = [statement(rng) for _ in range(STATEMENTS)]
    inputs = [samples(rng, dtype) for dtype in NAMES.values()]
    outputs = [dk.zeros((STATEMENTS, SAMPLES), dtype) for dtype in ("u8", "f8")]
    kernel = kernel_of(lines_of(statements), tmp_path / "body.py")
    dk.launch(kernel, SAMPLES, *outputs, *map(dk.asarray, inputs))
    (bits, reals), compared = (dk.asnumpy(each).tolist() for each in outputs), 0
    for at, row in enumerate(zip(*(each.tolist() for each in inputs))):
        scope = dict(zip(NAMES, row))
        for number, node in enumerate(statements):
            try:
                wanted = node.value(dict(scope))[0]
            except Undefined:
                continue
            compared += 1
            right = math.isclose(reals[number][at], wanted, rel_tol=1e-12)
            if isinstance(wanted, int) and not node.template.startswith("max") * node.real:
                right = right and bits[number][at] == wanted % 2**64
            assert right, f"{node.text} is {reals[number][at]}, not {wanted}, for {scope}"
    assert compared > STATEMENTS * SAMPLES // 3


def random_guard(rng):
    term = "i"
    for _ in range(rng.integers(3)):
        other = rng.choice(["n", "m", "1", "3"])
        forms = ["{1} - {0}", "{0} - {1}", "{0} + {1}", "{0} * {1}", "{0} >> 1", "-{0}", "{0} // 4"]
        term = rng.choice([*forms, "min({0}, {1})", "max({0}, {1})"]).format(f"({term})", other)
    sides = rng.permutation([term, rng.choice(["n", "m", "0", "5"])])
    return f"{sides[0]} {rng.choice(COMPARISONS)} {sides[1]}"


@seeds(4)
def test_a_guard_admits_exactly_its_work_items(device, seed, tmp_path):
    """The CPU's driver makes loop bounds of such guards. The first four once came out wrong."""
    known = ["n - i > m", "n - i <= 3", "i == m", "((i + 128) & 255) - 128 < m"]
    guard = known[seed] if seed < len(known) else random_guard(np.random.default_rng(seed))
    lines = ["def body(item, n, m, out):", "    i = item.get_id(0)", f"    if {guard}:"]
    kernel = kernel_of([*lines, "        out[i + 1000] = 1"], tmp_path / "body.py")
    for n, m in [(50, 7), (700, 3), (5, 90), (-4, 2), (30, -5)]:
        out = dk.zeros(2600)
        dk.launch(kernel, 600, n, m, out)
        wanted = [1000 + i for i in range(600) if eval(guard, {"i": i, "n": n, "m": m})]
        assert np.flatnonzero(dk.asnumpy(out)).tolist() == wanted, (guard, n, m)
