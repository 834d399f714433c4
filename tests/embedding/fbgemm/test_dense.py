import ml_dtypes
import numpy as np
import pytest

import dpkernels as dk
from tests.support import DATA, assert_equal

lookup = dk.ops.fbgemm.dense_embedding_codegen_lookup_function
CASES = sorted(path.stem for path in (DATA / "embedding").glob("*.npz"))
ROUNDING = {"float32": 0, "float16": 2**-10, "bfloat16": 2**-7}


def load(name):
    file = dict(np.load(DATA / "embedding" / f"{name}.npz"))
    results = {
        key: file.pop(key) for key in list(file) if key.startswith(("expected", "grad_", "source"))
    }
    return {key: value.item() if value.ndim == 0 else value for key, value in file.items()}, results


def check(got, wanted):
    assert got.shape == wanted.shape
    margin = 1e-5 * max(1, np.abs(wanted).max(initial=0))
    np.testing.assert_allclose(
        got.astype("f8"), wanted.astype("f8"), ROUNDING[got.dtype.name], margin
    )


@pytest.mark.parametrize("name", CASES)
def test_reference_case_with_gradients(device, name):
    arguments, results = load(name)
    reals = {
        key: arguments.pop(key) for key in ("dev_weights", "indice_weights") if key in arguments
    }
    out, pullback = dk.vjp(lambda reals: lookup(**reals, **arguments), reals)
    assert (
        out.dtype.name
        == {0: "float32", 1: "float16", 5: "bfloat16"}[arguments.get("output_dtype", 0)]
    )
    check(out, results["expected"])
    (gradients,) = pullback(results["grad_output"].astype(out.dtype))
    for key, gradient in gradients.items():
        assert gradient.dtype == reals[key].dtype
        check(gradient, results[f"expected_grad_{key}"])


def test_device_callers_get_bfloat16_as_bits(device):
    arguments, results = load("12_bf16_output")
    placed = {
        key: dk.asarray(value) if isinstance(value, np.ndarray) else value
        for key, value in arguments.items()
    }
    bits = lookup(**placed)
    assert bits.dtype == np.uint16
    assert lookup(**arguments).dtype == ml_dtypes.bfloat16
    check(dk.asnumpy(bits, dtype="bfloat16"), results["expected"])
    with pytest.raises(TypeError, match="bfloat16"):
        dk.grad(lambda w: lookup(**{**placed, "dev_weights": w}).astype("f4").sum())(
            placed["dev_weights"]
        )


def small(**changes):
    arguments = {
        "dev_weights": np.arange(40, dtype="f4"),
        "weights_offsets": np.array([0, 16]),
        "D_offsets": np.array([0, 8, 16], "i4"),
        "total_D": 16,
        "max_D": 8,
        "hash_size_cumsum": np.array([0, 2, 5]),
        "total_hash_size_bits": 3,
        "indices": np.array([0, 1, 2]),
        "offsets": np.array([0, 2, 3]),
        "pooling_mode": 0,
        "indice_weights": None,
        "feature_requires_grad": None,
    }
    return {
        **arguments,
        **{
            key: np.array(value) if isinstance(value, list) else value
            for key, value in changes.items()
        },
    }


def test_arguments_by_position(device):
    assert_equal(lookup(*small().values()), [[*range(8, 24, 2), *range(32, 40)]])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"indices": [0, 2, 2]}, IndexError, r"indices\[1\] is 2 .* 2 rows"),
        ({"indices": [0, 1, 3]}, IndexError, r"indices\[2\] is 3"),
        ({"indices": [-1, 1, 2]}, IndexError, r"indices\[0\] is -1"),
        ({"indices": [0, 2**62, 2]}, IndexError, r"indices\[1\]"),
        ({"indices": [0, 2, 2], "pooling_mode": 2}, IndexError, r"indices\[1\]"),
        ({"offsets": [0, 2, 0]}, ValueError, "must not fall"),
        ({"offsets": [0, 2**40, 3]}, ValueError, "must not fall"),
        ({"offsets": [0, 1, 2]}, ValueError, "must end at the number of indices, 3"),
        ({"offsets": [1, 2, 3]}, ValueError, "must start at 0"),
        ({"offsets": [0, 3]}, ValueError, "features x batch"),
        ({"weights_offsets": [0, 17]}, ValueError, "does not fit dev_weights"),
        ({"weights_offsets": [0, 8]}, ValueError, "overlap"),
        ({"total_D": 12}, ValueError, "total_D is 12"),
        ({"pooling_mode": 3}, ValueError, "pooling_mode"),
        ({"output_dtype": 2}, NotImplementedError, "8-bit"),
        ({"dev_weights": np.zeros(40)}, TypeError, "float64"),
        ({"indices": [0.0, 1.0, 2.0]}, TypeError, "indices must hold integers"),
        ({"indice_weights": np.ones(2, "f4")}, ValueError, "indice_weights has shape"),
        ({"B_offsets": [0, 1, 2]}, ValueError, "vbe_B_offsets_rank_per_feature is missing"),
    ],
)
def test_bad_index_or_argument(device, changes, error, message):
    with pytest.raises(error, match=message):
        lookup(**small(**changes))
    assert lookup(**small()).shape == (1, 16)


def test_address_past_two_to_the_31_with_int32_indices(device):
    rows, width = 2**28 + 8, 8
    weights = dk.empty(rows * width, "float16")
    dk.copy(np.arange(width, dtype="f2"), out=weights[-width:])
    changes = {
        "dev_weights": weights,
        "weights_offsets": [0],
        "D_offsets": [0, width],
        "total_D": width,
    }
    batch = {"indices": np.array([rows - 1], "i4"), "offsets": np.array([0, 1], "i4")}
    assert_equal(
        lookup(**small(**changes, **batch, hash_size_cumsum=[0, rows])), [np.arange(width)]
    )


def test_the_tables_are_guarded_only_if_the_gradient_reads_them(device):
    weights, *middle, factors, mask = lookup.samples()[0]
    weights, factors = dk.asarray(weights), dk.asarray(factors)
    out, of_tables = dk.vjp(lambda w: lookup(w, *middle, factors, mask), weights)
    _, of_factors = dk.vjp(lambda f: lookup(weights, *middle, f, mask), factors)
    wanted = dk.asnumpy(of_tables(out)[0])
    weights[:] = 0
    assert_equal(of_tables(out)[0], wanted)
    with pytest.raises(RuntimeError, match="overwritten"):
        of_factors(out)
