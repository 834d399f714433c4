"""A fastText-style classifier: which standard-library package does a docstring come from?

The data is this Python's own source, and each label is the package that the docstring stands in.
"""

import argparse
import ast
import itertools
import re
import sysconfig
import zlib
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from rich.progress import track

import dpkernels as dk

PACKAGES = [
    "asyncio",
    "concurrent",
    "email",
    "http",
    "importlib",
    "logging",
    "multiprocessing",
    "unittest",
    "urllib",
    "xml",
]
ROWS, WIDTH, BATCH = 2**16, 32, 32


def docstrings():
    """Distinct docstrings and their labels, so that none is both trained on and held out."""
    found, documented = {}, (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
    for label, package in enumerate(PACKAGES):
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            for node in (
                [] if "test" in path.parent.parts[-2:] else ast.walk(ast.parse(path.read_bytes()))
            ):
                if isinstance(node, documented) and (text := ast.get_docstring(node)):
                    found.setdefault(tuple(re.findall(r"[a-z]+", text.lower())), label)
    return list(found), np.array(list(found.values()))


def bags(texts):
    """Two features, hashed words and hashed pairs of words, in feature-major order."""
    grams = [*texts, *([" ".join(pair) for pair in itertools.pairwise(text)] for text in texts)]
    indices = np.array(
        [zlib.crc32(gram.encode()) % ROWS for bag in grams for gram in bag], np.int64
    )
    return dk.asarray(indices), dk.asarray(np.cumsum([0, *map(len, grams)]))


def cross_entropy(params, pooled, one_hot):
    logits = pooled @ params["weight"] + params["bias"]
    return -dk.sum(dk.log_softmax(logits) * one_hot) / len(one_hot)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--plot", type=Path, default=Path("docstring_loss.png"))
    options, rng = parser.parse_args(), np.random.default_rng(0)
    texts, labels = docstrings()
    held_out, training = np.split(rng.permutation(len(texts)), [len(texts) // 5])
    optimizer = dk.embedding.RowwiseAdagrad(lr=0.2)
    tables = dk.embedding.TableBatchedEmbedding(
        [(ROWS, WIDTH)] * 2, pooling="mean", optimizer=optimizer
    )
    weight = rng.standard_normal((2 * WIDTH, len(PACKAGES)), np.float32) / WIDTH**0.5
    params, losses = {"weight": dk.asarray(weight), "bias": dk.zeros(len(PACKAGES))}, []

    batches = [
        part
        for _ in range(options.epochs)
        for part in np.array_split(rng.permutation(training), len(training) // BATCH)
    ]
    for chosen in track(batches, "Training"):
        batch, one_hot = (
            bags([texts[n] for n in chosen]),
            np.eye(len(PACKAGES), dtype=np.float32)[labels[chosen]],
        )
        loss, (d_params, d_pooled) = dk.value_and_grad(cross_entropy, (0, 1))(
            params, tables(*batch), one_hot
        )
        tables.step(d_pooled, *batch)
        params = dk.tree_map(
            lambda value, gradient: dk.muladd(gradient, -0.1, value), params, d_params
        )
        losses.append(float(loss))

    logits = dk.add(
        dk.matmul(tables(*bags([texts[n] for n in held_out])), params["weight"]), params["bias"]
    )
    accuracy = np.mean(dk.asnumpy(logits).argmax(1) == labels[held_out])
    baseline = np.mean(labels[held_out] == np.bincount(labels[training]).argmax())
    print(
        f"{len(training)} docstrings for training and {len(held_out)} held out, "
        f"from {len(PACKAGES)} packages"
    )
    print(f"held-out accuracy {accuracy:.1%}; majority baseline {baseline:.1%}")
    figure = Figure(layout="constrained")
    figure.add_subplot(xlabel="step", ylabel="cross entropy", title="Training loss").plot(
        losses, linewidth=0.7
    )
    figure.savefig(options.plot)
    print(f"wrote {options.plot}")


if __name__ == "__main__":
    main()
