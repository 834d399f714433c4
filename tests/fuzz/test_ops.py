"""Every registered op on fresh samples: tracing changes no bit, and each of its rules is right."""

import numpy as np

import dpkernels as dk
from tests.fuzz.budget import seeds
from tests.support import runs_here
from tests.transforms.plainly import assert_trees_close

OPS = [*dk.ops.dk, *dk.ops.fbgemm]


def is_real(value):
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def reals_of(value):
    if isinstance(value, list):
        return [each for each in value if is_real(each)]
    return [value] if is_real(value) else []


def bytes_of(results):
    return [dk.asnumpy(each).tobytes() for each in results]


def called_with(op, arguments, reals):
    def filled(value):
        if isinstance(value, list):
            return [filled(each) for each in value]
        return next(given) if is_real(value) else value

    given = iter(reals)
    result = op(*map(filled, arguments))
    return [each for each in dk.tree_leaves(result) if each is not None]


def expect_same_gradient_when_compiled(function, reals):
    """A compiled pullback gets only the arrays that the op's rule has declared that it reads."""
    found = []
    for each in (function, dk.jit(function)):
        results, pullback = dk.vjp(each, *map(dk.asarray, reals))
        found.append(pullback([dk.cos(x) if x.dtype.kind == "f" else None for x in results]))
    assert_trees_close(*found, 2e-3)


@seeds(4)
def test_values_under_vjp_and_derivatives(device, seed):
    for op in OPS[seed % 4 :: 4]:
        if device.tuning == "gpu" and hasattr(op, "expression") and op is not dk.muladd:
            continue  # they differ only in their formula, which the CPU's tuning checks
        if not runs_here(op):
            continue
        cases = op.samples(seed=seed + 1)
        assert cases, f"{op.name} has no samples"
        for arguments in cases:
            reals = [each for value in arguments for each in reals_of(value)]
            if reals and not (op.mutates and not hasattr(op, "expression")):
                plain = called_with(op, arguments, reals)
                traced = dk.vjp(lambda *x, op=op, a=arguments: called_with(op, a, x), *reals)[0]
                assert bytes_of(traced) == bytes_of(plain), op
                if op.rules.vjp and not op.rules.returns_bfloat16 and not hasattr(op, "expression"):
                    expect_same_gradient_when_compiled(
                        lambda *x, op=op, a=arguments: called_with(op, a, x), reals
                    )
            checks = ["reference", "gradient", "second_gradient", "jvp", "batch"]
            dk.opcheck(op, *arguments, checks=checks)
