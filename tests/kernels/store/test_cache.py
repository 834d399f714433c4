"""The disk cache and bundles, through real processes."""

import importlib
import json
import linecache
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import dpkernels as dk
from dpkernels import o3
from dpkernels.kernels.store import cache, lookup
from tests.support import (
    assert_equal,
    environment,
    host_only,
    not_on_windows,
    run_python,
    write_script,
)

pytestmark = host_only

SCRIPT = """
    import sys
    import dpkernels as dk

    @dk.kernel
    def fill(item, x):
        x[item.get_id(0)] = 7

    x = dk.empty(3)
    dk.launch(fill, 3, x)
    print(dk.asnumpy(x).sum(), "numba" in sys.modules)
    sys.exit(int(sys.argv[1]) if sys.argv[1:] else 0)
"""


def fill(item, x):
    x[item.get_id(0)] = 5


def run_fresh_kernel():
    x = dk.empty(3)
    dk.launch(dk.kernel(fill), 3, x)
    assert_equal(x, [5, 5, 5])


def test_four_processes_compile_at_once_and_a_later_one_needs_no_numba(tmp_path):
    script, variables = write_script(tmp_path, SCRIPT), {"DPKERNELS_CACHE": tmp_path / "cache"}
    running = [
        subprocess.Popen(
            [sys.executable, script], env=environment(**variables), stdout=subprocess.PIPE
        )
        for _ in range(4)
    ]
    assert [process.communicate()[0][:4] for process in running] == [b"21.0"] * 4
    assert len([x for x in (tmp_path / "cache").iterdir() if x.suffix != ".kernel-build"]) == 1
    assert run_python(script, **variables).stdout == "21.0 False\n"


@not_on_windows("kept machine code")
def test_the_driver_builds_a_kernel_once_for_each_processor(tmp_path, monkeypatch):
    from dpkernels.runtime.sycl import machine_code

    builds, extracted = [], machine_code._extracted
    monkeypatch.setenv("DPKERNELS_CACHE", str(tmp_path))
    monkeypatch.setattr(machine_code, "_extracted", lambda new: builds.append(1) or extracted(new))

    def builds_so_far():
        monkeypatch.setattr(sys.modules["dpkernels.kernels.kernel"], "_built", {})
        run_fresh_kernel()
        return len(builds)

    assert (builds_so_far(), builds_so_far()) == (1, 1)
    (path,) = tmp_path.glob("*.kernel-build")
    path.write_bytes(path.read_bytes()[:-1])
    assert (builds_so_far(), builds_so_far()) == (2, 2)
    with pytest.raises(dk.CompileError):
        machine_code._program(driver := dk.device()._driver, driver.context, b"no code", False)
    monkeypatch.setattr(machine_code, "_machine", lambda driver: "another")
    assert builds_so_far() == 3


_BUILD_OFTEN = """
import resource, types
import dpkernels as dk
from dpkernels.kernels.store import cache
from dpkernels.runtime.sycl import machine_code

code = cache.read({key!r}).code
nothing = types.SimpleNamespace(get=lambda key: None, put=lambda key, built: None)
for count in (5, 20):
    for _ in range(count):
        machine_code.built(dk.device()._driver, code, nothing)
    print(int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize())
"""


@not_on_windows("kept machine code")
def test_a_new_kernel_holds_less_than_a_megabyte(tmp_path, monkeypatch):
    monkeypatch.setenv("DPKERNELS_CACHE", str(tmp_path))
    run_fresh_kernel()
    (path,) = tmp_path.glob("*.kernel")
    before, after = map(int, run_python("-c", _BUILD_OFTEN.format(key=path.stem)).stdout.split())
    assert after - before < 20e6


def test_damaged_or_unwritable_caches_cost_a_recompile(tmp_path, monkeypatch):
    monkeypatch.setenv("DPKERNELS_CACHE", str(tmp_path))
    run_fresh_kernel()
    (path,) = tmp_path.glob("*.kernel")
    whole = path.read_bytes()
    for damaged in (
        b"",
        whole[:50],
        whole[:-8],
        b"[]\n",
        whole.replace(b'"written": [0]', b'"written": []'),
    ):
        path.write_bytes(damaged)
        run_fresh_kernel()
        assert cache.read(path.stem) is not None
    monkeypatch.setenv("DPKERNELS_CACHE", str(path / "below a file"))
    run_fresh_kernel()


def test_keys_do_not_depend_on_batch_sizes(device, monkeypatch):
    tables = dk.embedding.TableBatchedEmbedding([(9, 8)])
    conv = o3.TensorProductConv(
        o3.ChannelwiseTensorProduct("2x1o", "1o", "1e", shared_weights=False)
    )

    def work(n):
        x, ids = np.ones((n, 6), "f4"), np.zeros(n, int)
        dk.grad(lambda x: dk.sum(dk.softmax(dk.muladd(x, x[0], 1.0)) * dk.mean(x, 0)))(x)
        dk.sum(x.astype("f2"))
        tables.step(tables(ids, np.arange(n + 1)), ids, np.arange(n + 1))
        dk.grad(lambda x: dk.sum(conv(x, x[:, :3], x[:, :2], ids, ids)))(x)

    work(3)
    monkeypatch.setattr(lookup, "obtain", lambda name, *rest: pytest.fail(f"{name} has a new key"))
    for n in (1, 2, 40_000):
        work(n)


def test_a_bundle_serves_a_process_without_the_compiler(tmp_path):
    folder, script = tmp_path / "bundle", write_script(tmp_path, SCRIPT)
    assert (
        run_python(
            "-m",
            "dpkernels",
            "bundle",
            "--target",
            "spirv",
            "--output",
            folder,
            script,
            3,
            check=False,
        ).returncode
        == 3
    )
    runner = (
        "import runpy, sys; sys.modules['numba_dpex'] = None; sys.argv.pop(0); "
        "runpy.run_path(sys.argv[0])"
    )
    variables = {
        "DPKERNELS_BUNDLE": folder,
        "DPKERNELS_CACHE": tmp_path / "none",
        "DPKERNELS_COMPILER": tmp_path,
    }
    assert run_python("-c", runner, script, **variables).stdout == "21.0 False\n"

    def refusal(script):
        message = run_python("-c", runner, script, check=False, **variables).stderr.splitlines()[-1]
        assert f"dpkernels bundle --target spirv --output {folder}" in message
        return message

    assert "is not in the bundle" in refusal(
        write_script(tmp_path, SCRIPT.replace("7", "8"), "edited.py")
    )
    (binary,) = folder.glob("*.spv")
    binary.write_bytes(binary.read_bytes()[:-4])
    assert "checksum" in refusal(script)
    index = json.loads((folder / "index.json").read_text())
    (folder / "index.json").write_text(json.dumps({**index, "compiler": "0.0.1"}))
    assert "another version" in refusal(script)


def test_a_compiled_function_runs_from_a_bundle_at_another_size(tmp_path):
    text = """
        import sys
        if sys.argv[1] != "2":
            sys.modules["numba_dpex"] = None
        import dpkernels as dk

        step = dk.jit(dk.grad(lambda x, k: dk.sum(dk.tanh(x * k) + x)))
        print(dk.asnumpy(step(dk.zeros((int(sys.argv[1]), 3)), 2.0)).sum())
    """
    folder, script = tmp_path / "bundle", write_script(tmp_path, text)
    run_python("-m", "dpkernels", "bundle", "--target", "spirv", "--output", folder, script, 2)
    empty = {"DPKERNELS_CACHE": tmp_path / "none", "DPKERNELS_COMPILER": tmp_path}
    assert run_python(script, 50_000, DPKERNELS_BUNDLE=folder, **empty).stdout == "450000.0\n"


def test_kernels_in_a_command_line_program(tmp_path):
    program = textwrap.dedent(SCRIPT).replace("sys.exit", "print")
    printed = run_python("-c", program + program.replace("7", "9"), DPKERNELS_CACHE=tmp_path).stdout
    assert printed.split()[::3] == ["21.0", "27.0"]


EDITED = """
    import dpkernels as dk

    def value():
        return {}

    @dk.kernel
    def fill(item, x):
        x[0] = value() + {}
"""


def test_a_kernel_is_the_text_that_was_imported(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    x = dk.zeros(1)

    def launched():
        dk.launch(module.fill, 1, x)
        return dk.asnumpy(x)[0]

    write_script(tmp_path, EDITED.format(1, 10), "edited.py")
    module = importlib.import_module("edited")
    assert launched() == 11
    write_script(tmp_path, EDITED.format(20, 200), "edited.py")
    assert launched() == 11
    importlib.reload(module)
    assert launched() == 220
    write_script(tmp_path, EDITED.format(300, 3000), "edited.py")
    importlib.reload(module)
    write_script(tmp_path, EDITED.format(4000, 3000), "edited.py")
    linecache.clearcache()
    with pytest.raises(dk.CompileError, match=r"value in .*edited.py is not what Python imported"):
        launched()


def test_equal_kernels_and_layers_are_built_once(monkeypatch):
    def work():
        run_fresh_kernel()
        layer = o3.SymmetricContraction("2x0e", "2x0e", 2, 1)
        layer(np.ones((1, 2, 1), "f4"), np.ones(layer.weight_shape, "f4"), [0])

    work()
    monkeypatch.setattr(type(dk.device()), "load", lambda *given: pytest.fail("built again"))
    work()
