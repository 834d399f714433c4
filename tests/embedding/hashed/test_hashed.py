import copy
import pickle

import numpy as np
import pytest

import dpkernels as dk
from dpkernels.embedding import SGD, Adam, HashedEmbedding, QuantizedHashedEmbedding
from dpkernels.embedding.hashed.store import LAST_TICK
from tests.support import DATA, assert_close, assert_equal

IDS, OFFSETS = np.array([5, -(2**63), 5, 2**62, 0]), np.array([0, 2, 2, 5])
FACTORS, GRAD = np.float32([1, 2, 0.5, -1, 3]), np.arange(24, dtype="f4").reshape(3, 8) / 9


def step_on(tables, *ids):
    tables.step(np.ones((1, 8), "f4"), np.array(ids), [0, len(ids)])


def state_of(tables):
    arrays = tables.ids + tables.weights + tables.optimizer_state
    return [dk.asnumpy(each).tobytes() for each in arrays]


def held(tables):
    return sorted(dk.asnumpy(tables.ids[0]).tolist())


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_start_depends_on_the_id_and_the_seed_alone(device, dtype):
    ids, options = np.arange(-500, 500) << 20, {"pooling": "none", "dtype": dtype}
    first, other = (HashedEmbedding([8], seed=seed, **options) for seed in (3, 4))
    starts = first(ids, [0, 1000])
    assert first.counts == (0,) and len(np.unique(starts, axis=0)) == 1000
    assert np.abs(starts).max() <= 0.01001 and starts.std() == pytest.approx(0.01 / 3**0.5, 0.05)
    assert abs(np.corrcoef(starts.ravel(), other(ids, [0, 1000]).ravel())[0, 1]) < 0.05
    later = HashedEmbedding([8], seed=3, capacity=2000, optimizer=SGD(0), **options)
    later.step(np.ones((1000, 8), "f4"), ids[::-1], [0, 1000])
    assert_equal(later(ids, [0, 1000]), starts)
    assert_equal(later.ids[0], ids[::-1])
    assert not HashedEmbedding([8], initial_bound=0, **options)(ids, [0, 1000]).any()


def test_one_trace_serves_every_size_of_the_tables(device, rng):
    tables, plain = (
        HashedEmbedding([8], optimizer=Adam(0.1), bad_indices="ignore") for _ in range(2)
    )
    traces = []

    def train(tables, ids, offsets):
        tables.step(dk.tanh(tables(ids, offsets, padded=True)) + 1, ids, offsets, padded=True)
        return tables(ids, offsets, padded=True)

    compiled = dk.jit(lambda *batch: (traces.append(0), train(tables, *batch))[1])
    for rate in (0.1, 0.2, 0.05, 0.1):
        tables.optimizer.lr = plain.optimizer.lr = rate
        batch = (rng.integers(0, 5000, 1500), np.array([0, 700, 1400]))
        assert_close(compiled(*batch), train(plain, *batch))
    assert len(traces) == 1 and tables.counts == plain.counts and plain.counts[0] > 3000
    ids, offsets = dk.asarray(rng.integers(0, 9000, (3, 1500))), dk.asarray(batch[1])
    found = dk.scan(lambda _, own: (None, train(tables, own, offsets)), None, ids)[1]
    assert_close(found, [dk.asnumpy(train(plain, own, offsets)) for own in ids])
    with pytest.raises(TypeError, match=r"HashedEmbedding\.weights cannot be used under"):
        dk.jit(lambda: tables.weights[0] * 2)()


def test_sample_weights_have_a_gradient_for_known_and_unknown_ids(device):
    tables = HashedEmbedding([8], pooling="mean", initial_bound=1)
    step_on(tables, 5, 0)

    def loss(factors):
        return dk.sum(tables(IDS, OFFSETS, factors) * GRAD)

    wanted = copy.deepcopy(tables).step(GRAD, IDS, OFFSETS, FACTORS)
    for gradient in (dk.grad(loss), dk.jit(dk.grad(loss)), dk.grad(dk.jit(loss)), dk.jacfwd(loss)):
        assert_close(gradient(FACTORS), wanted)
    both = np.stack([IDS, IDS + 5])
    assert_equal(
        dk.vmap(lambda ids: tables(ids, OFFSETS))(both), [tables(x, OFFSETS) for x in both]
    )
    with pytest.raises(RuntimeError, match="before a step"):
        dk.grad(lambda factors: (loss(factors), step_on(tables, 9))[0])(FACTORS)


def test_the_least_recently_used_go_even_when_the_clock_runs_out(device):
    tables = HashedEmbedding([8], capacity=3)
    tables._store.clock = LAST_TICK - 3
    for each in (30, 20, 10, 30, 40):
        step_on(tables, each)
        tables([20], [0, 1])
    assert held(tables) == [10, 30, 40]
    step_on(tables, 50, 10, 60, 50)
    assert held(tables) == [10, 50, 60]
    assert_equal(tables([30], [0, 1]), HashedEmbedding([8])([30], [0, 1]))


def test_a_refused_step_changes_nothing(device):
    tables = HashedEmbedding([8], capacity=3, optimizer=Adam())
    step_on(tables, 1, 2)
    before = state_of(tables)
    for step in (tables.step, dk.jit(tables.step)):
        for batch, error, message in [
            ((GRAD, IDS, OFFSETS), ValueError, "4 distinct ids for table 0"),
            ((GRAD[:1], np.array([1, 2, 7, 8]), np.array([0, 4])), ValueError, "4 distinct"),
            ((GRAD, IDS * 0, np.array([0, 9, 2, 5])), ValueError, "must not fall"),
            ((GRAD[:2], IDS * 0, OFFSETS), ValueError, "gradient has shape"),
            ((GRAD, FACTORS, OFFSETS), TypeError, "must hold integers"),
        ]:
            with pytest.raises(error, match=message):
                step(*batch)
    assert state_of(tables) == before


def test_offsets_are_repaired_and_ids_are_left_alone(device):
    tables = HashedEmbedding([8], bad_indices="warn")
    with pytest.warns(RuntimeWarning, match="0 indices and 1 offsets"):
        assert_equal(tables(IDS, [0, 2, 1, 5]), tables(IDS, OFFSETS))


@pytest.mark.parametrize(
    ("widths", "options", "message"),
    [
        ([(100, 8)], {}, "list of widths"),
        ([0], {}, "positive widths"),
        ([8], {"capacity": 0}, "at least 1"),
        ([8], {"capacity": [5, 5]}, "each of 1 tables"),
        ([8], {"capacity": 1e6}, "must be an integer"),
        ([8], {"initial_bound": np.nan}, "initial_bound"),
    ],
)
def test_bad_settings(widths, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        HashedEmbedding(widths, **options)


def test_resumed_and_copied_tables_go_on_bit_for_bit(device, rng, tmp_path):
    tables = HashedEmbedding([8, 8], dtype="float16", capacity=[2500, None], optimizer=Adam(0.01))
    batches = [
        (GRAD[:2].reshape(1, 16), rng.integers(0, 9000, 1600), [0, 900, 1600]) for _ in range(8)
    ]
    for batch in batches[:4]:
        tables.step(*batch)
    tables.save(tmp_path / "alone")
    dk.save(tmp_path / "tree", {"tables": tables})
    twins = [HashedEmbedding.load(tmp_path / "alone"), dk.load(tmp_path / "tree")["tables"]]
    twins += [copy.deepcopy(tables), pickle.loads(pickle.dumps(tables))]
    for each in (tables, *twins):
        for batch in batches[4:]:
            each.step(*batch)
        assert state_of(each) == state_of(tables)
    before = state_of(tables)
    for room in (0, 10_000):
        tables.reserve(room)
        assert state_of(tables) == before


def test_pretrained_rows_are_quantised_and_served_by_id(device, rng, tmp_path):
    matrix, ids = rng.standard_normal((3, 8), "f4"), np.array([2**64 - 1, 5, 2**63], "u8")
    tables = HashedEmbedding.from_pretrained([matrix, matrix[:0]], [ids, []], feature_table_map=[0])
    assert_equal(tables(np.array([5, -1], "i4"), [0, 1, 2]), matrix[[1, 0]])
    tables.quantize(8).save(tmp_path / "small")
    small = QuantizedHashedEmbedding.load(tmp_path / "small")
    for each in (small, dk.jit(small), pickle.loads(pickle.dumps(small))):
        assert_close(each(IDS, OFFSETS, FACTORS), tables(IDS, OFFSETS, FACTORS), 0.01)
    assert_equal(small([77], [0, 1]), tables([77], [0, 1]))
    assert_close(small.dequantize()[0], matrix, 0.01)
    assert_equal(small.ids[0], ids.view("i8"))
    with pytest.raises(ValueError, match=r"ids\[0\] holds 5 twice"):
        HashedEmbedding.from_pretrained([matrix], [[5, 6, 5]])


def test_stored_tables_open(device):
    """Ids 7 and -1 have had one step of SGD(1) on a gradient of ones, with seed 1."""
    folder, batch = DATA / "checkpoints", ([7, -1, 8], [0, 1, 2, 3])
    wanted = HashedEmbedding([4], seed=1)(*batch) - [[1], [1], [0]]
    assert wanted[2] == pytest.approx([0.0087024, -0.0077671, 0.0071989, -0.0051891], abs=1e-7)
    tree = dk.load(folder / "tree-v2-tables.safetensors")
    for tables in (
        HashedEmbedding.load(folder / "hashed-v1.safetensors"),
        HashedEmbedding.load(folder / "hashed-sharded-v1"),
        QuantizedHashedEmbedding.load(folder / "hashed-quantized-v1.safetensors"),
        tree["hashed"],
        tree["small"][1],
    ):
        assert_close(tables(*batch), wanted, 1e-4)
    for tables in (tree["plain"], tree["small"][0]):
        assert_close(tables([1], [0, 1]), [[4, 5, 6, 7]])
