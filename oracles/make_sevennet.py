"""Writes the small SevenNet files and sevennet.json. Run it beside sevenn 0.13.0."""

import json
import lzma
import tempfile
from pathlib import Path

import sevenn
import torch
from ase.build import bulk
from sevenn import _const, util
from sevenn.calculator import SevenNetCalculator
from sevenn.model_build import build_E3_equivariant_model

FOLDER = Path(__file__).parents[1] / "tests" / "data" / "potentials"
MODALITY = {
    "use_modality": True,
    "_number_of_modalities": 2,
    "_modal_map": {"scan": 1, "pbe": 0},
    "use_modal_node_embedding": True,
    "use_modal_self_inter_intro": True,
    "use_modal_self_inter_outro": True,
    "use_modal_output_block": True,
    "use_modal_wise_shift": True,
    "use_modal_wise_scale": False,
}
MODELS = {
    "base": {"is_parity": False, "num_convolution_layer": 2},
    "parity": {
        **MODALITY,
        "num_convolution_layer": 5,
        "irreps_manual": [
            "4x0e",
            "4x0e+2x1o",
            "4x0e+2x1o+2x1e",
            "2x0o+4x0e+2x1o+2x1e",
            "4x0e+2x1o",
            "4x0e",
        ],
        "cutoff_function": {"cutoff_function_name": "XPLOR", "cutoff_on": 3.5},
    },
}


def checkpoint(changes):
    config = {
        **_const.DEFAULT_E3_EQUIVARIANT_MODEL_CONFIG,
        **util.chemical_species_preprocess(["H", "O", "Si"]),
        "version": sevenn.__version__,
        "cutoff": 4.0,
        "channel": 4,
        "weight_nn_hidden_neurons": [8, 8],
        "conv_denominator": 1.5,
        "shift": -1.0,
        "scale": 1.0,
        **changes,
    }
    torch.manual_seed(0)
    state = build_E3_equivariant_model(config).state_dict()
    for name in state:
        if "weight_nn.layer0" in name:
            state[name] *= 4
        if "rescale" in name:
            state[name] += torch.rand(state[name].shape)
    return {"config": config, "model_state_dict": state}


def result(path, modal):
    atoms = bulk("Si", a=5.0).repeat((2, 1, 1))
    atoms.numbers[1:3] = 8, 1
    atoms.rattle(0.15, seed=1)
    atoms.calc = SevenNetCalculator(path, device="cpu", modal=modal)
    return {
        "numbers": atoms.numbers.tolist(),
        "positions": atoms.positions.tolist(),
        "cell": atoms.cell.tolist(),
        "pbc": True,
        "energy": float(atoms.get_potential_energy()),
        "energies": atoms.get_potential_energies().tolist(),
        "forces": atoms.get_forces().tolist(),
        "stress": atoms.get_stress().tolist(),
    }


if __name__ == "__main__":
    expected = {}
    for name, changes in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            torch.save(checkpoint(changes), path := Path(folder, "model.pth"))
            (FOLDER / f"sevennet-{name}.pth.xz").write_bytes(lzma.compress(path.read_bytes()))
            modals = changes.get("_modal_map", [""])
            expected[name] = {modal: result(str(path), modal or None) for modal in modals}
    expected["7net-0_22May2024"] = {"": result("7net-0_22May2024", None)}
    expected["7net-mf-0"] = {modal: result("7net-mf-0", modal) for modal in ("PBE", "R2SCAN")}
    (FOLDER / "sevennet.json").write_text(json.dumps(expected))
