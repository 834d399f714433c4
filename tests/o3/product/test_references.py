"""Every reference file of e3nn and MACE, to the second derivative."""

import json

import numpy as np
import pytest

import dpkernels as dk
from dpkernels import o3
from tests.support import DATA, assert_close

FILES = sorted(
    path.stem for path in (DATA / "equivariance").glob("*.npz") if path.stem != "wigner_3j"
)


def build(problem, file):
    kind, options = problem["kind"], problem.get("options", {})
    if kind == "sh":
        return lambda x: o3.spherical_harmonics(
            problem["ls"], x, problem["normalize"], problem["normalization"]
        )
    if kind == "linear":
        return o3.Linear(problem["irreps_in"], problem["irreps_out"], **options)
    if kind == "symcon":
        shape = [problem[key] for key in ("irreps_in", "irreps_out", "correlation", "num_elements")]
        layer = o3.SymmetricContraction(*shape, cg_signs=problem["cg_signs"])
        assert layer.path_counts == problem["path_counts"]
        return lambda x, w: layer(x, w, file["species"])
    shape = [problem[key] for key in ("irreps_in1", "irreps_in2", "irreps_out", "instructions")]
    tp = o3.TensorProduct(*shape, **options, layout=problem["layout"], cg_signs=problem["cg_signs"])
    assert tp.weight_numel == problem["weight_numel"]
    if kind == "tp":
        return tp
    return lambda x, y, w: o3.TensorProductConv(tp)(
        x, y, w, file["rows"], file["cols"], file.get("sender_perm")
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
@pytest.mark.parametrize("name", FILES)
def test_values_and_two_derivatives(device, name, dtype, tolerance):
    file = dict(np.load(DATA / "equivariance" / f"{name}.npz"))
    function = build(json.loads(str(file["problem"])), file)
    names = [each for each in ("x", "y", "w", "b") if each in file]

    def given(key):
        return dk.asarray(file[key], dtype)

    def check(got, key):
        assert got.dtype == dtype
        assert_close(got, file[key], 1e-5 if file[key].dtype == np.float32 else tolerance)

    def backward(inputs, cotangent):
        out, pullback = dk.vjp(function, *inputs)
        return pullback(cotangent), out

    gradients, pullback, out = dk.vjp(
        backward, list(map(given, names)), given("grad_output"), has_aux=True
    )
    second, for_cotangent = pullback(tuple(given(f"dd{each}") for each in names))
    check(out, "expected")
    check(for_cotangent, "expected_dd_grad_output")
    for each, first_order, second_order in zip(names, gradients, second):
        check(first_order, f"expected_grad_{each}")
        check(second_order, f"expected_dd_{each}")


def test_wigner_3j():
    file = np.load(DATA / "equivariance" / "wigner_3j.npz")
    keys = [key for key in file if key.startswith("w3j_")]
    assert len(keys) > 50
    for key in keys:
        assert_close(o3.wigner_3j(*map(int, key.split("_")[1:])), file[key], 1e-13)
