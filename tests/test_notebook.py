"""Cells that are run, edited and run again, in a real IPython kernel."""

import re

import pytest

from tests.support import environment, host_only

pytestmark = host_only
OP = """
@dk.kernel
def scale_kernel(item, x, out):
    out[item.get_id(0)] = {factor} * x[item.get_id(0)]

@dk.custom_op("notebook::scale")
def {name}(x: dk.Array) -> dk.Array:
    dk.launch(scale_kernel, x.size, x, out := dk.empty_like(x))
    return out
"""
RULE = "dk.ops.notebook.scale.register_vjp(lambda grad, out, x: ({} * grad,));"
SHOW = "print(dk.asnumpy({}(x)).tolist())"


@pytest.fixture
def cell(tmp_path):
    """Runs a cell, and gives what it printed or its error."""
    start = pytest.importorskip("jupyter_client.manager").start_new_kernel
    manager, client = start(env=environment(IPYTHONDIR=tmp_path), cwd=str(tmp_path))

    def run(code):
        shown = []
        reply = client.execute_interactive(code, output_hook=shown.append, timeout=600)["content"]
        printed = [x["content"]["text"] for x in shown if x["content"].get("name") == "stdout"]
        return reply.get("evalue", "".join(printed)).strip()

    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_an_afternoon_in_a_notebook(cell):
    assert cell("import dpkernels as dk\nx = dk.ones(2)") == ""
    assert cell(OP.format(factor=2, name="scale")) == cell(RULE.format(2)) == ""
    cell("step = dk.jit(lambda x: dk.ops.notebook.scale(x) + 1)")
    cell("slope = dk.jit(dk.grad(lambda x: dk.sum(dk.ops.notebook.scale(x))))")
    assert (cell(SHOW.format("step")), cell(SHOW.format("slope"))) == ("[3.0, 3.0]", "[2.0, 2.0]")
    for factor, name in [(2, "scale"), (3, "scale"), (4, "renamed")]:
        assert cell(OP.format(factor=factor, name=name)) == ""
        assert cell(SHOW.format(name)) == str([float(factor)] * 2)
        assert cell(SHOW.format("step")) == str([factor + 1.0] * 2)
    assert "register_vjp" in cell(SHOW.format("slope"))
    for factor in (5, 4):
        cell(RULE.format(factor))
        assert cell(SHOW.format("slope")) == str([float(factor)] * 2)

    replacing = OP.format(factor=2, name="add").replace("notebook::scale", "dk::add")
    assert "already registered, by dpkernels itself" in cell(replacing)
    kernel = "@dk.kernel\ndef shown(item, x):\n    {}\ndk.launch(shown, 2, x)"
    assert cell(kernel.format("print(item.get_id(0), x[0])")) == "0 1.0\n1 1.0"
    assert re.search(r"math.exp\n.*line 3\n +x\[0\] = dk", cell(kernel.format("x[0] = dk.exp(1)")))
