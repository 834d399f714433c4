"""Fused kernels serve every batch size, and a bundle serves sizes that its run never had."""

import dpkernels as dk
from dpkernels.kernels.store import lookup
from tests.support import assert_close, host_only, run_python, write_script

PROGRAM = """
import sys
import numpy as np
import dpkernels as dk

def program(x, w):
    centred = dk.pad(x, ((1, 0), (0, 0)))[:-1] - dk.mean(x, 0)
    return dk.sum(dk.max(centred * w, 1) ** 2)

for shape in eval(sys.argv[1]):
    x, w = (np.random.default_rng(0).random(n, "f4") for n in (shape, shape[1]))
    wanted = np.sum(np.max((np.pad(x, ((1, 0), (0, 0)))[:-1] - x.mean(0, "f8")) * w, 1) ** 2)
    np.testing.assert_allclose(dk.jit(program)(x, w), wanted, 1e-4)
"""


def test_new_batch_sizes_need_no_new_kernel(device, rng, monkeypatch):
    def loss(w, x):
        centred = x - dk.mean(x, 1, True)
        return dk.sum(dk.tanh(centred / dk.max(abs(centred), 1, True) * w) - dk.mean(x, 0)) / len(x)

    gradient, w = dk.grad(loss), dk.asarray(rng.standard_normal(24, "f4"))
    batches = [dk.asarray(rng.standard_normal((n, 24), "f4")) for n in (9, 2, 3, 24, 20_011)]
    wanted, compiled = [dk.asnumpy(gradient(w, x)) for x in batches], dk.jit(gradient)
    compiled(w, batches[0])
    monkeypatch.setattr(lookup, "obtain", None)
    for x, expected in zip(batches, wanted):
        assert_close(compiled(w, x), expected, 1e-4)


def test_the_pairs_of_few_points_and_of_many_share_kernels(device, rng, monkeypatch):
    def energy(x):
        return dk.sum(1 / (dk.sum((x[None] - x[:, None]) ** 2, axis=2) + 0.8))

    def pull(x):
        apart = x[None] - x[:, None]
        return dk.sum(apart / (dk.sum(apart * apart, axis=2) + 0.8)[:, :, None], axis=1)

    points = [dk.asarray(rng.standard_normal((n, 3), "f4")) for n in (12, 100, 1031)]
    cases = [(dk.jit(f), [dk.asnumpy(f(x)) for x in points]) for f in (dk.grad(energy), pull)]
    for compiled, _ in cases:
        compiled(points[0])
    monkeypatch.setattr(lookup, "obtain", None)
    for compiled, wanted in cases:
        for x, expected in zip(points, wanted):
            assert_close(compiled(x), expected, 1e-4)


@host_only
def test_without_the_compiler_a_new_class_of_size_runs_unfused(tmp_path):
    script, folder = write_script(tmp_path, PROGRAM), tmp_path / "bundle"
    run_python(
        "-m", "dpkernels", "bundle", "--target", "spirv", "--output", folder, script, "[(5, 20)]"
    )
    alone = "from dpkernels.compiler.service import client; client.available = lambda: False\n"
    settings = {"DPKERNELS_BUNDLE": folder, "DPKERNELS_CACHE": tmp_path / "empty"}
    watching = write_script(
        tmp_path, alone + "import dpkernels.settings as s; s.log = print\n" + PROGRAM, "b.py"
    )
    assert "less fusion" not in run_python(watching, "[(70_000, 33)]", **settings).stdout
    assert "less fusion" in run_python(watching, "[(100, 3), (1, 20)]", **settings).stdout
