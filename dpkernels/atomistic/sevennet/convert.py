"""From the checkpoints of SevenNet's authors to our settings and parameters."""

import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np

from dpkernels import o3
from dpkernels.atomistic.sevennet.architecture import (
    Layer,
    Settings,
    convolution,
    layers_of,
    parameter_shapes,
)
from dpkernels.plumbing.torch_files import read_torch_file

# Each setting that we implement one value of, and the value that an absent one has.
_REQUIRED = {
    "interaction_type": ("nequip", "nequip"),
    "use_bias_in_linear": (False, False),
    "readout_as_fcn": (False, False),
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


_MODAL_SETTINGS = {
    "embedding": "use_modal_node_embedding",
    "before": "use_modal_self_inter_intro",
    "after": "use_modal_self_inter_outro",
    "readout": "use_modal_output_block",
}
_OLD_NAMES = {
    "EdgeEmbedding": "edge_embedding",
    "reducing nn input to hidden": "reduce_input_to_hidden",
    "reducing nn hidden to energy": "reduce_hidden_to_energy",
}
_SCALAR = o3.Irrep("0e")


def current_name(key: str) -> str:
    module, _, rest = key.partition(".")
    module = _OLD_NAMES.get(module, module.replace(" ", "_"))
    return f"{module}.{rest.replace('denumerator', 'denominator')}"


def _degree(config: dict[str, Any], name: str) -> int:
    return config[name] if config[name] > 0 else config["lmax"]


def _irreps(config: dict[str, Any], parity: bool) -> list[o3.Irreps]:
    """As listed; or else all that each layer can reach, with one number of channels."""
    if config.get("irreps_manual"):
        return [o3.Irreps(each) for each in config["irreps_manual"]]
    harmonics = o3.Irreps.spherical_harmonics(_degree(config, "lmax_edge"), -1 if parity else 1)
    found = [{_SCALAR}]
    for _ in range(config["num_convolution_layer"] - 1):
        reached = (out for ir, (_, y) in itertools.product(found[-1], harmonics) for out in ir * y)
        found.append({ir for ir in reached if ir.l <= _degree(config, "lmax_node")})
    return [o3.Irreps([(config["channel"], ir) for ir in sorted(x)]) for x in [*found, {_SCALAR}]]


def settings_of(
    config: dict[str, Any], state: dict[str, np.ndarray], version: tuple[int, ...]
) -> Settings:
    envelope, basis = config["cutoff_function"], config["radial_basis"]
    found = {
        name: (config.get(name, absent), [wanted]) for name, (wanted, absent) in _REQUIRED.items()
    }
    found.update({name: (config[name]["e"], ["silu"]) for name in ("act_scalar", "act_gate")})
    parity, count = bool(config.get("is_parity", True)), config["num_convolution_layer"]
    if parity:
        found["act_scalar of odd scalars"] = (config["act_scalar"]["o"], ["tanh"])
    skips = config.get("self_connection_type", "nequip")
    skips = [skips] * count if isinstance(skips, str) else skips
    for number, kind in enumerate(skips):
        found[f"self_connection_type in layer {number}"] = (kind, ["linear", "nequip"])
    found["radial_basis"] = (basis["radial_basis_name"], ["bessel"])
    found["cutoff_function"] = (envelope["cutoff_function_name"], ["XPLOR", "poly_cut"])
    for name, (given, supported) in found.items():
        if given not in supported:
            raise ValueError(
                f"its {name} is {given!r}, "
                f"and only {' or '.join(map(repr, supported))} is implemented"
            )
    irreps = _irreps(config, parity)
    if len(irreps) != count + 1 or {ir for _, ir in irreps[0] + irreps[-1]} != {_SCALAR}:
        raise ValueError(
            "its irreps_manual must list each layer's irreps, with scalars first and last"
        )
    for each in irreps:
        degrees = [ir.l > 0 for _, ir in each]
        if _SCALAR not in [ir for _, ir in each] or degrees != sorted(degrees):
            raise ValueError(f"its features {each} must start with their scalars, some even")
    modal = config["_modal_map"] if config.get("use_modality") else {}
    switched = envelope["cutoff_function_name"] == "XPLOR"
    return Settings(
        elements=sorted(map(int, config["_type_map"]), key=config["_type_map"].get),
        irreps=list(map(str, irreps)),
        edge_degree=_degree(config, "lmax_edge"),
        normalize_harmonics=bool(config.get("_normalize_sph", version >= (0, 10))),
        cutoff=float(config["cutoff"]),
        switch_radius=float(envelope["cutoff_on"]) if switched else None,
        envelope_power=None if switched else int(envelope.get("poly_cut_p_value", 6)),
        basis_size=int(basis.get("bessel_basis_num", 8)),
        radial_widths=list(config["weight_nn_hidden_neurons"]),
        denominators=[state[f"{n}_convolution.denominator"].item() for n in range(count)],
        parity=parity,
        skips_by_element=[number for number, kind in enumerate(skips) if kind == "nequip"],
        modalities=sorted(modal, key=modal.__getitem__),
        biased=[
            name for name, key in _MODAL_SETTINGS.items() if len(modal) > 1 and config.get(key)
        ],
    )


def _in_our_paths(
    weights: np.ndarray,
    theirs: o3.TensorProduct,
    ours: o3.TensorProduct,
    tensors: dict[str, np.ndarray],
    presorted: bool,
) -> np.ndarray:
    """Reorder the radial network's outputs by path, and undo the signs of an older e3nn."""
    if weights.shape[1] != theirs.weight_numel:
        raise ValueError(f"a layer has {weights.shape[1]} path weights, not {theirs.weight_numel}")
    paths = theirs.instructions if presorted else sorted(theirs.instructions)
    blocks = np.split(weights, np.cumsum([each.path_shape[0] for each in paths])[:-1], axis=1)
    signed = {}
    for each, block in zip(paths, blocks):
        irreps = (theirs.irreps_in1, theirs.irreps_in2, theirs.irreps_out)
        degrees = [listed[position].ir.l for listed, position in zip(irreps, each[:3])]
        usual = o3.wigner_3j(*degrees)  # type: ignore[arg-type]
        overlap = np.sum(usual * tensors.get("_w3j_{}_{}_{}".format(*degrees), usual))
        if not abs(abs(overlap) - 1) <= 1e-4:
            raise ValueError(f"its 3j tensor for the degrees {degrees} is in an unknown basis")
        signed[(*each[:2], theirs.irreps_out[each[2]].ir)] = block if overlap > 0 else -block
    kept = [signed[(*each[:2], ours.irreps_out[each[2]].ir)] for each in ours.instructions]
    return np.concatenate(kept, axis=1)


def _blocks(layer: o3.Linear | o3.SpeciesLinear) -> list[tuple[o3.Irrep, int, int]]:
    pairs = itertools.product(layer.irreps_in, layer.irreps_out)
    return [(ir, rows, columns) for (rows, ir), (columns, out) in pairs if ir == out]


def _by_element(weights: np.ndarray, skip: o3.SpeciesLinear) -> np.ndarray:
    blocks, elements = _blocks(skip), skip.num_elements
    ends = np.cumsum([rows * elements * columns for _, rows, columns in blocks])
    pieces = [
        piece.reshape(rows, elements, columns).swapaxes(0, 1).reshape(elements, -1)
        for piece, (_, rows, columns) in zip(np.split(weights, ends[:-1]), blocks)
    ]
    return np.concatenate(pieces, 1) / math.sqrt(elements)


def _with_bias(weights: np.ndarray, layer: o3.Linear, modalities: int) -> list[np.ndarray]:
    """The modality's one-hot vector is more input: a bias, which also counts in the fan-in."""
    blocks = _blocks(layer)
    fan_in = sum(mul for mul, ir in layer.irreps_in if ir == _SCALAR)
    scalar = np.repeat([ir == _SCALAR for ir, *_ in blocks], [r * c for _, r, c in blocks])
    own, bias = np.split(weights.astype(np.float64), [layer.weight_numel])
    share = 1 / math.sqrt(fan_in + modalities)
    return [np.where(scalar, own * share * math.sqrt(fan_in), own), bias * share]


def _layer_weights(
    settings: Settings, number: int, layer: Layer, state: dict[str, np.ndarray], presorted: bool
) -> dict[str, np.ndarray]:
    found = {}
    for ours, theirs in _LAYER_NAMES.items():
        own = getattr(layer, ours)
        if isinstance(own, o3.SpeciesLinear):
            found[ours] = _by_element(state[f"{number}_{theirs}.fc_tensor_product.weight"], own)
        else:
            found[ours] = state[f"{number}_{theirs}.linear.weight"]
        if ours in settings.biased:
            found[ours], found[f"{ours}_bias"] = _with_bias(
                found[ours], own, len(settings.modalities)
            )
    prefix, depths = f"{number}_convolution.", range(len(settings.radial_widths) + 1)
    radial = [state[f"{prefix}weight_nn.layer{depth}.weight"] for depth in depths]
    tensors = {key.rpartition(".")[2]: x for key, x in state.items() if key.startswith(prefix)}
    whole = convolution(settings, number, None, "mul_ir")
    radial[-1] = _in_our_paths(radial[-1], whole, layer.product, tensors, presorted)
    return {**found, **{f"radial{depth}": matrix for depth, matrix in enumerate(radial)}}


def converted(saved: dict[str, Any]) -> tuple[Settings, dict[str, np.ndarray]]:
    config = saved["config"]
    state = {current_name(key): value for key, value in saved["model_state_dict"].items()}
    version = tuple(map(int, config["version"].split(".")[:3]))
    presorted = version >= (0, 11, 0) and config["version"] != "0.11.0.dev0"
    settings = settings_of(config, state, version)
    layers = layers_of(settings)
    shapes = parameter_shapes(settings, layers)
    params = {ours: state[theirs] for ours, theirs in _NAMES.items()}
    for part, name in (("embedding", "embedding"), ("readout", "readout.0")):
        if part in settings.biased:
            dense = o3.Linear(*(f"{size}x0e" for size in shapes[name]))
            params[name], params[f"{part}_bias"] = _with_bias(
                params[name], dense, len(settings.modalities)
            )
    for number, layer in enumerate(layers):
        own = _layer_weights(settings, number, layer, state, presorted)
        params.update({f"layer{number}.{name}": value for name, value in own.items()})
    for name in ("scale", "shift"):
        params[name] = np.broadcast_to(params[name], shapes[name])
    return settings, {name: params[name].reshape(shape) for name, shape in shapes.items()}


def read_sevennet(path: Path) -> tuple[Settings, dict[str, np.ndarray]]:
    saved = read_torch_file(path)
    try:
        settings, params = converted(saved)
        return settings, {name: np.array(value, np.float32) for name, value in params.items()}
    except (KeyError, TypeError, AttributeError, IndexError, ArithmeticError) as error:
        raise ValueError(
            f"{path} is not a SevenNet checkpoint: it lacks or misuses {error}"
        ) from None
    except ValueError as error:
        raise ValueError(f"{path} has an unsupported architecture: {error}") from None
