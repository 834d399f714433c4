"""The examples and the documentation's code, run as a user would."""

import json
import operator
import re

import numpy as np
import pytest

import dpkernels as dk
from tests.support import ROOT, host_only, run_python, run_ranks, sevennet_checkpoint

pytestmark = host_only
EXAMPLES = ROOT / "examples"
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text("utf-8") and page.name != "start.md"
]


def numbers(pattern, text):
    return [float(each) for each in re.findall(pattern, text)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_snippets_run_as_one_script(page, tmp_path):
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    if "build/sevennet" in code:
        code = code.replace(
            "build/sevennet/sevennet-0.pth", sevennet_checkpoint("sevennet-0").as_posix()
        )
    (tmp_path / "page.py").write_text(code, "utf-8")
    assert "assert" in code or "opcheck" in code
    run_python("page.py", cwd=tmp_path)


def test_every_public_name_is_documented():
    manual = " ".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    modules = [dk, dk.language, dk.embedding, dk.o3, dk.linalg, dk.nn, dk.optim, dk.random]
    modules += [dk.fft, dk.special]
    names = [name for module in modules for name in module.__all__]
    assert [name for name in names if not re.search(rf"\b{name}\b", manual)] == []


def test_every_name_that_the_manual_calls_exists():
    manual = " ".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    for path in set(re.findall(r"`dk\.([\w.]*\w)", manual)) - {"ops.namespace.name"}:
        assert operator.attrgetter(path)(dk) is not None


def test_the_gallery_has_every_example():
    gallery = (ROOT / "docs" / "examples.md").read_text("utf-8")
    assert [x.name for x in EXAMPLES.glob("*.py") if f"(../examples/{x.name})" not in gallery] == []


def test_the_first_page_shows_its_real_output(tmp_path):
    page = (ROOT / "docs" / "start.md").read_text("utf-8")
    (tmp_path / "page.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)))
    shown = "".join(re.findall(r"```output\n(.*?)```", page, re.S))
    assert run_python("page.py", cwd=tmp_path).stdout == shown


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


def test_the_transformer_learns_and_resumes_bit_for_bit(tmp_path):
    script = [EXAMPLES / "train_transformer.py", "--steps", 14]
    whole = run_python(*script, "--checkpoint", "whole", cwd=tmp_path).stdout
    run_python(*script, "--until", 8, "--checkpoint", "parts", cwd=tmp_path)
    resumed = run_python(*script, "--checkpoint", "parts", cwd=tmp_path).stdout
    assert "after step 8" in resumed and (tmp_path / "transformer_loss.png").exists()
    first, second = (dk.load(tmp_path / name) for name in ("whole", "parts"))
    assert first["losses"] == second["losses"]
    assert numbers(r"held-out loss ([\d.]+)", whole)[0] < 0.8 * first["losses"][0]


def test_the_wave_speed_is_approached(tmp_path):
    options = ["--side", 48, "--shots", 2, "--iterations", 6]
    printed = run_python(EXAMPLES / "wave_speed.py", *options, cwd=tmp_path).stdout
    first, last = numbers(r"(\d\.\d+e\S+)", printed)
    assert last < first / 2 and numbers(r"(\d+)% of", printed)[0] < 95
    assert (tmp_path / "wave_speed.png").exists()


def test_generating_from_a_cache_agrees_with_whole_passes():
    from helpers.networks import gpt2

    params = gpt2.initial_params(dk.random.key(0), 50, 12, 16, 2)
    params, tokens = dk.tree_map(lambda x: dk.multiply(x, 10 if x.ndim > 1 else 1), params), [3, 7]
    tokens += gpt2.continued(params, 2, tokens, 30)
    whole = dk.jit(gpt2.logits, 1)(params, 2, dk.asarray([tokens[:12]]))
    assert len(tokens) == 32 and dk.asnumpy(whole)[0, 1:].argmax(-1).tolist() == tokens[2:13]


def test_a_picture_is_classified_by_a_resnet_in_a_folder(tmp_path, rng):
    from PIL import Image

    def layer(name, filters, channels, size):
        shapes = {"convolution.weight": (filters, channels, size, size)}
        shapes |= {
            f"normalization.{x}": filters for x in ("weight", "bias", "running_mean", "running_var")
        }
        return {f"resnet.{name}.{part}": rng.random(shape, "f4") for part, shape in shapes.items()}

    tensors = layer("embedder.embedder", 4, 3, 7)
    for stage in (f"encoder.stages.{n}.layers.0" for n in range(2)):
        for name, size in [("layer.0", 1), ("layer.1", 3), ("layer.2", 1), ("shortcut", 1)]:
            tensors |= layer(f"{stage}.{name}", 4, 4, size)
    tensors |= {
        "classifier.1.weight": np.zeros((6, 4), "f4"),
        "classifier.1.bias": np.zeros(6, "f4"),
    }
    tensors["classifier.1.weight"][4] = 1
    dk.save(tmp_path / "model.safetensors", tensors)
    config = {"depths": [1, 1], "id2label": dict(enumerate("abcdef"))}
    recipe = {"size": 32, "crop_pct": 0.9, "resample": 3, "image_mean": 0, "image_std": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(recipe))
    Image.new("LA", (50, 70), 200).save(tmp_path / "grey.png")
    command = [EXAMPLES / "classify_picture.py", "--model", tmp_path]
    assert run_python(*command, tmp_path / "grey.png").stdout.startswith("100.0%  e\n")
    assert "cannot identify" in run_python(*command, tmp_path / "config.json", check=False).stderr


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


def test_a_file_of_many_structures(tmp_path):
    from ase.io import read

    from tests.atomistic.models import unpacked

    frames = ["2\n\nO 0 0 0\nH 0 0 1.05\n", "1\n\nHe 0 0 0\n", "3\n\nO 0 0 0\nH 0 0 1\nH 1 0 0\n"]
    (tmp_path / "many.xyz").write_text("".join(frames))
    command = [EXAMPLES / "simulate.py", unpacked("mace-unscaled.model"), "--steps=4"]
    printed = run_python(*command[:2], "many.xyz", command[2], "--relax", cwd=tmp_path).stdout
    assert "1 He failed: atom 0 is He" in printed and len(numbers(r"fell by (\S+)", printed)) == 2
    options = ["many.xyz@::2", command[2], "--every=2", "--friction=0.01"]
    run_python(*command[:2], *options, cwd=tmp_path)
    written = read(tmp_path / "simulation" / "trajectory.traj", ":")
    assert [(len(x), x.info["step"]) for x in written] == [
        (n, t) for t in (0, 2, 4) for n in (2, 3)
    ]


def test_fine_tuning_lowers_the_force_error(tmp_path):
    printed = run_python(
        EXAMPLES / "finetune.py", sevennet_checkpoint("sevennet-0"), "--steps", 4, cwd=tmp_path
    ).stdout
    before, after, loaded = numbers(r"error (\S+) meV", printed)
    assert loaded == after < before


def test_fine_tuning_from_a_file_resumes_exactly(tmp_path):
    from tests.atomistic.models import crystal, unpacked

    write, frames = pytest.importorskip("ase.io").write, [crystal(seed=n) for n in range(5)]
    for atoms in frames:
        atoms.info["E"], atoms.arrays["forces"] = -20.0, crystal().positions - atoms.positions
    write(tmp_path / "data.xyz", frames)
    command = [EXAMPLES / "finetune.py", unpacked("mace-unscaled.model"), "data.xyz", "--steps", 6]
    refused = run_python(*command, cwd=tmp_path, check=False).stderr
    assert "data.xyz, frame 0: it has no energy under a usual key, but has E" in refused
    command += ["--energy-key", "E", "--rate", 0.02]
    printed = run_python(*command, "--output", "whole", cwd=tmp_path).stdout
    before, after, _ = numbers(r"error (\S+) meV", printed)
    assert after < before
    run_python(*command, "--stop-after", 2, cwd=tmp_path)
    run_python(*command, "--resume", cwd=tmp_path)
    whole, resumed = (dk.load(tmp_path / name) for name in ("whole.run", "tuned.safetensors.run"))
    for ours, theirs in zip(*(dk.tree_leaves(x["params"]) for x in (whole, resumed)), strict=True):
        assert dk.asnumpy(ours).tobytes() == dk.asnumpy(theirs).tobytes()
    frames[3].numbers[0] = 2
    write(tmp_path / "data.xyz", frames)
    assert "frame 3: atom 0 is He" in run_python(*command, cwd=tmp_path, check=False).stderr


def test_the_sharded_model_learns():
    losses = numbers(r"loss (\S+)", run_ranks(2, "examples.dlrm", "--steps", 40).stdout)
    assert losses[-1] < 0.9 * losses[0]


CIF = """data_salt
_cell_length_a 5.64
_cell_length_b 5.64
_cell_length_c 5.64
_cell_angle_alpha 90
_cell_angle_beta 90
_cell_angle_gamma 90
_symmetry_Int_Tables_number 225
loop_
_atom_site_label
_atom_site_type_symbol
_atom_site_fract_x
_atom_site_fract_y
_atom_site_fract_z
_atom_site_occupancy
Na1 Na+ 0 0 0 1.0
Cl1 Cl- 0.5 0.5 0.5 1.0
"""
UNTYPED = CIF.replace("_atom_site_type_symbol\n", "").replace(" Na+", "").replace(" Cl-", "")
SHOUTED = UNTYPED.replace("Na1", "NA1").replace("Cl1", "CL1")


def test_structure_files_as_people_save_them(tmp_path):
    from helpers.materials.structures import read_structures

    for name, text in [
        ("plain.cif", CIF),
        ("a@b.cif", "\ufeff" + CIF.replace("\n", "\r\n")),
        ("upper.cif", CIF.replace("Na", "NA").replace("Cl", "CL")),
        ("lower.cif", CIF.replace("Na", "na").replace("Cl", "cl")),
        ("labels.cif", UNTYPED),
        ("formula.cif", SHOUTED.replace("loop_", "_chemical_formula_sum 'CL NA'\nloop_")),
    ]:
        (tmp_path / name).write_bytes(text.encode())
        assert read_structures(tmp_path / name)[0].get_chemical_formula() == "Cl4Na4", name
    (tmp_path / "marked.xyz").write_bytes("\ufeff1\n\nCL 0 0 0\n".encode())
    assert read_structures(f"{tmp_path}/marked.xyz@0")[0].get_chemical_formula() == "Cl"
    for text, message in [
        (CIF.replace("0 0 0 1.0", "0 0 0 0.5\nK1 K 0 0 0 0.5"), "disordered.*occupancy of 0.5"),
        (CIF + "K1 K 0 0 0 1.0\n", "disordered: K shares"),
        (SHOUTED, "NA1 may be Na or N"),
    ]:
        (tmp_path / "bad.cif").write_text(text)
        with pytest.raises(ValueError, match=message):
            read_structures(tmp_path / "bad.cif")
    done = run_python(EXAMPLES / "simulate.py", "model", "--temperature=-5", check=False)
    assert "--temperature: must be finite and at least 0" in done.stderr
