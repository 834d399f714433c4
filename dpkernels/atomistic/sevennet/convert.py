"""From the checkpoints of SevenNet's authors to our settings and parameters."""

from pathlib import Path
from typing import Any

import numpy as np

from dpkernels import o3
from dpkernels.atomistic.sevennet.architecture import Layer, Settings, layers_of, parameter_shapes
from dpkernels.atomistic.torch_file import read_torch_file

# Each setting that we implement one value of, and the value that an absent one has.
_REQUIRED = {
    "interaction_type": ("nequip", "nequip"),
    "self_connection_type": ("linear", "nequip"),
    "is_parity": (False, True),
    "use_bias_in_linear": (False, False),
    "readout_as_fcn": (False, False),
    "use_modality": (False, False),
    "optimize_by_reduce": (True, True),
    "act_radial": ("silu", "silu"),
}
_NAMES = {
    "frequencies": "edge_embedding.basis_function.coeffs",
    "embedding": "onehot_to_feature_x.linear.weight",
    "readout.0": "reduce_input_to_hidden.linear.weight",
    "readout.1": "reduce_hidden_to_energy.linear.weight",
    "scale": "rescale_atomic_energy.scale",
    "shift": "rescale_atomic_energy.shift",
}
_LAYER_NAMES = {
    "skip": "self_connection_intro",
    "before": "self_interaction_1",
    "after": "self_interaction_2",
}


def _settings(
    config: dict[str, Any], state: dict[str, np.ndarray], version: tuple[int, ...]
) -> Settings:
    envelope, basis = config["cutoff_function"], config["radial_basis"]
    found = {
        name: (config.get(name, absent), [wanted]) for name, (wanted, absent) in _REQUIRED.items()
    }
    found.update({name: (config[name]["e"], ["silu"]) for name in ("act_scalar", "act_gate")})
    found["radial_basis"] = (basis["radial_basis_name"], ["bessel"])
    found["cutoff_function"] = (envelope["cutoff_function_name"], ["XPLOR", "poly_cut"])
    for name, (given, supported) in found.items():
        if given not in supported:
            raise ValueError(
                f"its {name} is {given!r}, "
                f"and only {' or '.join(map(repr, supported))} is implemented"
            )
    irreps = [o3.Irreps(each) for each in config["irreps_manual"] or ()]
    if len(irreps) != config["num_convolution_layer"] + 1 or (irreps[0] + irreps[-1]).lmax:
        raise ValueError(
            "its irreps_manual must list each layer's irreps, with scalars first and last"
        )
    switched = envelope["cutoff_function_name"] == "XPLOR"
    return Settings(
        elements=sorted(map(int, config["_type_map"]), key=config["_type_map"].get),
        irreps=list(map(str, irreps)),
        edge_degree=config["lmax_edge"] if config["lmax_edge"] > 0 else config["lmax"],
        normalize_harmonics=bool(config.get("_normalize_sph", version >= (0, 10))),
        cutoff=float(config["cutoff"]),
        switch_radius=float(envelope["cutoff_on"]) if switched else None,
        envelope_power=None if switched else int(envelope.get("poly_cut_p_value", 6)),
        basis_size=int(basis.get("bessel_basis_num", 8)),
        radial_widths=list(config["weight_nn_hidden_neurons"]),
        denominators=[state[f"{n}_convolution.denominator"].item() for n in range(len(irreps) - 1)],
    )


def _in_our_paths(
    weights: np.ndarray, layer: Layer, tensors: dict[str, np.ndarray], presorted: bool
) -> np.ndarray:
    """Reorder the radial network's outputs by path, and undo the signs of an older e3nn."""
    product = layer.product
    theirs = product.instructions if presorted else sorted(product.instructions)
    blocks = np.split(weights, np.cumsum([each.path_shape[0] for each in theirs])[:-1], axis=1)
    signed = {}
    for each, block in zip(theirs, blocks):
        irreps = (product.irreps_in1, product.irreps_in2, product.irreps_out)
        degrees = [listed[position].ir.l for listed, position in zip(irreps, each[:3])]
        ours = o3.wigner_3j(*degrees)
        overlap = np.sum(ours * tensors.get("_w3j_{}_{}_{}".format(*degrees), ours))
        if not abs(abs(overlap) - 1) <= 1e-4:
            raise ValueError(f"its 3j tensor for the degrees {degrees} is in an unknown basis")
        signed[each] = block if overlap > 0 else -block
    return np.concatenate([signed[each] for each in product.instructions], axis=1)


def _converted(saved: dict[str, Any]) -> tuple[Settings, dict[str, np.ndarray]]:
    config, state = saved["config"], saved["model_state_dict"]
    version = tuple(map(int, config["version"].split(".")[:3]))
    presorted = version >= (0, 11, 0) and config["version"] != "0.11.0.dev0"
    settings = _settings(config, state, version)
    layers = layers_of(settings)
    params = {ours: state[theirs] for ours, theirs in _NAMES.items()}
    for number, layer in enumerate(layers):
        for ours, theirs in _LAYER_NAMES.items():
            params[f"layer{number}.{ours}"] = state[f"{number}_{theirs}.linear.weight"]
        prefix, depths = f"{number}_convolution.", range(len(settings.radial_widths) + 1)
        radial = [state[f"{prefix}weight_nn.layer{depth}.weight"] for depth in depths]
        if radial[-1].shape[1] != layer.product.weight_numel:
            raise ValueError(
                f"layer {number} has {radial[-1].shape[1]} path weights, "
                f"not {layer.product.weight_numel}"
            )
        tensors = {
            name.rpartition(".")[2]: value
            for name, value in state.items()
            if name.startswith(prefix)
        }
        radial[-1] = _in_our_paths(radial[-1], layer, tensors, presorted)
        params.update(
            {f"layer{number}.radial{depth}": matrix for depth, matrix in enumerate(radial)}
        )
    for name in ("scale", "shift"):
        params[name] = np.broadcast_to(params[name], len(settings.elements))
    shapes = parameter_shapes(settings, layers)
    return settings, {
        name: params[name].reshape(shape).astype(np.float32) for name, shape in shapes.items()
    }


def read_sevennet(path: Path) -> tuple[Settings, dict[str, np.ndarray]]:
    saved = read_torch_file(path)
    try:
        return _converted(saved)
    except (KeyError, TypeError, AttributeError, IndexError, ArithmeticError) as error:
        raise ValueError(
            f"{path} is not a SevenNet checkpoint: it lacks or misuses {error}"
        ) from None
    except ValueError as error:
        raise ValueError(f"{path} has an unsupported architecture: {error}") from None
