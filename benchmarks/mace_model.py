"""Writes a model of MPA-0's architecture with random weights, and Symmetrix's form of it. It runs
in the peers' environment: `python -m benchmarks.mace_model PATH`."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from e3nn import o3
from mace import modules

ELEMENTS = [*range(1, 84), *range(89, 95)]


def build() -> torch.nn.Module:
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    model = modules.ScaleShiftMACE(
        atomic_inter_scale=1.0,
        atomic_inter_shift=0.0,
        r_max=6.0,
        num_bessel=10,
        num_polynomial_cutoff=5,
        max_ell=3,
        interaction_cls_first=modules.RealAgnosticDensityInteractionBlock,
        interaction_cls=modules.RealAgnosticDensityResidualInteractionBlock,
        num_interactions=2,
        num_elements=len(ELEMENTS),
        hidden_irreps=o3.Irreps("128x0e+128x1o"),
        MLP_irreps=o3.Irreps("16x0e"),
        atomic_energies=np.zeros(len(ELEMENTS)),
        avg_num_neighbors=60.0,
        atomic_numbers=ELEMENTS,
        correlation=3,
        gate=torch.nn.functional.silu,
        pair_repulsion=True,
        distance_transform="Agnesi",
        use_reduced_cg=False,
    )
    with torch.no_grad():  # as initialised, its forces are too small to compare
        for name, weights in model.named_parameters():
            if "node_embedding" in name:
                weights *= len(ELEMENTS) ** 0.5
    return model


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(build(), path)
    extract = [Path(sys.executable).with_name("symmetrix_extract_mace"), "--model", path]
    subprocess.run([*extract, "-s", "Si", "--output", path.with_suffix(".json")], check=True)
