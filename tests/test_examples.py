"""The examples and the documentation's code, run as a user would."""

import re

import pytest

import dpkernels as dk
from tests.support import ROOT, host_only, run_python, run_ranks, sevennet_checkpoint

pytestmark = host_only
EXAMPLES = ROOT / "examples"
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text()
]


def numbers(pattern, text):
    return [float(each) for each in re.findall(pattern, text)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_snippets_run_as_one_script(page, tmp_path):
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    if "build/sevennet" in code:
        code = code.replace("build/sevennet/sevennet-0.pth", str(sevennet_checkpoint("sevennet-0")))
    (tmp_path / "page.py").write_text(code)
    assert "assert" in code or "opcheck" in code
    run_python("page.py", cwd=tmp_path)


def test_every_public_name_is_documented():
    manual = " ".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    names = [name for module in (dk, dk.language, dk.embedding, dk.o3) for name in module.__all__]
    assert [name for name in names if not re.search(rf"\b{name}\b", manual)] == []


def test_the_conda_recipe_has_this_version():
    assert f"version: {dk.__version__}\n" in (ROOT / "conda" / "recipe.yaml").read_text()


def test_demo_and_device_list():
    printed = run_python(EXAMPLES / "demo.py").stdout
    assert len(numbers(r"error (\S+) against NumPy", printed)) == 3
    assert re.search(r"finally' -> (try|exceptions)", printed)
    assert (
        run_python(EXAMPLES / "list_devices.py").stdout.count("Filter string   opencl:cpu:0") == 3
    )


def test_the_classifier_beats_the_baseline(tmp_path):
    accuracy, baseline = numbers(
        r"([\d.]+)%",
        run_python(EXAMPLES / "classify_docstrings.py", "--epochs", 2, cwd=tmp_path).stdout,
    )[-2:]
    assert accuracy > 2 * baseline
    assert (tmp_path / "docstring_loss.png").exists()


def test_dynamics_conserve_energy_and_relaxing_lowers_it(tmp_path):
    (tmp_path / "water.xyz").write_text("3\n\nO 0 0 0\nH 0 0 1.05\nH 0.95 0 -0.2\n")
    command = [
        EXAMPLES / "simulate.py",
        sevennet_checkpoint("sevennet-0"),
        "water.xyz",
        "--steps",
        15,
    ]
    printed = run_python(*command, "--timestep", 0.25, cwd=tmp_path).stdout
    assert numbers(r"within (\S+)", printed)[0] < 0.02 * numbers(r"moved by (\S+)", printed)[0]
    assert (
        numbers(
            r"\bconverged: the energy fell by (\S+)",
            run_python(*command, "--relax", cwd=tmp_path).stdout,
        )[0]
        > 10
    )
    assert {path.name for path in (tmp_path / "simulation").iterdir()} == {
        "energy.png",
        "trajectory.traj",
    }


def test_fine_tuning_lowers_the_force_error(tmp_path):
    printed = run_python(
        EXAMPLES / "finetune.py", sevennet_checkpoint("sevennet-0"), "--steps", 4, cwd=tmp_path
    ).stdout
    before, after, loaded = numbers(r"error (\S+) meV", printed)
    assert loaded == after < before


def test_the_sharded_model_learns():
    losses = numbers(r"loss (\S+)", run_ranks(2, "examples.dlrm", "--steps", 40).stdout)
    assert losses[-1] < 0.9 * losses[0]
