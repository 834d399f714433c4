"""Writes the small MACE files and mace.json. Run it beside mace-torch 0.3.17 and e3nn 0.4.4."""

import io
import json
import lzma
from pathlib import Path

import numpy as np
import torch
from ase import Atoms
from ase.build import bulk
from e3nn import nn, o3
from mace import modules
from mace.calculators import MACECalculator

FOLDER = Path(__file__).parents[1] / "tests" / "data" / "potentials"
BLOCK = {
    "plain": modules.RealAgnosticInteractionBlock,
    "residual": modules.RealAgnosticResidualInteractionBlock,
    "density": modules.RealAgnosticDensityInteractionBlock,
    "density-residual": modules.RealAgnosticDensityResidualInteractionBlock,
    "nonlinear": modules.RealAgnosticResidualNonLinearInteractionBlock,
}
SMALL = {"hidden_irreps": "4x0e", "max_ell": 1, "correlation": 2}
MODELS = {
    "mp": {"blocks": ("residual", "residual")},
    "mpa": {
        "blocks": ("density", "density-residual"),
        "pair_repulsion": True,
        "distance_transform": "Agnesi",
        "heads": ["pbe", "scan"],
    },
    "l2": {
        "blocks": ("plain", "residual"),
        "hidden_irreps": "2x0e+2x1o+2x2e",
        "max_ell": 2,
        "correlation": 2,
    },
    "unscaled": {
        **SMALL,
        "blocks": ("plain", "plain"),
        "correlation": [4, 1, 4],
        "num_interactions": 3,
        "scaled": False,
    },
    "mh": {
        "blocks": ("nonlinear", "nonlinear"),
        "max_ell": 2,
        "edge_irreps": o3.Irreps("2x0e+2x1o"),
        "apply_cutoff": False,
        "use_agnostic_product": True,
        "readout_cls": modules.NonLinearBiasReadoutBlock,
        "pair_repulsion": True,
        "distance_transform": "Agnesi",
        "heads": ["pbe", "scan"],
    },
    "mixed": {
        **SMALL,
        "blocks": ("density", "nonlinear"),
        "apply_cutoff": False,
        "use_last_readout_only": True,
    },
    "gaussian": {**SMALL, "blocks": ("plain", "plain"), "radial_type": "gaussian"},
}


def build(blocks, hidden_irreps="4x0e+4x1o", heads=("Default",), scaled=True, **changes):
    rng = np.random.default_rng(0)
    options = {
        "r_max": 4.0,
        "num_bessel": 6,
        "num_polynomial_cutoff": 5,
        "max_ell": 3,
        "interaction_cls_first": BLOCK[blocks[0]],
        "interaction_cls": BLOCK[blocks[1]],
        "num_interactions": 2,
        "num_elements": 3,
        "hidden_irreps": o3.Irreps(hidden_irreps),
        "MLP_irreps": o3.Irreps("3x0e"),
        "atomic_energies": rng.uniform(-2000, -10, (len(heads), 3)),
        "avg_num_neighbors": np.float64(4.5),
        "atomic_numbers": [1, 8, 14],
        "correlation": 3,
        "gate": torch.nn.functional.silu,
        "radial_MLP": [8, 8],
        "heads": list(heads),
        "use_reduced_cg": False,
        **changes,
    }
    scales = rng.uniform(0.5, 1.5, (2, len(heads))).tolist()
    torch.manual_seed(0)
    model = modules.ScaleShiftMACE(*scales, **options) if scaled else modules.MACE(**options)
    if "use_last_readout_only" in changes:  # as earlier releases built it
        block = model.interactions[1]
        gate, functions = block.equivariant_nonlin, torch.nn.functional
        block.equivariant_nonlin = nn.Gate(
            gate.irreps_scalars,
            [functions.silu],
            gate.irreps_gates,
            [functions.sigmoid],
            gate.irreps_gated,
        )
    # As initialised, the messages are tiny and the higher orders vanish.
    with torch.no_grad():
        for name, weights in model.named_parameters():
            if name.endswith(("bias", "beta")) or "_embedding.weight" in name:
                weights.normal_(0.3, 0.3)
            elif name.endswith("alpha") or (".net." in name and weights.ndim == 1):
                weights.uniform_(1, 2)
            elif "conv_tp_weights.layer0" in name or "density_fn" in name:
                weights *= 3 if "distance_transform" not in changes else 1.5
            if "contractions" in name:
                weights *= weights.shape[1] ** 0.5
    return model


def structures():
    crystal = bulk("Si", a=5.0).repeat((2, 1, 1))
    crystal.numbers[1:3] = 8, 1
    crystal.rattle(0.15, seed=1)
    close = Atoms("OH2Si", [[0, 0, 0], [0.7, 0.1, 0], [-0.3, 0.8, 0.2], [0.2, -0.9, 1.0]])
    return {"crystal": crystal, "close": close}


def results(model, head):
    cases = {}
    for name, atoms in structures().items():
        atoms.calc = MACECalculator(
            models=model, default_dtype="float64", head=head, compute_atomic_stresses=True
        )
        cases[name] = {
            "numbers": atoms.numbers.tolist(),
            "positions": atoms.positions.tolist(),
            "cell": atoms.cell.tolist(),
            "pbc": atoms.pbc.tolist(),
            "energy": atoms.get_potential_energy(),
            "energies": atoms.calc.results["energies"].tolist(),
            "forces": atoms.get_forces().tolist(),
        }
        cases[name]["descriptors"] = atoms.calc.get_descriptors(atoms).tolist()
        cases[name]["features"] = atoms.calc.get_descriptors(atoms, False).tolist()
        if atoms.pbc.all():
            cases[name]["stress"] = atoms.get_stress().tolist()
            cases[name]["stresses"] = atoms.get_stresses().tolist()
            cases[name]["hessian"] = atoms.calc.get_hessian(atoms).reshape(12, 12).tolist()
    return cases


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    expected = {}
    for name, options in MODELS.items():
        model, saved = build(**options), io.BytesIO()
        torch.save(model, saved)
        if not (path := FOLDER / f"mace-{name}.model.xz").exists():
            path.write_bytes(lzma.compress(saved.getvalue()))
        if name != "gaussian":
            expected[name] = {head: results(model, head) for head in model.heads}
    (FOLDER / "mace.json").write_text(json.dumps(expected))
