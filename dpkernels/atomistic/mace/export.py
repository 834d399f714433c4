"""From our parameters to a `.model` file, as a copy of another with the same architecture."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dpkernels.atomistic.exporting import Slot, expect_alike, put_back, replace_tensor
from dpkernels.atomistic.mace.architecture import Settings, layers_of
from dpkernels.atomistic.mace.blocks import children, put_contraction_back
from dpkernels.atomistic.mace.convert import admits, converted, read_mace
from dpkernels.plumbing.torch_files import Stored, read_torch_file


def _slot(module: Stored, name: str) -> Slot:
    return next((x, name) for x in map(module.state.get, ("_parameters", "_buffers")) if name in x)


def _weights(module: Stored) -> Iterator[Slot]:
    if module.kind != "SymmetricContraction" and isinstance(module.state, dict):
        own = module.state.get("_parameters", {})
        yield from ((own, key) for key, tensor in own.items() if tensor is not None)
        for child in filter(None, module.state.get("_modules", {}).values()):
            yield from _weights(child)


def mace_like(settings: Settings, params: dict[str, np.ndarray], like: Path) -> Stored:
    (theirs, before), saved = read_mace(like), read_torch_file(like, admits)
    free = {
        "reference_energies",
        "neighbours",
        *["heads"] * (len(settings.heads) == len(theirs.heads) == 1),
    }
    expect_alike(settings, theirs, free)
    params = {name: value.astype(float) for name, value in params.items()}
    if before.keys() != params.keys():
        raise ValueError(f"it differs in the parameters {sorted(before.keys() ^ params.keys())}")
    blocks = zip(
        layers_of(theirs), children(saved["products"]), settings.interactions, theirs.interactions
    )
    for n, (layer, product, own, other) in enumerate(blocks):
        weights = params.pop(f"layer{n}.contraction")
        put_contraction_back(product["symmetric_contractions"], layer.contraction, weights)
        if own["neighbours"] and other["neighbours"]:
            params[f"layer{n}.radial{len(own['radial_widths'])}"] *= (
                other["neighbours"] / own["neighbours"]
            )
    references = settings.reference_energies + params.pop("shift") - before["shift"]
    holder, key = _slot(saved["atomic_energies_fn"], "atomic_energies")
    fits = holder[key].size == references.size
    replace_tensor((holder, key), references.reshape(holder[key].shape) if fits else references)
    parts = ("node_embedding", "interactions", "products", "readouts")
    slots = [slot for name in parts for slot in _weights(saved[name])]
    slots.append(_slot(saved["radial_embedding"]["bessel_fn"], "bessel_weights"))
    if saved.kind == "ScaleShiftMACE":
        slots.append(_slot(saved["scale_shift"], "scale"))
    elif (params.pop("scale") != 1).any():
        raise ValueError("it is a MACE without a scale, and the model has one")
    put_back(slots, lambda: converted(saved, like)[1], params)
    return saved
