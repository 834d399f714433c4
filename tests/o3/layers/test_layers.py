from unittest import mock

import numpy as np
import pytest

import dpkernels as dk
from dpkernels import o3
from dpkernels.kernels.store import lookup
from dpkernels.o3.product.form import Z
from dpkernels.o3.product.partials import partials_reference
from dpkernels.transforms.seals import Seals
from tests.support import DATA, assert_close, assert_equal


def normal(rng, *shapes):
    return [rng.standard_normal(shape, "f4") for shape in shapes]


def assert_matches_numpy(tp, rng, rows, cols, nodes, senders=None):
    """The convolution and its gradients, against einsum."""
    graph, edges = o3.Graph(rows, cols, nodes, senders), len(rows)
    weights = (tp.weight_numel,) if tp.shared_weights else (edges, tp.weight_numel)
    *inputs, grad = normal(
        rng,
        (senders or nodes, tp.irreps_in1.dim),
        (edges, tp.irreps_in2.dim),
        weights,
        (nodes, tp.irreps_out.dim),
    )
    out, pullback = dk.vjp(lambda *given: o3.TensorProductConv(tp)(*given, graph), *inputs)
    wanted = partials_reference(*inputs, grad, tp._form, graph._first, (Z, 0, 1, 2))
    for got, expected in zip([out, *pullback(grad)], wanted):
        assert_close(got, expected, 2e-5)
    assert [each.tobytes() for each in pullback(grad)] == [
        each.tobytes() for each in pullback(grad)
    ]


@pytest.mark.parametrize("seed", range(4))
def test_random_products_are_equivariant(device, seed):
    rng = np.random.default_rng(seed)
    first, second = (
        o3.Irreps(
            [(rng.integers(0, most), (rng.integers(0, 4), rng.choice([1, -1]))) for _ in range(2)]
        )
        for most in (20, 3)
    )
    options = {"layout": ["mul_ir", "ir_mul"][seed % 2]}
    tp = (
        o3.ChannelwiseTensorProduct(first, second, **options)
        if seed < 3
        else o3.FullyConnectedTensorProduct(first, second, first + "2x1o", **options)
    )
    args = normal(rng, (3, first.dim), (3, second.dim), (tp.weight_numel,))
    o3.assert_equivariant(tp, [first, second, None], tp.irreps_out, args, **options)


def test_the_assertion_catches_a_wrong_parity_or_degree():
    def cross(a, b):
        return np.cross(a, b)

    o3.assert_equivariant(cross, ["1o", "1o"], "1e")
    for wrong, message in (("1o", "reflection"), ("3x0e", "rotation")):
        with pytest.raises(AssertionError, match=message):
            o3.assert_equivariant(cross, ["1o", "1o"], wrong)


def test_degree_3_with_uneven_multiplicities_a_hub_and_ghosts(device, rng):
    tp = o3.ChannelwiseTensorProduct("37x1o+5x3o", "2e+3o", "0e+1o+3o", shared_weights=False)
    rows = rng.permutation(np.r_[np.full(300, 2), rng.integers(4, size=20)])
    assert_matches_numpy(tp, rng, rows, rng.integers(9, size=320), nodes=6, senders=10)


@pytest.mark.parametrize("layout", ["mul_ir", "ir_mul"])
def test_shared_weights_through_matrix_products(device, rng, layout):
    tp = o3.FullyConnectedTensorProduct(
        "16x1o+8x0e", "0e+2x1o", "3x0e+17x1o+2x3e+16x1e", layout=layout
    )
    assert len(tp._dense.blocks) == 2
    assert_matches_numpy(tp, rng, rng.integers(4, size=11), rng.integers(4, size=11), 4)


def test_a_channelwise_convolution_with_shared_weights(device, rng):
    assert_matches_numpy(
        o3.ChannelwiseTensorProduct("3x1o", "1o"),
        rng,
        rng.integers(4, size=99),
        rng.integers(4, size=99),
        4,
    )


def test_a_convolutions_gradient_digests_only_what_the_caller_can_overwrite(device, rng):
    conv = o3.TensorProductConv(
        o3.ChannelwiseTensorProduct("2x1o", "1o", "1e", shared_weights=False)
    )
    inputs = list(map(dk.asarray, normal(rng, (4, 6), (5, 3), (5, 2))))
    rows, cols = map(dk.asarray, rng.integers(4, size=(2, 5)))
    graph = o3.Graph(rows, cols, 4)
    out, pullback = dk.vjp(lambda *traced: conv(*traced, graph), *inputs)
    wanted = dk.asnumpy(pullback(out)[0])
    rows[:] = cols[:] = 0
    with mock.patch.object(Seals, "of", autospec=True, side_effect=Seals.of) as digested:
        assert_equal(pullback(out)[0], wanted)
    assert digested.call_count == len(inputs)
    inputs[2][0] = 7
    with pytest.raises(RuntimeError, match="overwritten"):
        pullback(out)


def test_leading_axes_broadcast_and_may_be_empty(device, rng):
    tp = o3.ChannelwiseTensorProduct("2x1o", "1o", "1e", shared_weights=False)
    x, y, w = normal(rng, (4, 1, 6), (3,), (5, 2))
    wanted = np.cross(x.reshape(4, 1, 2, 3), y) * w[..., None] / 2**0.5
    assert_close(tp(x, y, w), wanted.reshape(4, 5, 6))
    out, pullback = dk.vjp(tp, x[:0], y, w)
    assert out.shape == (0, 5, 6)
    assert_equal(pullback(out)[2], np.zeros((5, 2)))


def test_harmonics_to_degree_12_at_the_poles_and_the_origin(device, rng):
    irreps = o3.Irreps.spherical_harmonics(12)

    def harmonics(x):
        return o3.spherical_harmonics(irreps, x, True, "norm")

    o3.assert_equivariant(harmonics, "1o", irreps)
    out, pullback = dk.vjp(harmonics, np.array([[0, 2, 0], [0, -2, 0], [0, 0, 0]], "f4"))
    wanted = np.zeros((3, 169))
    wanted[:, [l * l + l for l in range(13)]] = np.array([[1.0], [-1], [0]]) ** np.arange(13)
    assert_close(out, wanted)
    assert np.isfinite(pullback(np.ones_like(out))[0]).all()


def test_gate_matches_e3nn(device):
    file = np.load(DATA / "gate.npz")
    gate = o3.Gate("3x0e+2x0o", [dk.silu, dk.tanh], "3x0e+2x0o", [dk.sigmoid, dk.tanh], "2x2e+3x1o")
    assert (str(gate.irreps_in), str(gate.irreps_out)) == (file["irreps_in"], file["irreps_out"])
    assert_close(gate(file["x"]), file["expected"])
    o3.assert_equivariant(gate, gate.irreps_in, gate.irreps_out)
    with pytest.raises(ValueError, match="even or odd activation"):
        o3.Gate("0o", [dk.silu], "", [], "")


def test_grouped_matmul_forms_are_each_others_gradients(device, rng):
    counts, (a, b, grad) = np.array([2, 0, 3]), normal(rng, (3, 2, 4, 6), (5, 2, 6), (5, 2, 4))
    groups = np.repeat(range(3), counts)
    out, pullback = dk.vjp(lambda a, b: o3.grouped_matmul(a, b, counts), a, b)
    assert_close(out, np.einsum("rfmk,rfk->rfm", a[groups], b))
    outer = np.einsum("rg,rfm,rfk->gfmk", np.eye(3)[groups], grad, b)
    assert_close(o3.grouped_matmul(grad, b, counts, 1), outer)
    assert_close(pullback(grad)[0], outer)
    second = dk.grad(
        lambda b: dk.sum(dk.vjp(lambda a: o3.grouped_matmul(a, b, counts), a)[1](grad)[0] * a)
    )(b)
    assert_close(second, pullback(grad)[1])


def test_contraction_of_order_4_is_equivariant(device, rng):
    layer = o3.SymmetricContraction("17x0e+17x1o", "17x1o", 4, 2)
    x, w = normal(rng, (3, 17, 4), layer.weight_shape)

    def flat(x):
        return layer(x.reshape(3, 17, 4), w, [1, 0, 1])

    o3.assert_equivariant(flat, o3.Irreps("0e+1o") * 17, layer.irreps_out, [x.reshape(3, -1)])
    with pytest.raises(IndexError, match=r"species\[2\] is 2"):
        layer(x, w, [1, 0, 2])


def test_irreps():
    irreps = o3.Irreps(" 2x1y + 0e+0x2e +3x0o")
    assert (str(irreps), irreps.dim, irreps.lmax, o3.Irreps("").dim) == (
        "2x1o+1x0e+0x2e+3x0o",
        10,
        1,
        0,
    )
    assert str(irreps.sort().irreps) == "3x0o+1x0e+2x1o+0x2e"
    assert str((irreps + "0o").simplify()) == "2x1o+1x0e+4x0o"
    assert o3.Irreps("2X0E + 3 x 1 O") == o3.Irreps("2x0e+3x1o")
    for wrong in ("2x1", "-1x0e", "1e+", "2*1o", "1.5x0e"):
        with pytest.raises(ValueError, match="malformed irreps"):
            o3.Irreps(wrong)


def test_building_compiles_nothing_and_refuses_at_once(monkeypatch):
    monkeypatch.setattr(lookup, "obtain", lambda *given: pytest.fail("it compiled"))
    big = "+".join(f"64x{l}{p}" for l in range(4) for p in "oe")
    assert o3.ChannelwiseTensorProduct(big, "0e+1o+2e+3o", big).weight_numel == 4352
    for build, message in [
        (
            lambda: o3.TensorProduct("1o", "1o", "1o", [(0, 0, 0, "uvu", True)]),
            "instruction 0.*do not couple to 1o",
        ),
        (
            lambda: o3.TensorProduct("2x1o", "1o", "1e", [(0, 0, 0, "uvu", True)]),
            "output multiplicity of 2",
        ),
        (lambda: o3.TensorProduct("1o", "1o", "1e", [(0, 0, 0, "uvw", False)]), "needs weights"),
        (lambda: o3.TensorProduct("1o", "1o", "1e", [(0, 1, 0, "uvu", True)]), "no segment 1"),
        (lambda: o3.ChannelwiseTensorProduct("13e", "0e"), "limit"),
        (lambda: o3.ChannelwiseTensorProduct(*[o3.Irreps.spherical_harmonics(8)] * 2), "limit"),
        (lambda: o3.SymmetricContraction(big, big, 4, 1), "limit"),
        (lambda: o3.ChannelwiseTensorProduct("999999999e", "999999999e"), "limit"),
        (lambda: o3.FullyConnectedTensorProduct(*[o3.Irreps("0e") * 5000] * 3), "limit"),
        (lambda: o3.Linear(*[o3.Irreps("0e") * 50_000] * 2), "limit"),
        (lambda: o3.Irreps.spherical_harmonics(999_999_999), "limit"),
        (lambda: o3.Irreps("0e") * 10**9, "limit"),
        (lambda: o3.Irreps("999999999999x0e").ls, "limit"),
        (lambda: o3.Irreps("999999x0e").D_from_matrix(np.eye(3)), "limit"),
        (lambda: o3.spherical_harmonics("9999999x1o", np.ones(3), True), "limit"),
        (lambda: o3.Irrep("1o", 1), "has the parity -1"),
    ]:
        with pytest.raises(ValueError, match=message):
            build()


def test_bad_index_or_array(device, rng):
    tp = o3.ChannelwiseTensorProduct("2x1o", "1o", "1e", shared_weights=False)
    conv, (x, y, w) = o3.TensorProductConv(tp), normal(rng, (3, 6), (2, 3), (2, 2))
    for arguments, error, message in [
        ((x, y, w, [0, 3], [0, 0]), IndexError, r"rows\[1\] is 3"),
        ((x, y, w, [0, 0], [-1, 0]), IndexError, r"cols\[0\] is -1"),
        ((x, y, w, [0], [0]), ValueError, "y needs a row for each of 1 edges"),
        ((x, y, w[:, :1], [0, 0], [0, 0]), ValueError, "weight_numel=2"),
        ((x, y.astype("f8"), w, [0, 0], [0, 0]), TypeError, "y is float64"),
        ((x, y, w, o3.Graph([0, 0], [0, 3], 3, 4)), ValueError, "4 senders"),
    ]:
        with pytest.raises(error, match=message):
            conv(*arguments)


def test_the_second_derivative_of_a_product_without_weights(device, rng):
    tp = o3.TensorProduct("1o", "1o", "0e", [(0, 0, 0, "uuu", False)])
    x, y, w = normal(rng, (2, 3), (2, 3), (0,))

    def loss(x, w):
        gradients = dk.vjp(lambda x, w: tp(x, y, w), x, w)[1](x[:, :1])
        return sum(dk.sum(each * np.ones(each.shape, "f4")) for each in gradients)

    assert_close(dk.grad(loss, (0, 1))(x, w)[0], np.outer(y.sum(1), [3**-0.5, 0, 0]))
