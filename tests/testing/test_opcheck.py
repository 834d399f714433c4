import itertools

import numpy as np
import pytest

import dpkernels as dk
from dpkernels.runtime import arrays
from tests.samples import unique
from tests.support import runs_here

BUILT_IN = [*dk.ops.dk, *dk.ops.fbgemm]


@pytest.mark.parametrize("op", BUILT_IN, ids=lambda op: op.name)
def test_built_in_op(device, op):
    if not runs_here(op):
        pytest.skip("the device has no eig")
    # Elementwise ops differ only in their formula, which the CPU's tuning checks in full.
    formula_only = device.tuning == "gpu" and hasattr(op, "expression") and op is not dk.muladd
    dk.opcheck(op, checks=["reference"] if formula_only else None)


@dk.kernel
def square(item, x, shift, out):
    out[item.get_id(0)] = x[item.get_id(0) + shift] ** 2


def planted(mistake):
    calls = itertools.count()

    @dk.custom_op(unique())
    def op(x: dk.Array) -> dk.Array:
        out, count = dk.empty_like(x), x.size - (mistake == "unwritten")
        source = (
            arrays.view(x, x.shape, (0,)) if mistake == "views" and not x.flags.c_contiguous else x
        )
        dk.launch(square, count, source, int(mistake == "bounds"), out)
        if mistake == "mutation":
            dk.negative(x, out=x)
        if mistake == "empty" and not x.size:
            return dk.zeros(1)
        return dk.add(
            out, {"repeatability": 1e-5 * next(calls), "reference": 0.1}.get(mistake, 0.0)
        )

    op.register_reference(np.square)
    rules = {"gradient": lambda x: 2.02 * x, "second_gradient": lambda x: 2 * dk.stop_gradient(x)}
    op.register_vjp(
        lambda grad, out, x: (dk.multiply(grad, dk.copy(rules.get(mistake, lambda x: x + x)(x))),)
    )
    return op


@pytest.mark.parametrize(
    ("mistake", "where"),
    [
        ("bounds", r"(?s)index 40 .*test_opcheck.py.*x\[item.get_id\(0\) \+ shift\]"),
        ("mutation", "x, which is not declared"),
        ("repeatability", r"result 0 .* element \(\d+,\)"),
        ("unwritten", r"element \(39,\)"),
        ("reference", "the reference is"),
        ("views", "contiguous"),
        ("empty", r"shape \(1,\)"),
        ("gradient", "derivative with respect to x"),
        ("second_gradient", "second derivative with respect to x"),
    ],
)
def test_each_check_catches_its_mistake(device, rng, mistake, where):
    x = rng.standard_normal(40, "f4")
    given = dk.asarray(x)
    with pytest.raises(dk.OpCheckError, match=where) as caught:
        dk.opcheck(planted(mistake), given)
    assert caught.value.check == mistake
    np.testing.assert_array_equal(dk.asnumpy(given), x)


def test_a_sound_op_passes_with_or_without_a_reference(device, rng):
    op = planted(None)
    dk.opcheck(op, rng.standard_normal(40, "f4"))
    op.reference = None
    dk.opcheck(op, rng.standard_normal(40, "f4"))


@pytest.mark.parametrize("has_reference", [False, True])
def test_a_linear_op_passes_on_any_input(device, rng, has_reference):
    @dk.custom_op(unique())
    def difference(x: dk.Array, y: dk.Array) -> dk.Array:
        return dk.muladd(x, 0.3, dk.multiply(y, -0.3))

    difference.register_vjp(lambda grad, out, x, y: (grad * 0.3, grad * -0.3))
    if has_reference:
        difference.register_reference(lambda x, y: (0.3 * x - 0.3 * y).astype("f4"))
    for size in (1, 2, 50):
        for offset, spread in ((0, 0), (0, 1e-4), (0, 1), (0, 100), (1000, 1), (1000, 0)):
            x, y = offset + spread * rng.standard_normal((2, size), "f4")
            dk.opcheck(difference, x, y, checks=["gradient", "second_gradient"])
