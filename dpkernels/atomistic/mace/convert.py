"""From the `.model` files of MACE's authors to our settings and parameters."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from dpkernels import o3
from dpkernels.atomistic.mace import blocks
from dpkernels.atomistic.mace.architecture import (
    Agnesi,
    Interaction,
    Layer,
    Repulsion,
    Settings,
    layers_of,
)
from dpkernels.atomistic.mace.blocks import children, irreps_of
from dpkernels.plumbing.torch_files import Stored, number, read_torch_file

LINEAR_INTERACTIONS = [
    f"RealAgnostic{density}{residual}InteractionBlock"
    for density in ("", "Density")
    for residual in ("", "Residual")
]
_NONLINEAR = "RealAgnosticResidualNonLinearInteractionBlock"
_INTERACTIONS = [*LINEAR_INTERACTIONS, _NONLINEAR]
_ADMITTED = {
    "__builtin__": "set slice",
    "torch": "ModuleList ParameterList silu Tracer reduce_graph_module Sequential Linear "
    "LayerNorm SiLU sigmoid",
    "e3nn": "normalize2mom Activation FullyConnectedNet _Layer Irrep Irreps _MulIr Linear "
    "LinearSlices Instruction SphericalHarmonics _spherical_harmonics TensorProduct "
    "FullyConnectedTensorProduct ElementwiseTensorProduct Gate _Sortcut Extract",
    "mace": "MACE ScaleShiftMACE AtomicEnergiesBlock EquivariantProductBasisBlock "
    "LinearNodeEmbeddingBlock LinearReadoutBlock NonLinearReadoutBlock RadialEmbeddingBlock "
    "ScaleShiftBlock reshape_irreps AgnesiTransform BesselBasis PolynomialCutoff ZBLBasis "
    "NonLinearBiasReadoutBlock RadialMLP GatedEquivariantBlock "
    f"Contraction SymmetricContraction EmptyParam {' '.join(_INTERACTIONS)}",
}
_SCALAR = o3.Irrep("0e")


def admits(module: str, name: str) -> bool:
    return name in _ADMITTED.get(module.partition(".")[0], "").split()


def _admits_in_a_script(module: str, name: str) -> bool:
    return module.startswith(("__torch__.", "torch.jit._pickle"))


def _readouts(model: Stored) -> list[Stored | None]:
    """For each layer. A single one reads the last."""
    found, count = children(model["readouts"]), len(children(model["interactions"]))
    return [None] * (count - 1) + found if len(found) == 1 else found


def _interaction(block: Stored, product: Stored, readout: Stored | None, heads: int) -> Interaction:
    if block.kind not in _INTERACTIONS:
        raise ValueError(f"it has a {block.kind} for an interaction")
    contraction = product["symmetric_contractions"]
    hidden = readout and readout.get("linear_1")
    width = irreps_of(hidden["irreps_out"]).dim // heads if hidden else 0
    if nonlinear := block.kind == _NONLINEAR:
        widths = [len(each["weight"]) for each in children(block["conv_tp_weights"]["net"])[:-1:3]]
    else:
        widths = [each["h_out"] for each in children(block["conv_tp_weights"])[:-1]]
    has_density = nonlinear or "Density" in block.kind
    return Interaction(
        given=str(irreps_of(block["linear_up"]["irreps_in"])),
        sent=str(irreps_of(block["linear_up"]["irreps_out"])),
        received=str(irreps_of(block["linear_2" if nonlinear else "linear"]["irreps_out"])),
        made=str(irreps_of(contraction["irreps_out"])),
        radial_widths=widths,
        neighbours=None if has_density else number(block["avg_num_neighbors"]),
        residual="Residual" in block.kind,
        correlation=int(children(contraction["contractions"])[0]["correlation"]),
        readout=None if readout is None else width,
        nonlinear=nonlinear,
        agnostic=bool(product.get("use_agnostic_product")),
        readout_biases=bool(readout and readout.get("linear_mid")),
    )


def _settings(model: Stored) -> Settings:
    radial, harmonics = model["radial_embedding"], model["spherical_harmonics"]
    for name, given, wanted in (
        ("normalize", harmonics["normalize"], True),
        ("normalization", harmonics["normalization"], "component"),
        ("envelope's r_max", number(radial["cutoff_fn"]["r_max"]), number(model["r_max"])),
        ("embedding_specs", model.get("embedding_specs"), None),
    ):
        if given != wanted:
            raise ValueError(f"its {name} is {given!r}, and only {wanted!r} is implemented")
    elements, heads = model["atomic_numbers"].tolist(), list(model.get("heads") or ["Default"])
    references = np.atleast_2d(model["atomic_energies_fn"]["atomic_energies"])
    parts = children(model["interactions"]), children(model["products"]), _readouts(model)
    agnesi = repulsion = None
    if transform := radial.get("distance_transform"):
        a, p, q = (number(transform[name]) for name in "apq")
        agnesi = Agnesi(a=a, p=p, q=q, radii=transform["covalent_radii"][elements].tolist())
    if model.get("pair_repulsion") is not None:
        zbl = model["pair_repulsion_fn"]
        repulsion = Repulsion(
            coefficients=zbl["c"].tolist(),
            exponent=number(zbl["a_exp"]),
            length=number(zbl["a_prefactor"]),
            envelope_power=int(number(zbl["p"])),
            radii=zbl["covalent_radii"][elements].tolist(),
        )
    return Settings(
        elements=elements,
        heads=heads,
        reference_energies=np.broadcast_to(references, (len(heads), len(elements))).tolist(),
        cutoff=number(model["r_max"]),
        envelope_power=int(number(radial["cutoff_fn"]["p"])),
        basis_size=radial["bessel_fn"]["bessel_weights"].size,
        basis_scale=number(radial["bessel_fn"]["prefactor"]),
        harmonics=str(irreps_of(harmonics["irreps_out"])),
        interactions=[_interaction(*each, len(heads)) for each in zip(*parts, strict=True)],
        agnesi=agnesi,
        repulsion=repulsion,
        envelope_last=not radial.get("apply_cutoff", True),
    )


def _readout_weights(block: Stored, heads: int) -> dict[str, np.ndarray]:
    """Each head has its own share of the hidden layer."""
    if block.kind == "LinearReadoutBlock":
        matrix = blocks.matrices_of(block["linear"])[_SCALAR]
        return {"readout": matrix.T[:, :, None] * math.sqrt(len(matrix))}
    first, second = (blocks.matrices_of(block[f"linear_{n}"])[_SCALAR] for n in (1, 2))
    (activation,) = children(block["non_linearity"]["acts"])
    gain, own = (
        blocks.activation_gain(activation),
        np.einsum("hwh->hw", second.reshape(heads, -1, heads)),
    )
    width = own.shape[1]
    found = {
        "hidden": first.reshape(len(first), heads, -1).swapaxes(0, 1) * math.sqrt(len(first)),
        "readout": own[:, :, None] * gain * math.sqrt(width),
    }
    if middle := block.get("linear_mid"):
        matrix = blocks.matrices_of(middle)[_SCALAR].reshape(heads, width, heads, width)
        found["middle"] = np.einsum("hvhw->hvw", matrix) * gain * math.sqrt(width)
        found["middle_bias"] = blocks.biases_of(middle).reshape(heads, width)
        found["readout_bias"] = blocks.biases_of(block["linear_2"]).reshape(heads, 1)
    return found


def _linear_weights(layer: Layer, block: Stored) -> dict[str, np.ndarray]:
    radial = blocks.network_weights(block["conv_tp_weights"])
    found = {f"radial{depth}": matrix for depth, matrix in enumerate(radial)}
    if "Density" in block.kind:
        (found["density"],) = blocks.network_weights(block["density_fn"])
    return {**found, "after": blocks.linear_weights(block["linear"], layer.after)}


def _nonlinear_weights(layer: Layer, block: Stored) -> dict[str, np.ndarray]:
    gains = blocks.gate_gains(block["equivariant_nonlin"])
    source, target = (
        blocks.matrices_of(block[f"{role}_embedding"])[_SCALAR] for role in ("source", "target")
    )
    return {
        "source": source * math.sqrt(len(source)),
        "target": target * math.sqrt(len(target)),
        **blocks.normed_network_weights(block["conv_tp_weights"], "radial"),
        **blocks.normed_network_weights(block["density_fn"], "density"),
        **{name: np.reshape(block[name], 1) for name in ("alpha", "beta")},
        "after": blocks.linear_weights(block["linear_1"], layer.after),
        "shortcut": blocks.linear_weights(block["linear_res"], layer.shortcut),
        "after_gate": blocks.linear_weights(block["linear_2"], layer.after_gate, gains),
    }


def _layer_weights(
    layer: Layer, depth: int, block: Stored, product: Stored, read: Callable[[bytes], Stored]
) -> dict[str, np.ndarray]:
    found = (_nonlinear_weights if block.kind == _NONLINEAR else _linear_weights)(layer, block)
    for name in found.keys() & {f"radial{depth}", f"radial{depth}_bias"}:
        ordered = blocks.in_our_paths(
            np.atleast_2d(found[name]), block["conv_tp"], layer.product, read
        )
        found[name] = ordered.reshape(found[name].shape)
    bypass_used = "Residual" not in block.kind or bool(product["use_sc"])
    return {
        **found,
        "before": blocks.linear_weights(block["linear_up"], layer.before),
        "skip": blocks.linear_weights(block["skip_tp"], layer.skip) * bypass_used,
        "contraction": blocks.contraction_weights(
            product["symmetric_contractions"], layer.contraction
        ),
        "mixing": blocks.linear_weights(product["linear"], layer.mixing),
    }


def converted(model: Stored, path: Path) -> tuple[Settings, dict[str, np.ndarray]]:
    if model.kind not in ("MACE", "ScaleShiftMACE"):
        raise TypeError(model.kind)
    settings = _settings(model)
    heads, elements = len(settings.heads), len(settings.elements)
    rescaling = model["scale_shift"] if model.kind == "ScaleShiftMACE" else {"scale": 1, "shift": 0}
    embedding = blocks.matrices_of(model["node_embedding"]["linear"])[_SCALAR]
    params = {
        "frequencies": model["radial_embedding"]["bessel_fn"]["bessel_weights"],
        "embedding": embedding * math.sqrt(elements),
        "scale": np.broadcast_to(rescaling["scale"], heads),
        "shift": np.broadcast_to(np.reshape(rescaling["shift"], (-1, 1)), (heads, elements)),
    }
    parts = children(model["interactions"]), children(model["products"]), _readouts(model)
    for n, (layer, block, product, readout) in enumerate(zip(layers_of(settings), *parts)):
        depth = len(settings.interactions[n]["radial_widths"])
        own = _layer_weights(
            layer,
            depth,
            block,
            product,
            lambda data: read_torch_file(path, _admits_in_a_script, data),
        )
        own.update(_readout_weights(readout, heads) if readout else {})
        params.update({f"layer{n}.{name}": value for name, value in own.items()})
    return settings, {name: np.array(value, np.float64) for name, value in params.items()}


def read_mace(path: Path) -> tuple[Settings, dict[str, np.ndarray]]:
    saved = read_torch_file(path, admits)
    try:
        return converted(saved, path)
    except (KeyError, TypeError, AttributeError, IndexError, ArithmeticError) as error:
        raise ValueError(
            f"{path} is not a whole MACE model, as its authors' `.model` files are: it lacks or "
            f"misuses {error}"
        ) from None
    except ValueError as error:
        raise ValueError(f"{path} has an unsupported architecture: {error}") from None
