"""A user's op under jvp and vmap, with as few rules as it may have, and with all of them."""

import numpy as np
import pytest

import dpkernels as dk
from tests.support import assert_close, assert_equal
from tests.transforms import plainly
from tests.transforms.plainly import assert_trees_close
from tests.transforms.users_ops import (
    COMPLETE,
    GRADIENTS,
    OPS,
    new_op,
    tangent,
)


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda a, b: dk.jvp(f, (a[0], b[0]), (b[1], a[1])),
        lambda f: lambda a, b: dk.jit(dk.jacfwd(f))(a[0], b[0]),
        lambda f: lambda a, b: dk.jacrev(f, (0, 1))(a[0], b[0]),
        lambda f: dk.vmap(dk.vmap(f, (None, 0)), (1, None), 2),
        lambda f: lambda a, b: dk.vmap(f)(a[:0], b[:0]),
        lambda f: dk.jit(dk.vmap(dk.grad(lambda a, b: dk.sum(dk.checkpoint(f)(a, b) ** 2)))),
        lambda f: dk.grad(lambda a, b: dk.sum(dk.vmap(f)(a, b) ** 2)),
    ],
)
def test_a_gradient_rule_is_enough(rng, name, transform):
    a, b = rng.standard_normal((2, 3, 3))
    assert_trees_close(transform(OPS[name])(a, b), transform(lambda a, b: a * b * 2)(a, b), 1e-12)


def test_a_hessian_through_a_gradient_rule(rng):
    x = rng.standard_normal(3)
    assert_close(dk.hessian(lambda x: dk.sum(OPS["ops"](x, x * x)))(x), np.diag(12 * x), 1e-12)


def test_a_batch_rule_saves_the_loop():
    def launches(op):
        with dk.profile() as profile:
            dk.vmap(op)(dk.zeros((5, 3)), dk.zeros((5, 3)))
        return sum(event.name == "scaled_product" for event in profile.events)

    assert (launches(OPS["ops"]), launches(COMPLETE)) == (5, 1)


def test_lists_several_results_and_writes_in_a_loop(rng):
    @dk.custom_op("rules::summary")
    def summary(parts: list[dk.Array]) -> tuple:
        return dk.multiply(*parts), dk.asarray(dk.asnumpy(parts[0]).argmax()), "label"

    @dk.custom_op("rules::square_into", mutates=["out"])
    def square_into(x: dk.Array, out: dk.Array) -> None:
        dk.square(x, out=out)

    summary.register_vjp(lambda grad, out, parts: ([grad[0] * parts[1], grad[0] * parts[0]],))
    a, b = rng.standard_normal((2, 4, 3))
    assert_close(dk.jvp(lambda x: summary([a, x])[0], (b,), (a,))[1], a * a)
    function = lambda x: summary([x, b[0]])[:2]  # noqa: E731
    assert_trees_close(dk.vmap(function)(a), plainly.vmap(function)(a))
    dk.vmap(square_into)(a, b)
    assert_equal(b, a * a)


def test_what_cannot_work_names_the_cure():
    @dk.custom_op("rules::positive")
    def positive(x: dk.Array) -> dk.Array:
        return dk.asarray(np.flatnonzero(dk.asnumpy(x)))

    with pytest.raises(TypeError, match=r"rules::positive gave .* same shapes"):
        dk.vmap(positive)(np.tri(2))
    x = dk.zeros(5000)
    for op in (new_op(), OPS["a bare launch"]):
        with pytest.raises(NotImplementedError, match="register_jvp"):
            dk.jvp(op, (x, x), (x, x))
    with pytest.raises(TypeError, match="closure"):
        dk.vmap(lambda y: new_op(batch=lambda *given: y[None])(y, y))(dk.zeros((1, 2)))


@pytest.mark.parametrize(
    ("rules", "check", "message"),
    [
        ({"vjp": GRADIENTS["ops"], "jvp": lambda t, out, a, b, s: t[0] * b * s}, "jvp", "from b"),
        ({"jvp": lambda t, out, a, b, s: t[0] * b + a * t[1]}, "jvp", "finite differences"),
        ({"jvp": lambda t, out, a, b, s: t[0][:2]}, "jvp", r"shape \(2,\), expected \(3,\)"),
        ({"batch": lambda n, flags, a, b, s: (a * b * s)[::-1]}, "batch", "a loop over a"),
        ({"batch": lambda n, flags, a, b, s: (a * b * s)[:1]}, "batch", "3 examples first"),
    ],
)
def test_opcheck_finds_a_wrong_rule(rng, rules, check, message):
    a, b = rng.standard_normal((2, 3), "f4")
    for right in (COMPLETE, new_op(jvp=tangent)):
        dk.opcheck(right, a, b, checks=["jvp", "batch"])
    with pytest.raises(dk.OpCheckError, match=message) as caught:
        dk.opcheck(new_op(**rules), a, b, checks=["jvp", "batch"])
    assert caught.value.check == check
