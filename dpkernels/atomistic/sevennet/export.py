"""From our parameters to a checkpoint, as a copy of another with the same architecture."""

from pathlib import Path

import numpy as np

from dpkernels.atomistic.exporting import expect_alike, put_back, replace_tensor
from dpkernels.atomistic.sevennet.architecture import Settings
from dpkernels.atomistic.sevennet.convert import converted, current_name, read_sevennet
from dpkernels.plumbing.torch_files import read_torch_file


def sevennet_like(settings: Settings, params: dict[str, np.ndarray], like: Path) -> dict:
    """Without the optimizer's state, which is of other weights."""
    (theirs, _), saved = read_sevennet(like), read_torch_file(like)
    expect_alike(settings, theirs, {"denominators"})
    params = {name: value.astype(float) for name, value in params.items()}
    for n, (own, other) in enumerate(zip(settings.denominators, theirs.denominators)):
        params[f"layer{n}.radial{len(settings.radial_widths)}"] *= other / own
    config, state = saved["config"], saved["model_state_dict"]
    keys = {current_name(key): key for key in state}
    for name in ("scale", "shift"):  # which the file may have had for all elements alike
        replace_tensor((state, keys[f"rescale_atomic_energy.{name}"]), values := params.pop(name))
        config[name] = values.tolist()
        config |= {f"use_modal_wise_{name}": True} if settings.modalities else {}
    slots = [(state, key) for key in state if key.endswith((".weight", ".coeffs"))]
    put_back(slots, lambda: converted(saved)[1], params)
    return {
        key: x
        for key, x in saved.items()
        if key not in ("optimizer_state_dict", "scheduler_state_dict")
    }
