"""A tour on real input: the devices, a search of Python's manual, and a convolution on a crystal.

python examples/demo.py ["a question about Python" ...]
"""

import re
import sys
import timeit
from pydoc_data.topics import topics

import numpy as np
from ase.neighborlist import neighbor_list
from ase.spacegroup import crystal

import dpkernels as dk
from dpkernels import o3
from list_devices import show

QUESTIONS = ["catch an exception, then clean up finally", "align and pad a formatted number"]


def compare(title, ours, reference):
    """Print the error against NumPy and both times, and return our result.

    Reading one row waits for the device, without timing a copy of the rest.
    """
    got, wanted = dk.asnumpy(ours()), reference()
    error = np.abs(got - wanted).max() / np.abs(wanted).max()
    fast, plain = (
        min(timeit.repeat(f, number=1, repeat=3))
        for f in (lambda: dk.asnumpy(ours()[:1]), reference)
    )
    print(
        f"  {title}: error {error:.1e} against NumPy; {1e3 * fast:.2f} ms, "
        f"NumPy {1e3 * plain:.2f} ms"
    )
    if not error < 1e-4:
        sys.exit("the result differs from NumPy's")
    return got


def arithmetic():
    print("Fused arithmetic")
    a, b = np.random.default_rng(0).standard_normal((2, 2**22), np.float32)
    placed = dk.asarray(a), dk.asarray(b)
    compare(f"muladd of {a.size:,} floats", lambda: dk.muladd(*placed, 2.0), lambda: a * b + 2)


def search(questions, width=128):
    """Word vectors come from latent semantic analysis; a text is the weighted sum of its words'."""
    print("\nSearching Python's language reference by pooled embeddings")
    names, texts = (
        list(topics),
        [re.findall("[a-z]+", text.lower()) for text in [*topics.values(), *questions]],
    )
    words, indices = np.unique(np.concatenate(texts), return_inverse=True)
    offsets = np.cumsum([0, *map(len, texts)])
    counts = np.array(
        [np.bincount(bag, minlength=len(words)) for bag in np.split(indices, offsets[1:-1])]
    )
    rarity = np.log((len(names) + 1) / ((counts[: len(names)] > 0).sum(0) + 1))
    profiles = counts[: len(names)] * rarity
    directions = np.linalg.svd(
        profiles / np.linalg.norm(profiles, axis=1, keepdims=True), full_matrices=False
    )[2]
    table, weights = (
        directions[:width].T.astype(np.float32, order="C"),
        rarity[indices].astype(np.float32),
    )
    width = table.shape[1]

    layout = (
        np.array([0]),
        np.array([0, width]),
        width,
        width,
        np.array([0, len(words)]),
        len(words).bit_length(),
    )
    flat, *batch, factors = map(dk.asarray, (table.ravel(), indices, offsets, weights))
    lookup = dk.ops.fbgemm.dense_embedding_codegen_lookup_function
    vectors = compare(
        f"{len(indices):,} words in {len(texts)} texts",
        lambda: lookup(flat, *layout, *batch, 0, factors, None),
        lambda: np.array(
            [bag.sum(0) for bag in np.split(table[indices] * weights[:, None], offsets[1:-1])]
        ),
    )
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-30
    for question, scores in zip(questions, vectors[len(names) :] @ vectors[: len(names)].T):
        best = ", ".join(
            f"{names[n]} ({scores[n]:.2f})" for n in np.argsort(-scores)[:3] if scores[n] > 0
        )
        print(f"  {question!r} -> {best or 'no word of it is in the manual'}")


def convolve_with_numpy(tp, x, y, w, rows, cols):
    z, start = np.zeros((len(x), tp.irreps_out.dim)), 0
    for i, j, k, _, _, coefficient, (mul, _) in tp.instructions:
        coupling = o3.wigner_3j(tp.irreps_in1[i].ir.l, tp.irreps_in2[j].ir.l, tp.irreps_out[k].ir.l)
        sent = x[cols, tp.irreps_in1.slices()[i]].reshape(len(cols), mul, -1)
        messages = sent @ np.einsum("ijk,ej->eik", coupling, y[:, tp.irreps_in2.slices()[j]])
        messages *= coefficient * w[:, start : start + mul, None]
        np.add.at(z[:, tp.irreps_out.slices()[k]], rows, messages.reshape(len(cols), -1))
        start += mul
    return z


def convolve():
    print("\nAn equivariant convolution over alpha quartz")
    sites, cell = [(0.4697, 0, 2 / 3), (0.4135, 0.2669, 0.7857)], [4.916, 4.916, 5.405, 90, 90, 120]
    quartz = crystal(["Si", "O"], sites, spacegroup=154, cellpar=cell).repeat(3)
    harmonics, rng = o3.Irreps.spherical_harmonics(2), np.random.default_rng(0)
    tp = o3.ChannelwiseTensorProduct("32x0e + 32x1o", harmonics, harmonics, shared_weights=False)
    conv, x = (
        o3.TensorProductConv(tp),
        rng.standard_normal((len(quartz), tp.irreps_in1.dim), np.float32),
    )

    def edges_of(atoms):
        rows, cols, vectors, lengths = neighbor_list("ijDd", atoms, 5.0)
        y = o3.spherical_harmonics(harmonics, vectors.astype(np.float32), normalize=True)
        w = np.exp(-np.square(lengths[:, None] - np.linspace(1, 5, tp.weight_numel)))
        return y, w.astype(np.float32), rows, cols

    y, w, rows, cols = edges_of(quartz)
    placed, graph = [dk.asarray(each) for each in (x, y, w)], o3.Graph(rows, cols, len(quartz))
    title = f"{len(quartz)} atoms, {len(rows):,} edges"
    z = compare(
        title, lambda: conv(*placed, graph), lambda: convolve_with_numpy(tp, x, y, w, rows, cols)
    )

    rotation = o3.random_rotation(rng)
    quartz.set_cell(quartz.cell @ rotation.T, scale_atoms=True)
    rotated = conv(
        (x @ tp.irreps_in1.D_from_matrix(rotation).T).astype(np.float32), *edges_of(quartz)
    )
    error = np.abs(rotated - z @ tp.irreps_out.D_from_matrix(rotation).T).max() / np.abs(z).max()
    print(f"  rotating the crystal rotates the result, to within {error:.1e}")
    if not error < 1e-4:
        sys.exit("the convolution is not equivariant")


if __name__ == "__main__":
    show("Devices")
    print(f"Running on {dk.default_device().filter_string}. The first run compiles its kernels.\n")
    arithmetic()
    search(sys.argv[1:] or QUESTIONS)
    convolve()
