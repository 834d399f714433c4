"""Lookups, tensor products and potentials under jvp and vmap."""

import numpy as np
import pytest

import dpkernels as dk
from dpkernels import o3
from dpkernels.embedding import TableBatchedEmbedding, dequantize_rows, quantize_rows
from tests.support import assert_close, assert_equal, sevennet_checkpoint
from tests.transforms import plainly
from tests.transforms.plainly import assert_maps_like_a_loop, assert_trees_close


def with_derivatives(function, reals):
    """Its value, a tangent and the gradients, for the first `reals` arguments."""

    def all_three(*given):
        partial = lambda *moving: function(*moving, *given[reals:])  # noqa: E731
        value, tangent = dk.jvp(partial, given[:reals], [dk.cos(x) for x in given[:reals]])
        gradients = dk.vjp(partial, *given[:reals])[1](dk.sin(value))
        along = sum(dk.sum(dk.multiply(g, dk.cos(x))) for g, x in zip(gradients, given))
        return value, tangent, gradients, dk.sum(dk.sin(value) * tangent), along

    return all_three


def check(function, reals, *indices):
    function = with_derivatives(function, len(reals))
    *_, ahead, back = function(*(dk.asarray(x[0]) for x in (*reals, *indices)))
    assert_close(ahead, dk.asnumpy(back), 1e-4)
    assert_maps_like_a_loop(lambda *given: function(*given)[:3], *reals, *indices, tolerance=1e-4)


def normal(rng, *shapes):
    return [rng.standard_normal((3, *shape), "f4") for shape in shapes]


def batches(rng, bags, padded):
    ends = np.array([[4], [9], [0]]) if padded else np.full((3, 1), 9)
    offsets = np.sort(np.hstack([0 * ends, rng.integers(ends + 1, size=(3, bags - 1)), ends]))
    return rng.integers(5, size=(3, 9)), offsets


@pytest.mark.parametrize(("mode", "padded"), [("sum", True), ("mean", False), ("max", True)])
def test_embedding_bag(device, rng, mode, padded):
    def pooled(weight, factors, indices, offsets):
        options = {"mode": mode, "include_last_offset": True, "padded": padded}
        factors = factors if mode == "sum" else None
        return dk.embedding_bag(indices, weight, offsets, per_sample_weights=factors, **options)

    check(pooled, normal(rng, (5, 8), (9,)), *batches(rng, 3, padded))


@pytest.mark.parametrize("pooling", [0, 2])
def test_fbgemms_lookup_with_frozen_sample_weights(device, rng, pooling):
    def look_up(weights, factors, indices, offsets):
        tables = (weights, np.array([0, 40]), np.array([0, 8, 16]), 16, 8, np.array([0, 5, 10]), 4)
        return dk.ops.fbgemm.dense_embedding_codegen_lookup_function(
            *tables, indices, offsets, pooling, factors, np.array([0, 1])
        )

    reals, batch = normal(rng, (80,), (9,)), batches(rng, 4, False)
    check(look_up, reals, *batch)
    outside = dk.grad(lambda *given: dk.sum(dk.vmap(look_up)(*given)), (0, 1))
    inside = dk.vmap(dk.grad(lambda *given: dk.sum(look_up(*given)), (0, 1)))
    assert_trees_close(outside(*reals, *batch), inside(*reals, *batch))


@pytest.mark.parametrize("pooling", ["mean", "none"])
def test_tables_and_quantised_ones(device, rng, pooling):
    tables = TableBatchedEmbedding([(9, 8), (5, 8)], pooling=pooling)
    quantised = tables.quantize()
    both = lambda *batch: [each(*batch, padded=True) for each in (tables, quantised)]  # noqa: E731
    indices, offsets = batches(rng, 4, True)
    assert_maps_like_a_loop(both, indices, offsets)
    indices = np.where(np.arange(9) < offsets[:, -1:], indices, -7)
    assert_trees_close(
        dk.jit(dk.vmap(both))(indices, offsets), plainly.vmap(both)(indices, offsets)
    )
    assert_maps_like_a_loop(lambda x: dequantize_rows(quantize_rows(x)), *normal(rng, (4, 8)))


def test_each_examples_batch_is_checked_and_tables_do_not_step(device):
    tables, indices = TableBatchedEmbedding([(5, 8)]), np.zeros((2, 3), int)
    before, offsets = dk.asnumpy(tables.weights[0]), np.array([[0, 3], [0, 3]])
    for bad, message in [
        ([[0, 2], [0, 3]], "must end"),
        ([[0, 3], [1, 3]], r"\[1\]: .* start at 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            dk.vmap(tables)(indices, np.array(bad))
    with pytest.raises(IndexError, match="is 5"):
        dk.vmap(lambda w, i: dk.embedding_bag(i, w))(
            np.ones((2, 5, 8), "f4"), np.array([[[5]], [[0]]])
        )
    with pytest.raises(TypeError, match="not batched"):
        dk.vmap(tables.step)(np.ones((2, 1, 8), "f4"), indices, offsets)
    assert_equal(tables.weights[0], before)
    lenient = TableBatchedEmbedding([(5, 8)], bad_indices="ignore")
    stray = indices + np.array([[0], [9]])
    assert_equal(dk.vmap(lenient)(stray, offsets), dk.vmap(tables)(indices, offsets))


@pytest.mark.parametrize(
    ("build", "shared"),
    [(o3.ChannelwiseTensorProduct, False), (o3.ChannelwiseTensorProduct, True),
     (o3.FullyConnectedTensorProduct, True)],
)  # fmt: skip
def test_products_and_padded_convolutions(device, rng, build, shared):
    product = build("2x1o", "1o", "2x1e", shared_weights=shared)
    weights = (*[7] * (not shared), product.weight_numel)

    def convolved(x, y, w, rows, cols):
        return o3.TensorProductConv(product)(x, y, w, o3.Graph(rows, cols, 3, 4, capacity=7))

    ends = rng.integers(3, size=(3, 5)), rng.integers(4, size=(3, 5))
    check(convolved, normal(rng, (4, 6), (7, 3), weights), *ends)
    check(product, normal(rng, (7, 6), (3,), weights))


@pytest.mark.parametrize("shared", [False, True])
def test_linear(device, rng, shared):
    layer = o3.Linear("3x0e + 2x1o", "2x0e + 1x1o", biases=True, shared_weights=shared)
    check(layer, normal(rng, (4, 9), (*[4] * (not shared), layer.weight_numel), (2,)))


def test_channel_maps(device, rng):
    gate = o3.Gate("2x0e", [dk.silu], "2x0e", [dk.sigmoid], "2x1o")
    check(gate, normal(rng, (10,)))
    check(lambda x: o3.spherical_harmonics([0, 1, 2], x, True), normal(rng, (4, 3)))
    contraction = o3.SymmetricContraction("2x0e + 2x1o", "2x0e", 2, 3)
    reals = normal(rng, (4, 2, 4), contraction.weight_shape)
    check(contraction, reals, rng.integers(3, size=(3, 4)))


def test_a_potentials_hessian():
    build = pytest.importorskip("ase.build")
    from dpkernels.atomistic import SevenNet

    model = SevenNet.load(sevennet_checkpoint("sevennet-0"))
    structure = model.prepare(build.molecule("H2O"), padded=True)

    def energy(stretch):
        vectors = dk.multiply(structure.vectors, stretch)
        return model.energy(model.params, structure._replace(vectors=vectors))

    at = np.ones(3, "f4")
    units, slope = np.eye(3, dtype="f4"), dk.grad(energy)
    wanted = [plainly.jvp(slope, (at,), (unit,), 2e-3)[1] for unit in units]
    assert_close(dk.hessian(energy)(at), wanted, 5e-3)
