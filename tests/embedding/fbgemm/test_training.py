import functools

import numpy as np
import pytest

import dpkernels as dk
from tests.embedding.fbgemm import cases
from tests.support import assert_close, assert_equal

OP = dk.ops.fbgemm.split_embedding_codegen_lookup_rowwise_adagrad_function_pt2
ZERO, EMPTY = np.zeros(0, "f4"), np.zeros(0, "f4")
GRAD, *BATCH = next(cases.training_batches())


class Tables:
    """The operator's arguments for the fixture's tables."""

    def __init__(self, name="rowwise0", dtype="f4", as_on_gpu=False, **changes):
        settings = cases.OPTIMIZERS[name][1]
        self.flat = dk.asarray(np.concatenate([x.ravel() for x in cases.first_weights()]), dtype)
        self.moments, uvm = dk.zeros(49), [EMPTY] * as_on_gpu
        placements = np.full(4, 0 if as_on_gpu else 3, "i4")
        self.arguments = {
            "weights": [self.flat, *uvm, placements, np.array([0, 0, 160, 160]), *uvm],
            "D_offsets": np.array([0, 4, 8, 140, 272], "i4"),
            "total_D": 272,
            "max_D": 132,
            "hash_size_cumsum": np.array([0, 0, 40, 40, 49]),
            "total_hash_size_bits": 6,
            "pooling_mode": 0,
            "feature_requires_grad": None,
            "output_dtype": 0,
            "aux_tensor": [None] * 7,
            "aux_int": [0, 29, 2**29 - 1],
            "aux_float": [0.0, settings.get("max_gradient", 1.0)],
            "aux_bool": [False] * 4 + ["max_gradient" in settings, True, True],
            "momentum1": [self.moments, *uvm, placements, np.array([0, 0, 40, 40])],
            "learning_rate_tensor": np.array(settings["lr"], "f4"),
            "optim_int": [settings.get("weight_decay_mode", 0)],
            "optim_float": [settings["eps"], settings.get("weight_decay", 0.0), 0.0],
            **changes,
        }

    def __call__(self, placeholder, indices, offsets, factors, **changes):
        batch = {"indices": indices, "offsets": offsets, "indice_weights": factors}
        return OP(placeholder, **batch, **{**self.arguments, **changes})

    def loss(self, placeholder, grad=GRAD, *batch, **changes):
        return dk.sum(dk.multiply(self(placeholder, *(batch or BATCH), **changes), grad))

    def state(self):
        return np.concatenate([dk.asnumpy(self.flat), dk.asnumpy(self.moments)])


ORDERS = {
    "grad": lambda f: dk.grad(f, (0, 4)),
    "jit(grad)": lambda f: dk.jit(dk.grad(f, (0, 4))),
    "grad(jit)": lambda f: dk.grad(dk.jit(f), (0, 4)),
    "jit(grad(jit))": lambda f: dk.jit(dk.grad(dk.jit(f), (0, 4))),
}


@pytest.mark.parametrize(
    ("name", "order"),
    [*zip(("rowwise0", "rowwise1", "rowwise2", "clipped"), ORDERS), ("clipped", "grad")],
)
def test_each_gradient_makes_fbgemms_update(device, name, order):
    tables, found = Tables(name, as_on_gpu="jit" in order), []
    gradient = ORDERS[order](tables.loss)
    for grad, *batch in cases.training_batches():
        found += [tables(ZERO, *batch), gradient(ZERO, grad, *batch)[1]]
    wanted = cases.fbgemms(name)
    for got, each in zip(found, wanted):
        assert_close(got, each, 5e-5)
    assert_close(tables.state(), np.concatenate([x.ravel() for x in wanted[6:]]), 5e-5)


def after(*grads):
    tables = Tables()
    for grad in grads:
        dk.grad(tables.loss)(ZERO, grad)
    return tables.state()


def test_updates_follow_gradients_and_nothing_else(device):
    tables = Tables()
    pullback = dk.vjp(lambda x: tables(x, *BATCH), ZERO)[1]
    dk.jvp(lambda x: tables(ZERO, *BATCH[:2], x), (BATCH[2],), (BATCH[2],))
    assert_equal(tables.state(), after())
    for _ in range(2):
        pullback(GRAD)
    assert_equal(tables.state(), after(GRAD, GRAD))

    def used_twice(x, tables):
        out = tables(x, *BATCH)
        return dk.sum(out * GRAD) + dk.sum(out * GRAD)

    for function, grads in [
        (used_twice, [2 * GRAD]),
        (lambda x, tables: tables.loss(x) + tables.loss(x), [GRAD, GRAD]),
        (
            lambda x, tables: dk.sum(
                dk.vmap(lambda f: tables.loss(x, GRAD, *BATCH[:2], f))(np.stack([BATCH[2]] * 2))
            ),
            [2 * GRAD],
        ),
    ]:
        for wrap in (lambda f: f, dk.jit):
            tables = Tables()
            wrap(dk.grad(functools.partial(function, tables=tables)))(ZERO)
            assert_close(tables.state(), after(*grads))


def test_a_compiled_step_takes_its_tables_and_rate_as_arguments(device):
    tables, plain, traces = Tables(), Tables(), []

    @dk.jit
    def step(weights, moments, rate):
        traces.append(rate)
        changes = {"weights": weights, "momentum1": moments, "learning_rate_tensor": rate}
        dk.grad(lambda x: tables.loss(x, **changes))(ZERO)

    for rate in map(np.array, np.float32([0.1, 0.02, 0.3])):
        step(tables.arguments["weights"], tables.arguments["momentum1"], rate)
        dk.grad(lambda x, rate=rate: plain.loss(x, learning_rate_tensor=rate))(ZERO)
    assert_equal(tables.state(), plain.state())
    assert len(traces) == 1 and (tables.state() != after()).any()


def test_a_gradient_that_cannot_update_once_raises(device):
    tables = Tables()
    for function in (
        dk.checkpoint(tables.loss),
        lambda x: dk.scan(lambda total, _: (total + tables.loss(x), None), dk.sum(x), length=2)[0],
        lambda x: dk.cond(dk.sum(x) == 0, tables.loss, dk.sum, x),
    ):
        with pytest.raises(TypeError, match="inside a loop, a branch or"):
            dk.grad(function)(dk.zeros(1))
    with pytest.raises(TypeError, match="not batched"):
        dk.vmap(lambda grad: dk.grad(tables.loss)(ZERO, grad))(np.stack([GRAD] * 2))
    with pytest.raises(IndexError):
        dk.jit(dk.grad(tables.loss))(ZERO, GRAD, BATCH[0] + 9, *BATCH[1:])
    slope = dk.grad(lambda factors: dk.sum(tables(ZERO, *BATCH[:2], factors) ** 2))
    with pytest.raises(TypeError, match="no gradient of its own"):
        dk.grad(lambda factors: dk.sum(slope(factors)))(BATCH[2])
    rest = tables.arguments["weights"][1:]
    with pytest.raises(TypeError, match="has no gradient"):
        dk.grad(lambda flat: tables.loss(ZERO, weights=[flat, *rest]))(tables.flat)
    with pytest.raises(TypeError, match="must be a device array"):
        tables.loss(ZERO, weights=[dk.asnumpy(tables.flat), *rest])
    assert_equal(tables.state(), after())


def test_small_steps_add_up_in_float16(device):
    tables, exact = (Tables(dtype=x, learning_rate_tensor=2e-4) for x in ("f2", "f4"))
    before = tables.state() - exact.state()
    for each in (tables, exact):
        step = dk.jit(dk.grad(each.loss))
        for _ in range(200):
            step(ZERO, np.ones_like(GRAD))
    moved = (exact.state() - after())[:-49]
    assert np.sum((tables.state() - before - after())[:-49]) == pytest.approx(moved.sum(), rel=0.1)


@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("weights", 1, np.ones(1, "f4"), "UVM"),
        ("weights", 2, np.full(4, 2), "caches"),
        ("weights", 4, np.ones((1, 4), "f4"), "lxu_cache_weights"),
        ("aux_tensor", 3, np.ones(1, "i4"), "lxu_cache_locations"),
        ("aux_tensor", 6, np.ones(1, "i8"), "vbe_output_offsets"),
        ("aux_bool", 3, True, "apply_global_weight_decay"),
        ("optim_int", 0, 3, "weight_decay_mode 3"),
        ("optim_float", 2, 1.0, "max_norm"),
    ],
)
def test_lacking_options_are_refused_by_name(device, name, place, value, message):
    tables = Tables(as_on_gpu=True)
    tables.arguments[name][place] = value
    with pytest.raises(NotImplementedError, match=message):
        tables(ZERO, *BATCH)
