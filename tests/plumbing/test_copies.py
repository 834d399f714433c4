"""Every public object that holds no communicator can be deep-copied and pickled."""

import copy
import multiprocessing
import pickle

import numpy as np
import pytest

import dpkernels as dk
from dpkernels import o3
from dpkernels.embedding import RowwiseAdagrad, ShardingPlan, TableBatchedEmbedding
from tests.samples import increment, swiglu
from tests.support import DATA, assert_equal, host_only


@pytest.fixture(params=["deepcopy", "pickle"])
def twin(request):
    return copy.deepcopy if request.param == "deepcopy" else lambda x: pickle.loads(pickle.dumps(x))


def test_tables_have_memory_of_their_own(device, twin):
    tables = TableBatchedEmbedding([(9, 8), (5, 8)], optimizer=RowwiseAdagrad())
    batch = np.array([1, 2]), np.array([0, 1, 2])
    tables.step(np.ones((1, 16), "f4"), *batch)
    before, other = tables(*batch), twin(tables)
    assert_equal(other.optimizer_state[0], dk.asnumpy(tables.optimizer_state[0]))
    assert_equal(twin(tables.quantize())(*batch), tables.quantize()(*batch))
    dk.multiply(other.weights[0], 0.0, out=other.weights[0])
    assert_equal(other(*batch), before * np.repeat([0, 1], 8))
    assert_equal(tables(*batch), before)


def test_functions_and_values(device, twin):
    for same in (dk.add, dk.sum, dk.ops.fbgemm.dense_embedding_codegen_lookup_function):
        assert twin(same) is same
    assert (twin(swiglu), twin(increment), twin(dk.ops).dk.add) == (swiglu, increment, dk.add)
    plan = ShardingPlan.balanced([(9, 8)], 2)
    for value in (
        device,
        plan,
        o3.Irreps("2x1o"),
        o3.Irrep("1o"),
        RowwiseAdagrad(),
        dk.language.fma,
    ):
        assert twin(value) == value
    assert twin(dk.OpCheckError("message", "views")).check == "views"
    assert_equal(twin(dk.fuse(abs))(-np.ones(1, "f4")), [1])


def test_layers(device, twin, rng):
    tp = o3.ChannelwiseTensorProduct("2x1o", "1o", "1e", shared_weights=False)
    contraction, graph = o3.SymmetricContraction("2x0e", "2x0e", 2, 1), o3.Graph([0, 1], [1, 1], 2)
    for layer, shapes, more in [
        (o3.TensorProductConv(tp), [(2, 6), (2, 3), (2, 2)], [graph]),
        (o3.Gate("0e", [lambda x: x * x], "0e", [dk.sigmoid], "1o"), [(2, 5)], []),
        (o3.Linear("2x0e", "3x0e", biases=True), [(2, 2), (6,), (3,)], []),
        (contraction, [(1, 2, 1), contraction.weight_shape], [[0]]),
    ]:
        inputs = [rng.standard_normal(shape, "f4") for shape in shapes]
        wanted = layer(*inputs, *more)
        assert_equal(twin(layer)(*inputs, *twin(more)), wanted)


def water():
    atomistic, ase = pytest.importorskip("dpkernels.atomistic"), pytest.importorskip("ase")
    atoms = ase.Atoms("OH", [[0, 0, 0], [0, 0, 1]])
    atoms.calc = atomistic.SevenNetCalculator(DATA / "checkpoints" / "sevennet-v1.safetensors")
    return atoms


def forces_of(atoms):
    atoms.calc.reset()
    return atoms.get_forces()


def test_atoms_with_a_calculator(device, twin):
    atoms = water()
    wanted, model = forces_of(atoms), atoms.calc.model
    assert_equal(forces_of(twin(atoms)), wanted)
    eager = dk.asnumpy(model.predict(model.params, model.prepare(atoms)).forces)
    assert_equal(twin(model.predict(model.params, twin(model.prepare(atoms)))).forces, eager)


@host_only
def test_a_worker_process():
    atoms = water()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert_equal(pool.apply(forces_of, [atoms]), forces_of(atoms))
