"""The op families under jit, with sizes that change from call to call."""

import numpy as np
import pytest

import dpkernels as dk
from dpkernels import o3
from dpkernels.embedding import SGD, RowwiseAdagrad, TableBatchedEmbedding
from tests.samples import counted
from tests.support import assert_close, assert_equal


def twins(**options):
    return [TableBatchedEmbedding([(9, 8), (5, 8)], **options) for _ in range(2)]


@pytest.mark.parametrize("pooling", ["sum", "mean", "none"])
def test_padded_training_steps_are_traced_once(device, rng, pooling):
    plain, compiled = twins(pooling=pooling, optimizer=RowwiseAdagrad(0.1))

    def train(tables, indices, offsets, factors, padded=True):
        batch = (indices, offsets, None if pooling == "none" else factors)
        out = tables(*batch, padded=padded)
        return out, tables.step(dk.add(out, 1.0), *batch, padded=padded)

    step, traces = counted(lambda *batch: train(compiled, *batch))
    for number, count in enumerate((30, 0, 200, 7)):
        plain.optimizer.lr = 0.1 / (1 + number)
        offsets = np.array([0, *sorted(rng.integers(count + 1, size=5)), count])
        indices, factors = rng.integers(5, size=200), rng.random(200, "f4")
        indices[count:] = 99
        wanted = train(plain, indices[:count], offsets, factors[:count], padded=False)
        for got, short in zip(step(indices, offsets, factors), wanted):
            if short is not None:
                assert_close(got[: len(short)], short)
                assert not got[len(short) :].any()
        for got, expected in zip(compiled.weights, plain.weights):
            assert_close(got, dk.asnumpy(expected))
    assert len(traces) == 1
    with pytest.raises(ValueError, match="offsets must end"):
        step(indices, np.array([0, 1, 2, 3, 4, 5, 201]), factors)


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_a_padded_embedding_bag(device, rng, mode):
    def pooled(weight, indices, offsets, padded=True):
        options = {"mode": mode, "include_last_offset": True, "padded": padded}
        out, pullback = dk.vjp(lambda w: dk.embedding_bag(indices, w, offsets, **options), weight)
        return out, pullback(out)

    (step, traces), weight = counted(pooled), rng.standard_normal((5, 8), "f4")
    for count in (2, 6):
        indices, offsets = (
            np.where(np.arange(6) < count, np.arange(6) % 5, -1),
            np.array([0, 1, count]),
        )
        dk.tree_map(
            assert_close,
            step(weight, indices, offsets),
            pooled(weight, indices[:count], offsets, False),
        )
    assert len(traces) == 1


def test_a_learning_rate_as_an_argument_and_a_new_optimizer(device):
    tables = twins()[0]
    batch, grad = (np.array([0, 0]), np.array([0, 1, 2])), np.ones((1, 16), "f4")

    def with_rate(rate):
        tables.optimizer = SGD(rate)
        tables.step(grad, *batch)

    start = dk.asnumpy(tables.weights[0])[0]
    (scheduled, traces), step = counted(with_rate), dk.jit(lambda: tables.step(grad, *batch))
    for rate in (1.0, 2.0):
        scheduled(rate)
    for tables.optimizer in (SGD(4.0), SGD(8.0), RowwiseAdagrad(16.0, eps=0)):
        step()
    assert_close(tables.weights[0][0], start - 31)
    assert len(traces) == 1


def test_bad_indices_are_repaired_under_jit_too(device):
    tables = twins(bad_indices="warn")[0]
    look_up, offsets = dk.jit(tables), np.array([0, 1, 2])
    wanted = look_up(np.array([0, 1]), offsets)
    with pytest.warns(RuntimeWarning, match="repaired 1 indices"):
        assert_equal(look_up(np.array([77, 1]), offsets), wanted)


def test_fbgemms_descriptions_are_read_at_each_call(device):
    starts, weights = dk.asarray(np.array([0])), dk.asarray(np.arange(24, dtype="f4"))
    rest = (np.array([0, 8]), 8, 8, np.array([0, 2]), 2, np.array([1]), np.array([0, 1]), 0)
    look_up = dk.ops.fbgemm.dense_embedding_codegen_lookup_function
    step = dk.jit(dk.value_and_grad(lambda w: look_up(w, starts, *rest)[0, 0]))
    for start in (0, 8, 0):
        starts[0] = start
        value, gradient = step(weights)
        assert_equal(gradient, np.arange(24) == start + 8)
        assert_equal(value, start + 8)


@pytest.mark.parametrize("build", [o3.ChannelwiseTensorProduct, o3.FullyConnectedTensorProduct])
@pytest.mark.parametrize("shared", [False, True])
def test_a_graph_with_a_capacity(device, rng, build, shared):
    product = build("2x1o", "1o", "2x1e", shared_weights=shared)

    def convolved(x, y, w, graph):
        z, pullback = dk.vjp(lambda *inputs: o3.TensorProductConv(product)(*inputs, graph), x, y, w)
        return z, *pullback(z)

    step, traces = counted(convolved)
    for count in (150, 0, 9):
        rows, cols = rng.integers(4, size=(2, count))
        shapes = [(4, 6), (150, 3), (*[150] * (not shared), product.weight_numel)]
        x, y, w = (rng.standard_normal(shape, "f4") for shape in shapes)
        y[count:] = np.nan
        wanted = convolved(x, y[:count], w if shared else w[:count], o3.Graph(rows, cols, 4))
        for got, short in zip(step(x, y, w, o3.Graph(rows, cols, 4, capacity=150)), wanted):
            assert_close(got[: len(short)], short)
            assert not got[len(short) :].any()
    assert len(traces) == 1
    with pytest.raises(ValueError, match="capacity must be from its 9 edges"):
        o3.Graph(rows, cols, 4, capacity=8)


def test_a_graph_built_inside_and_returned(device):
    build = dk.jit(lambda rows, cols: o3.Graph(rows, cols, 3))
    graphs = [build(dk.asarray([n, 2]), dk.asarray([0, 1])) for n in range(2)]
    conv = o3.TensorProductConv(o3.ChannelwiseTensorProduct("0e", "0e"))
    x, y, w = np.ones((3, 1), "f4"), np.ones((2, 1), "f4"), np.ones(1, "f4")
    assert [conv(x, y, w, graph).ravel().tolist() for graph in graphs] == [[1, 0, 1], [0, 1, 1]]
