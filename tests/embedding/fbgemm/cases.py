"""The inputs of lookups.npz, which holds what FBGEMM makes of them."""

import numpy as np

# Each table has two features, as FBGEMM's CPU build forgets the decay of those with one.
SHAPES, MAPPING = [(40, 4), (9, 132)], [0, 0, 1, 1]
_ROWWISE = ("EXACT_ROWWISE_ADAGRAD", "RowwiseAdagrad")
OPTIMIZERS = {  # FBGEMM's name, the settings, and ours
    "sgd": ("EXACT_SGD", {"lr": 0.1}, "SGD"),
    "adagrad": ("EXACT_ADAGRAD", {"lr": 0.1, "eps": 1e-3}, "Adagrad"),
    "adam": ("ADAM", {"lr": 0.1, "eps": 1e-12}, "Adam"),
    "clipped": (_ROWWISE[0], {"lr": 0.1, "eps": 1e-3, "max_gradient": 0.5}, None),
    **{
        f"rowwise{mode}": (
            _ROWWISE[0],
            {"lr": 0.1, "eps": 1e-3, "weight_decay": 0.2, "weight_decay_mode": mode},
            _ROWWISE[1],
        )
        for mode in range(3)
    },
}
SERVED_CALLS = [(0, False), (0, True), (1, False), (1, True), (2, False)]  # pooling, and weighted
INFOS = [(1, 1), (2048, 26), (2**26 - 1, 63), (5, 64), (2**27, 3)]
TORCH_TYPES = (
    "float64", "float16", "bfloat16", "float8_e4m3fn", "int32", "int16", "int8", "uint8", "uint64",
    "bool", "complex64",
)  # fmt: skip


def _batch(rng, rows, size):
    lengths = rng.integers(0, 6, (len(rows), size))
    indices = np.concatenate([rng.integers(n, size=x.sum()) for n, x in zip(rows, lengths)])
    return indices, np.cumsum([0, *lengths.ravel()]), rng.uniform(0.5, 2, len(indices)).astype("f4")


def first_weights():
    return [np.random.default_rng(0).standard_normal(shape, "f4") for shape in SHAPES]


def training_batches():
    rng = np.random.default_rng(1)
    for size in (3, 1, 12):
        yield rng.standard_normal((size, 272), "f4"), *_batch(rng, [40, 40, 9, 9], size)


def served_matrices():
    """By their bits."""
    return {n: np.random.default_rng(n).standard_normal((7, 16), "f4") for n in (4, 32, 8, 2, 16)}


def served_batch():
    """With pruned rows."""
    indices, offsets, factors = _batch(np.random.default_rng(2), [8] * 5, 4)
    return (indices - 1).astype("i4"), offsets.astype("i4"), factors


def stray_batch(seed):
    """The tables' rows, indices, offsets, and for every third seed each feature's first bag."""
    rng, kind = np.random.default_rng(seed), ("i4", "i8")[seed % 2]
    indices, offsets, _ = _batch(rng, [9, 5, 30], 20)
    for array, low, high in ((indices, -3, 12), (offsets, -5, 200)):
        array[rng.integers(len(array), size=seed // 2)] = rng.integers(low, high, seed // 2)
    offsets[-1] += seed == 5
    first_bags = None if seed % 3 else np.array([0, 7, 7, 60], "i4")
    return np.array([9, 5, 30]), indices.astype(kind), offsets.astype(kind), first_bags


def fbgemms(name):
    from tests.support import DATA

    with np.load(DATA / "lookups.npz") as file:
        return [file[key] for key in file if key.startswith(f"{name}.")]
