"""The benchmark's inputs. Both sides import this, so it needs NumPy alone."""

import itertools
import math
from typing import Any

import numpy as np

_BLOCK = 4_194_301  # a prime, so that repeats of it do not line up with rows

SH = {l: "+".join(f"{n}{'eo'[n % 2]}" for n in range(l + 1)) for l in (1, 2, 3)}


def _both_parities(mul: int, lmax: int) -> str:
    return "+".join(f"{mul}x{l}{parity}" for l in range(lmax + 1) for parity in "oe")


_SEVENNET = "128x0e+64x1e+32x2e+32x3e"
_DIFFDOCK = "10x1o+10x1e+48x0e+48x0o"
# OpenEquivariance's production problems: irreps_in1, irreps_in2, and the filter or the output.
CHANNELWISE = {
    "mace-large": ("128x0e+128x1o+128x2e", SH[3], SH[3]),
    "mace-medium": ("128x0e+128x1o", SH[3], SH[2]),
    "nequip-lips": (_both_parities(32, 2), SH[2], _both_parities(32, 2)),
    "nequip-revmd17-aspirin": (_both_parities(64, 1), SH[1], _both_parities(64, 1)),
    "nequip-revmd17-toluene": (_both_parities(64, 2), SH[2], _both_parities(64, 2)),
    "nequip-revmd17-benzene": (_both_parities(64, 3), SH[3], _both_parities(64, 3)),
    "nequip-water": (_both_parities(32, 1), SH[1], _both_parities(32, 1)),
    "nequix-mp-1": ("128x0e+64x1o+32x2e+32x3o", SH[3], SH[3]),
    "sevennet-l3i5": (_SEVENNET, "0e+1e+2e+3e", _SEVENNET),
}
FULLY_CONNECTED = {
    "diffdock-l1": (_DIFFDOCK, SH[1], _DIFFDOCK),
    "diffdock-l2": (_DIFFDOCK, SH[2], _DIFFDOCK),
}
CONTRACTION = ("128x0e+128x1o+128x2e+128x3o", "128x0e+128x1o", 3, 10)


def normal(shape: tuple[int, ...], seed: int, upload: Any, join: Any) -> Any:
    """Standard normal float32. A large array repeats one block, joined on the device."""
    size = math.prod(shape)
    block = upload(np.random.default_rng(seed).standard_normal(min(size, _BLOCK), np.float32))
    whole, rest = divmod(size, len(block))
    return join([block] * whole + [block[:rest]]).reshape(shape)


def uniform_bags(rows: int, bags: int, length: int = 40) -> tuple[np.ndarray, np.ndarray]:
    return np.random.default_rng(1).integers(rows, size=bags * length), np.arange(bags + 1) * length


def zipf_bags(
    tables: int, rows: int, batch: int, length: int = 20
) -> tuple[np.ndarray, np.ndarray]:
    """Each table's rows are drawn with probability rank ** -1.05, and the ranks are shuffled."""
    rng, weights = np.random.default_rng(2), np.arange(1, rows + 1) ** -1.05
    draws = [
        rng.permutation(rows)[rng.choice(rows, batch * length, p=weights / weights.sum())]
        for _ in range(tables)
    ]
    return np.concatenate(draws), np.arange(tables * batch + 1) * length


def jagged_offsets(rows: int, most: int) -> np.ndarray:
    return np.cumsum([0, *np.random.default_rng(6).integers(most + 1, size=rows)])


def dlrm(count: int, width: int, batch: int) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """Weights and biases of networks 13-512-256-width and -512-256-1, dense features and clicks."""
    rng, params = np.random.default_rng(7), []
    for sizes in ((13, 512, 256, width), (width + count * (count + 1) // 2, 512, 256, 1)):
        for shape in itertools.pairwise(sizes):
            weight = rng.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5)
            params += [weight, np.zeros(shape[1], np.float32)]
    return params, rng.random((batch, 13), np.float32), rng.random(batch, np.float32).round()


def regular_graph(nodes: int, degree: int = 40) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Random, symmetric and sorted, as OpenEquivariance's deterministic mode needs."""
    rng, every = np.random.default_rng(3), np.tile(np.arange(nodes), degree // 2)
    partners = np.concatenate([rng.permutation(nodes) for _ in range(degree // 2)])
    rows, cols = np.concatenate([every, partners]), np.concatenate([partners, every])
    order = np.lexsort((cols, rows))
    rows, cols = rows[order], cols[order]
    return rows, cols, np.lexsort((rows, cols))


def chain(library: Any, x: Any, y: Any) -> Any:
    z = x * y + 0.5
    return library.where(z > 0, z, z * 0.1) * library.sigmoid(y) - x * x


def network_shapes(batch: int, w: int = 512) -> list[tuple[int, ...]]:
    """Of the weights and biases of a 784-w-w-10 network, its inputs and its targets."""
    return [(784, w), (w,), (w, w), (w,), (w, 10), (10,), (batch, 784), (batch, 10)]


def network_loss(library: Any, params: list, x: Any, y: Any) -> Any:
    for layer, (w, b) in enumerate(zip(params[::2], params[1::2])):
        x = library.add(library.multiply(library.matmul(x, w), len(w) ** -0.5), b)
        x = library.tanh(x) if layer < 2 else x
    return library.mean(library.square(library.subtract(x, y)))


def network_step(grad: Any, loss: Any, params: list, x: Any, y: Any) -> list:
    return [value - 0.1 * slope for value, slope in zip(params, grad(loss)(params, x, y))]


_SMALL_REPEATS = [(2, 2, 1), (3, 2, 1), (2, 2, 2), (3, 3, 1), (5, 2, 1), (3, 2, 2), (5, 3, 1)]


def rock_salt(repeats: list[int]) -> Any:
    from ase.build import bulk

    atoms = bulk("NaCl", "rocksalt", a=5.64, cubic=True).repeat(repeats)
    atoms.rattle(0.05, seed=0)
    return atoms


def silicon(repeats: list[int]) -> Any:
    from ase.build import bulk

    atoms = bulk("Si", cubic=True).repeat(repeats)
    atoms.rattle(0.05, seed=0)
    return atoms


def small_crystals(count: int) -> list[Any]:
    """Rock salt of 8 to 30 atoms."""
    from ase.build import bulk

    rng, found = np.random.default_rng(0), []
    for repeats in rng.permutation(np.resize(_SMALL_REPEATS, (count, 3))):
        found.append(bulk("NaCl", "rocksalt", a=5.64).repeat(repeats))
        found[-1].rattle(0.05, rng=rng)
    return found


# Compounds and their lattice constants, in angstroms.
_PROTOTYPES = {
    "rocksalt": {"NaCl": 5.6, "MgO": 4.2, "LiF": 4.0, "TiN": 4.2, "KBr": 6.6, "PbS": 5.9},
    "zincblende": {"GaAs": 5.7, "SiC": 4.4, "ZnS": 5.4, "InP": 5.9, "Si2": 5.4, "CdTe": 6.5},
    "cesiumchloride": {"NiAl": 2.9, "CsI": 4.6, "CuZn": 3.0, "TiFe": 3.0},
    "fluorite": {"CaF2": 5.5, "ZrO2": 5.1, "SiMg2": 6.4, "OLi2": 4.6},
}


def unrelaxed_crystals(count: int) -> list[Any]:
    """Cells of 2 to 20 atoms of twenty compounds, strained by 3% and rattled by 0.1 angstroms."""
    from ase.build import bulk

    rng, found = np.random.default_rng(0), []
    kinds = [(x, kind, a) for kind, each in _PROTOTYPES.items() for x, a in each.items()]
    while len(found) < count:
        formula, kind, a = kinds[rng.integers(len(kinds))]
        atoms = bulk(formula, kind, a=a).repeat(rng.integers(1, 4, 3))
        if len(atoms) <= 20:
            atoms.set_cell(atoms.cell @ (np.eye(3) + rng.normal(0, 0.03, (3, 3))), scale_atoms=True)
            atoms.rattle(0.1, rng=rng)
            found.append(atoms)
    return found


def warm(atoms: Any, kelvin: float = 600) -> Any:
    from ase.units import kB

    spread = np.sqrt(atoms.get_masses() * kB * kelvin)[:, None]
    atoms.set_momenta(spread * np.random.default_rng(0).standard_normal((len(atoms), 3)))
    return atoms


class Stepping:
    """Each call moves the atoms, and has ASE compute the forces. Beside its own small swing, each
    atom follows a shear wave of up to 0.8 angstroms, so lists of neighbours must be rebuilt."""

    cycle = 40  # calls, which are timed by their mean

    def __init__(self, atoms: Any) -> None:
        swings = 0.05 * np.random.default_rng(1).standard_normal((2, len(atoms), 3))
        swings[0, :, 0] += 0.8 * np.cos(2 * np.pi * atoms.get_scaled_positions()[:, 2])
        angles = np.linspace(0, 2 * np.pi, self.cycle, endpoint=False)
        frames = [atoms.positions + swings[0] * np.sin(t) + swings[1] * np.cos(t) for t in angles]
        self._atoms, self._frames = atoms, itertools.cycle(frames)

    def __call__(self) -> np.ndarray:
        self._atoms.positions = next(self._frames)
        return self._atoms.get_forces()


SMALL_CNN = (16, 1, 3, 3), (32, 16, 3, 3), (32 * 7 * 7, 10)
PUBLISHED_RESNET = "microsoft/resnet-50"
PUBLISHED_GPT2 = "distilbert/distilgpt2"
PROMPT = [464, 3139, 286, 4881, 318]  # "The capital of France is"


def optimizer_shapes(count: int) -> list[tuple[int, ...]]:
    return [(256, 256), (256,)] * (count // 2)


def labels(shape: tuple[int, ...], classes: int) -> np.ndarray:
    return np.random.default_rng(4).integers(classes, size=shape)


def small_gpt2(batch: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Parameters and tokens of the example's sizes: 3 layers of width 128, and a context of 64."""
    shapes = {"wte.weight": (96, 128), "wpe.weight": (64, 128)}
    linear = {"attn.c_attn": (128, 384), "attn.c_proj": (128, 128)}
    linear |= {"mlp.c_fc": (128, 512), "mlp.c_proj": (512, 128)}
    block = {"ln_1": (128,), "ln_2": (128,), **linear}
    layers = {"ln_f": (128,), **{f"h.{n}.{x}": block[x] for n in range(3) for x in block}}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    rng = np.random.default_rng(5)
    params = {name: rng.standard_normal(shape, np.float32) / 20 for name, shape in shapes.items()}
    return params, labels((batch, 65), 96)
