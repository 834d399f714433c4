"""e3nn's blocks in a file, as our layers' weights.

The file's own path weights, activation constants, 3j tensors and U matrices decide, since they
differ between releases. Each is folded into the weights.
"""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

import dpkernels as dk
from dpkernels import o3
from dpkernels.atomistic.exporting import Slot, replace_tensor
from dpkernels.atomistic.neighbourhood import SILU_GAIN
from dpkernels.extending import Activation, path_values
from dpkernels.plumbing.torch_files import Stored, number

_SPAN_TOLERANCE = 1e-5  # files in float32 round their U matrices
Matrices = dict[o3.Irrep, np.ndarray]


def irreps_of(stored: Stored) -> o3.Irreps:
    pairs = (each.arguments[0] for each in stored.arguments[0])
    return o3.Irreps([(mul, tuple(ir.arguments[0])) for mul, ir in pairs])


def children(modules: Stored) -> list:
    found = modules.state["_modules"] or modules.state["_parameters"]
    return list(found.values())


def _channels(irreps: o3.Irreps) -> list[slice]:
    """Each segment's place among the channels of its irrep."""
    ends: dict[o3.Irrep, int] = {}
    found = []
    for mul, ir in irreps:
        found.append(slice(ends.get(ir, 0), ends.get(ir, 0) + mul))
        ends[ir] = found[-1].stop
    return found


def _count(irreps: o3.Irreps, wanted: o3.Irrep) -> int:
    return sum(mul for mul, ir in irreps if ir == wanted)


def _paths(block: Stored) -> Iterator[tuple[int, int, np.ndarray]]:
    """The segments that each path joins, and the matrix that it applies: one for each element, if
    the block is a product with their one-hot vector."""
    weights, used = np.asarray(block["weight"], np.float64), 0
    for each in block["instructions"]:
        if block.kind == "Linear":
            first, last, shape, scale = each.arguments
        else:
            first, _, last, _, _, scale, shape = each.arguments
            scale /= math.sqrt(irreps_of(block["irreps_out"])[last].ir.dim)
        if first < 0:  # a bias
            continue
        own = number(scale) * weights[used : (used := used + math.prod(shape))].reshape(shape)
        yield first, last, np.moveaxis(own, 0, -2)


def matrices_of(block: Stored) -> Matrices:
    """For each irrep, from all its channels in the input to those in the output."""
    given = irreps_of(block["irreps_in" if block.kind == "Linear" else "irreps_in1"])
    made, found = irreps_of(block["irreps_out"]), {}
    rows, columns = _channels(given), _channels(made)
    for first, last, matrix in _paths(block):
        ir = made[last].ir
        if ir not in found:
            found[ir] = np.zeros((*matrix.shape[:-2], _count(given, ir), _count(made, ir)))
        found[ir][..., rows[first], columns[last]] += matrix
    return found


def biases_of(block: Stored) -> np.ndarray:
    return np.asarray(block.get("bias", ()), np.float64)


def linear_weights(
    block: Stored, ours: o3.Linear | o3.SpeciesLinear, gains: tuple[float, float] = (1, 1)
) -> np.ndarray:
    """Times a gain for scalars, and another for the rest."""
    given, made, matrices = ours.irreps_in, ours.irreps_out, matrices_of(block)
    if biases_of(block).size:
        raise ValueError("a Linear outside the readout has biases, which are not implemented")
    wanted = {ir: (_count(given, ir), _count(made, ir)) for _, ir in made if _count(given, ir)}
    if wanted != {ir: matrix.shape[-2:] for ir, matrix in matrices.items()}:
        raise ValueError(f"a {block.kind} does not lead from {given} to {made}")
    pairs = itertools.product(zip(given, _channels(given)), zip(made, _channels(made)))
    pieces = [
        math.sqrt(wanted[ir][0]) * gains[ir.l > 0] * matrices[ir][..., rows, columns]
        for ((_, ir), rows), ((_, out), columns) in pairs
        if ir == out
    ]
    return np.concatenate([each.reshape(*each.shape[:-2], -1) for each in pieces], -1)


def activation_gain(activation: Stored | None) -> float:
    """How much larger it is than ours."""
    if getattr(activation and activation["f"], "kind", None) != "silu":
        raise ValueError("only SiLU is implemented as an activation")
    assert activation is not None
    return number(activation["cst"]) / SILU_GAIN


def gate_gains(gate: Stored) -> tuple[float, float]:
    """Likewise, for the scalars and the gates of mace-torch's own gate or of e3nn's."""
    if gate.kind == "Gate":
        activations = (children(gate[name]["acts"]) for name in ("act_scalars", "act_gates"))
        found = [{(x["f"].kind, number(x["cst"])) for x in each} for each in activations]
    else:
        names = ("scalar", "gate")
        acting = [[x] if gate.get(f"_act_{x}") else [] for x in names]
        found = [{(gate[f"_act_{x}"].kind, gate[f"_{x}_cst"]) for x in each} for each in acting]
    gains = []
    for own, name, function in zip(found, ("silu", "sigmoid"), (dk.silu, dk.sigmoid)):
        if len(own) > 1 or any(kind != name for kind, _ in own):
            raise ValueError("only SiLU and the sigmoid are implemented in a gate")
        gains.append(min(own)[1] / Activation(function).gain if own else 1)
    return gains[0], gains[1]


def normed_network_weights(network: Stored, name: str) -> dict[str, np.ndarray]:
    modules = children(network["net"])
    found: dict[str, np.ndarray] = {}
    pattern = ["Linear", "LayerNorm", "SiLU"] * (len(modules) // 3) + ["Linear"]
    if [x.kind for x in modules] != pattern or any(x["eps"] != 1e-5 for x in modules[1::3]):
        raise ValueError("a radial network is not of Linear, LayerNorm and SiLU in turn")
    for n, each in enumerate(modules[::3]):
        found |= {f"{name}{n}": each["weight"].T, f"{name}{n}_bias": each["bias"]}
    for n, each in enumerate(modules[1::3]):
        found |= {f"{name}{n}_gain": each["weight"], f"{name}{n}_offset": each["bias"]}
    return {name: np.asarray(value, np.float64) for name, value in found.items()}


def network_weights(network: Stored) -> list[np.ndarray]:
    *inner, last = layers = children(network)
    if last.get("act") is not None:
        raise ValueError("a radial network ends in an activation, which is not implemented")
    gains = [activation_gain(each.get("act")) * math.sqrt(each["var_out"]) for each in inner]
    found = [
        np.asarray(each["weight"], np.float64) * gain / math.sqrt(each["var_in"])
        for each, gain in zip(layers, [1, *gains])
    ]
    return [*found[:-1], found[-1] * math.sqrt(last["var_out"])]


def _coupling_sign(degrees: tuple[int, ...], tensors: Stored | None) -> float:
    if tensors is None:
        return 1
    ours = o3.wigner_3j(degrees[0], degrees[1], degrees[2])
    written_out = 0 in degrees or degrees == (1, 1, 1)  # e3nn's code has no table for these
    theirs = tensors.get("_w3j_{}_{}_{}".format(*degrees), ours if written_out else None)
    if theirs is None or not abs(abs(overlap := np.sum(ours * theirs)) - 1) <= 1e-4:
        raise ValueError(f"its 3j tensor for the degrees {degrees} is missing or in another basis")
    return math.copysign(1, overlap)


def in_our_paths(
    weights: np.ndarray, block: Stored, ours: o3.TensorProduct, read: Callable[[bytes], Stored]
) -> np.ndarray:
    """The radial network's last matrix. MACE's edges point the other way, which negates the odd
    harmonics."""
    irreps = [irreps_of(block[name]) for name in ("irreps_in1", "irreps_in2", "irreps_out")]
    script = block["__codegen__"]["_compiled_main_left_right"]
    # From 0.5 on, e3nn stores a kind of code with its bytes, and has our signs.
    tensors, used, columns = read(script) if isinstance(script, bytes) else None, 0, {}
    for each in block["instructions"]:
        *ends, mode, weighted, scale, shape = each.arguments
        degrees = tuple(listed[n].ir.l for listed, n in zip(irreps, ends))
        scale = number(scale) * (-1) ** degrees[1] * _coupling_sign(degrees, tensors)
        columns[(*ends, mode, weighted)] = (
            scale * weights[:, used : (used := used + math.prod(shape))]
        )
    wanted = {tuple(each[:5]): each.path_weight for each in ours.instructions}
    if irreps != [ours.irreps_in1, ours.irreps_in2, ours.irreps_out] or set(wanted) != set(columns):
        raise ValueError(f"its convolution does not have the paths of {ours}")
    return np.concatenate([columns[path] / scale for path, scale in wanted.items()], 1)


def _change_of_basis(
    u: np.ndarray, irs: tuple[o3.Irrep, ...], out: o3.Irrep, order: int, backwards: bool = False
) -> np.ndarray:
    """The matrix from their weights to ours: both sets of polynomials are compared at points."""
    size = sum(ir.dim for ir in irs)
    u = np.asarray(u, np.float64).reshape(out.dim, *[size] * order, -1)
    paths = path_values(irs, out, order, np.zeros((0, size))).shape[-1]
    x = np.random.default_rng(0).standard_normal((2 * max(paths, u.shape[-1]) + 8, size))
    theirs = np.tensordot(x, u, (1, 1))
    for _ in range(order - 1):
        theirs = np.einsum("nmi...,ni->nm...", theirs, x)
    ours, theirs = (a.reshape(-1, a.shape[-1]) for a in (path_values(irs, out, order, x), theirs))
    given, made = (ours, theirs) if backwards else (theirs, ours)
    change = np.linalg.lstsq(made, given, rcond=_SPAN_TOLERANCE if backwards else 1e-9)[0]
    if not np.abs(made @ change - given).max() <= _SPAN_TOLERANCE * max(np.abs(given).max(), 1):
        raise ValueError(f"its U matrix of order {order} for {out} is in an unknown basis")
    return change


def _orders(block: Stored, ours: o3.SymmetricContraction) -> Iterator[tuple[Slot, tuple]]:
    """Each of their tensors of weights, in our order, with the arguments of its change of basis."""
    irs = tuple(ir for _, ir in ours.irreps_in)
    for (_, out), each in zip(ours.irreps_out, children(block["contractions"]), strict=True):
        lower = each["weights"].state["_parameters"]
        slots = [(each.state["_parameters"], "weights_max"), *((lower, key) for key in lower)]
        for order, slot in zip(range(ours.correlation, 0, -1), slots, strict=True):
            yield slot, (each[f"U_matrix_{order}"], irs, out, order)


def contraction_weights(block: Stored, ours: o3.SymmetricContraction) -> np.ndarray:
    pieces = [
        _change_of_basis(*basis) @ np.asarray(holder[key], np.float64)
        for (holder, key), basis in _orders(block, ours)
    ]
    return np.broadcast_to(np.concatenate(pieces, 1), ours.weight_shape)


def put_contraction_back(block: Stored, ours: o3.SymmetricContraction, weights: np.ndarray) -> None:
    """Paths are redundant, so theirs change as little as gives the same polynomial."""
    changes = np.split(weights - contraction_weights(block, ours), np.cumsum(ours.path_counts), 1)
    for ((holder, key), basis), change in zip(_orders(block, ours), changes):
        moved = _change_of_basis(*basis, backwards=True) @ change  # type: ignore[call-arg, misc]
        replace_tensor((holder, key), np.asarray(holder[key]) + moved)
