import weakref

import numpy as np
import pytest

import dpkernels as dk
from tests.support import assert_equal
from tests.transforms import plainly
from tests.transforms.plainly import assert_trees_close


class Token:
    """Alive for as long as a tape keeps the results of the call that made it."""

    alive, most, made = weakref.WeakSet(), 0, 0


@dk.custom_op("checkpointing::watched")
def watched(x: dk.Array) -> tuple:
    Token.alive.add(token := Token())
    Token.most, Token.made = max(Token.most, len(Token.alive)), Token.made + 1
    return dk.sin(x), token


watched.register_vjp(lambda grad, out, x: (grad[0] * dk.cos(x),))


def in_blocks(wrap, sizes):
    """A chain of layers, as blocks of blocks."""
    inner = in_blocks(wrap, sizes[1:]) if sizes[1:] else lambda x: watched(x)[0]

    def chain(x):
        for _ in range(sizes[0]):
            x = (wrap(inner) if sizes[1:] else inner)(x)
        return x

    return chain


@pytest.mark.parametrize(("sizes", "most", "made"), [((8, 4), 4, 64), ((2, 4, 4), 4, 96)])
def test_only_one_blocks_results_are_alive(sizes, most, made):
    x, found = dk.asarray(np.linspace(0, 1, 5, dtype="f4")), []
    for wrap in (plainly.checkpoint, dk.checkpoint):
        Token.most = Token.made = 0
        found.append(dk.asnumpy(dk.grad(lambda x, wrap=wrap: dk.sum(in_blocks(wrap, sizes)(x)))(x)))
    assert_equal(*found)
    assert (Token.most, Token.made) == (most, made)


def model(wrap, w, x):
    kept = []

    def block(x, scale):
        hidden = dk.tanh(x @ w)  # w comes through the closure
        kept.append(left := dk.split(hidden, 2, -1)[0])
        slope = dk.grad(lambda y: dk.sum(y * y * hidden))(x)
        return {
            "y": dk.where(hidden > 0, hidden, scale * dk.stop_gradient(hidden)) * slope,
            "z": left,
        }

    for scale in (0.1, 0.2):
        x = wrap(block)(x, scale=scale)["y"]
    return dk.sum(x) + dk.sum(kept[0] ** 2)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: dk.value_and_grad(f, (0, 1)),
        lambda f: dk.jit(dk.grad(f, (0, 1))),
        lambda f: dk.vmap(dk.grad(f), (None, 0)),
        lambda f: dk.grad(lambda w, x: dk.sum(dk.vmap(f, (None, 0))(w, x))),
        lambda f: dk.grad(lambda w, x: dk.sum(dk.grad(f, 1)(w, x) ** 2)),
        lambda f: dk.hessian(f, 1),
        lambda f: lambda w, x: [pull(c) for pull in dk.vjp(f, w, x)[1:] for c in (1.0, 2.0)],
    ],
)
def test_no_result_changes(rng, transform):
    w, x = rng.standard_normal((2, 4, 4))
    got, wanted = (
        transform(lambda *given, wrap=wrap: model(wrap, *given))(w, x)
        for wrap in (dk.checkpoint, plainly.checkpoint)
    )
    assert_trees_close(got, wanted, 1e-12)


def test_jit_keeps_the_recomputation(device):
    def products(wrap):
        def loss(w, x):
            for _ in range(3):
                x = wrap(lambda x: dk.tanh(dk.tanh(x @ w) @ w))(x)
            return dk.sum(x)

        graph = dk.jit(dk.value_and_grad(loss)).lower(dk.zeros((20, 20)), dk.zeros((2, 20)))
        return str(graph).count("matmul(")

    assert products(dk.checkpoint) == products(plainly.checkpoint) + 6


@pytest.mark.parametrize("inside", [False, True])
def test_an_input_is_recomputed_from_as_it_was(inside):
    shift = dk.zeros(3)

    def block(x):
        y = dk.sin(x + shift)
        return y, inside and dk.add(shift, 1, out=shift)

    def loss(x):
        y = dk.checkpoint(block)(x)[0]
        return dk.sum(y), inside or dk.add(shift, 1, out=shift)

    assert_equal(dk.grad(loss, has_aux=True)(dk.zeros(3))[0], 1)
    assert_equal(shift, 1)


def test_writes_happen_once_and_may_reuse_dropped_memory():
    count = dk.zeros(3)

    @dk.checkpoint
    def block(x):
        y = dk.sin(dk.sin(dk.sin(x)))
        dk.add(count, 1, out=count)
        return y

    def loss(x):
        y = block(x)
        for spare in [dk.zeros(3) for _ in range(8)]:
            dk.add(spare, 1, out=spare)
        return dk.sum(y)

    assert_equal(dk.grad(loss)(dk.zeros(3)), np.ones(3))
    assert_equal(count, np.ones(3))
