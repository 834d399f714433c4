"""What a device without float64 must do. It runs in a process of its own, with that capability
hidden from the CPU; and on a simulated GPU, which gives the types but no values."""

import os

import numpy as np
import pytest

import dpkernels as dk
from dpkernels import o3
from dpkernels.embedding import RowwiseAdagrad, TableBatchedEmbedding
from tests.support import assert_close, runs_here, sevennet_checkpoint

SIMULATED = "TESTS_SIMULATED" in os.environ
REALS, WHOLE = np.linspace(0.5, 3, 6).reshape(2, 3), np.arange(6, dtype="i4").reshape(2, 3)


@pytest.fixture(autouse=True)
def reads_give_zeros_if_nothing_is_computed(monkeypatch):
    """Or else a flag that was never cleared would report a bad index."""
    if SIMULATED:
        monkeypatch.setattr(type(dk.default_device()), "read", lambda _, at, host: host.fill(0))


def expect(got, dtype, wanted):
    assert (got.dtype, got.shape) == (dtype, np.shape(wanted))
    if not SIMULATED:
        assert_close(got, wanted)


@pytest.mark.parametrize(
    ("call", "dtype", "wanted"),
    [
        (lambda x, n: dk.asarray([1.0, 2.0]), "f4", [1, 2]),
        (lambda x, n: dk.asarray([1j]), "c8", [1j]),
        (lambda x, n: dk.multiply(x, 1 / np.sqrt(64)), "f4", REALS / 8),
        (lambda x, n: dk.multiply(x, REALS), "f4", REALS**2),
        (lambda x, n: dk.multiply(x, n), "f4", REALS * WHOLE),
        (lambda x, n: dk.divide(n, 2), "f4", WHOLE / 2),
        (lambda x, n: dk.add(dk.astype(n, "u8"), n), "f4", 2 * WHOLE),
        (lambda x, n: dk.fuse(lambda n: n > 0.5)(n), "?", 1 * (WHOLE > 0.5)),
        (lambda x, n: dk.fuse(lambda x: x * np.float64(2))(x), "f4", 2 * REALS),
        (lambda x, n: dk.where(n > 1, 1.0, 2.0), "f4", np.where(WHOLE > 1, 1, 2)),
        (lambda x, n: dk.add(1.0, 2), "f4", 3),
        (lambda x, n: dk.exp(n), "f4", np.exp(WHOLE)),
        (lambda x, n: dk.softplus(n), "f4", np.logaddexp(WHOLE, 0)),
        (lambda x, n: dk.gelu(n * 0), "f4", 0 * WHOLE),
        (lambda x, n: dk.mean(n), "f4", 2.5),
        (lambda x, n: dk.logsumexp(n), "f4", np.log(np.exp(WHOLE).sum())),
        (lambda x, n: dk.softmax(n * 0), "f4", np.full((2, 3), 1 / 3)),
        (lambda x, n: dk.layer_norm(n, eps=0.0), "f4", [[-(1.5**0.5), 0, 1.5**0.5]] * 2),
        (lambda x, n: dk.matmul(x, n.T), "f4", REALS @ WHOLE.T),
        (lambda x, n: dk.concatenate([x, n]), "f4", np.concatenate([REALS, WHOLE])),
        (lambda x, n: dk.grad(lambda x: dk.sum(x * n / 2))(x), "f4", WHOLE / 2),
        (lambda x, n: dk.grad(lambda r: dk.sum(r * x))(np.float64(2)), "f4", REALS.sum()),
        (lambda x, n: dk.jvp(dk.square, (REALS,), (REALS,))[1], "f4", 2 * REALS**2),
        (lambda x, n: dk.hessian(lambda x: dk.sum(x**2))(x[0]), "f4", 2 * np.eye(3)),
        (lambda x, n: dk.vmap(lambda a, b: a @ b)(x, n), "f4", (REALS * WHOLE).sum(1)),
    ],
)
@pytest.mark.parametrize("wrap", [lambda f: f, dk.jit], ids=["eager", "jit"])
def test_what_numpy_makes_float64_is_float32(call, dtype, wanted, wrap):
    expect(wrap(call)(dk.asarray(REALS), dk.asarray(WHOLE)), dtype, wanted)


def test_numbers_and_numpy_arrays_under_jit():
    scaled = dk.jit(lambda x, rate, factor: dk.sum(x * rate * factor / 2))
    expect(scaled(REALS, 0.5, np.sqrt(16)), "f4", REALS.sum())


@dk.kernel
def scale(item, x, factor):
    x[item.get_id(0)] *= factor / 2


def test_a_numpy_scalar_reaches_a_kernel_as_float32():
    dk.launch(scale, 3, x := dk.asarray(REALS[0]), np.sqrt(16))
    expect(x, "f4", 2 * REALS[0])


@pytest.mark.parametrize(
    "call",
    [
        lambda: dk.zeros(3, "float64"),
        lambda: dk.asarray(REALS, "float64"),
        lambda: dk.astype(dk.zeros(3), "complex128"),
        lambda: dk.fuse(lambda x: dk.exp(x.astype("f8")).astype("f4"))(dk.zeros(3)),
    ],
)
def test_asking_for_it_raises(call):
    with pytest.raises(TypeError, match=r"has no (float64|complex128)"):
        call()


@pytest.mark.skipif(SIMULATED, reason="compares values")
def test_opcheck_takes_numpys_default_type():
    dk.opcheck(dk.layer_norm, REALS, REALS[0], REALS[1], checks=["reference", "gradient"])


@pytest.mark.parametrize("op", [*dk.ops.dk, *dk.ops.fbgemm], ids=lambda op: op.name)
def test_every_op_runs_on_its_samples(op):
    if SIMULATED and op.__module__.startswith("dpkernels.linalg"):
        pytest.skip("LAPACK reads back a status, which a simulated GPU never writes")
    if not runs_here(op):
        pytest.skip("the device has no eig")
    for arguments in op.samples():
        if SIMULATED:
            results = dk.tree_leaves(op(*arguments))
            assert np.float64 not in [each.dtype for each in results if type(each) is not int]
        else:
            dk.opcheck(op, *arguments, checks=["reference"])


def test_tables_train_on_numpys_default_types():
    tables = TableBatchedEmbedding([(5, 8)], optimizer=RowwiseAdagrad())
    before, batch = dk.asnumpy(tables.weights[0]), ([1, 3], [0, 2], [0.5, 2.0])
    expect(tables(*batch), "f4", [0.5 * before[1] + 2 * before[3]])
    expect(tables.step(np.ones((1, 8)), *batch), "f4", before[[1, 3]].sum(1))
    assert tables.quantize()(*batch[:2]).dtype == "f4"


def test_a_tensor_product():
    product = o3.FullyConnectedTensorProduct("1o", "1o", "0e", shared_weights=True)
    expect(product(REALS, REALS, np.ones(1)), "f4", (REALS**2).sum(1, keepdims=True) / 3**0.5)


@pytest.mark.parametrize("jit", [False, True])
def test_a_potential(jit, monkeypatch):
    from ase.build import molecule

    from dpkernels.atomistic import SevenNetCalculator
    from dpkernels.atomistic.neighbours.selection import Facts

    if SIMULATED:  # what a real device finds out about water
        facts = Facts(*(np.array([each]) for each in (0.97, 6, 2, False)))
        monkeypatch.setattr(Facts, "of", lambda survey: facts)
    atoms = molecule("H2O")
    atoms.calc = SevenNetCalculator(sevennet_checkpoint("sevennet-0"), jit=jit)
    assert atoms.get_forces().shape == (3, 3)
    assert SIMULATED or atoms.get_potential_energy() == pytest.approx(-14.0, abs=0.5)
