"""Fine-tune SevenNet on forces, which takes second derivatives of every op in the model.

The labels are model-labelled: forces on rattled copper from ASE's EMT potential, not from DFT.
"""

import argparse
from pathlib import Path

import numpy as np
from ase.build import bulk
from ase.calculators.emt import EMT
from rich.progress import track

import dpkernels as dk
from dpkernels.atomistic import SevenNet


def rmsprop(value, gradient, squares, rate, memory):
    squares = memory * squares + (1 - memory) * gradient**2
    return value - rate * gradient / (dk.sqrt(squares) + 1e-12), squares


def labelled(model, seed):
    atoms = bulk("Cu", cubic=True).repeat((2, 1, 1))
    atoms.rattle(0.1, seed=seed)
    return model.prepare(atoms, padded=True), dk.asarray(EMT().get_forces(atoms), np.float32)


def force_error(params, model, structure, forces):
    return dk.mean(dk.square(dk.subtract(model.predict(params, structure).forces, forces)))


@dk.jit(static_argnames="model")
def train(params, squares, model, structure, forces, rate, memory):
    gradients = dk.grad(force_error)(params, model, structure, forces)
    params, squares = dict(params), dict(squares)
    for name in squares:
        params[name], squares[name] = rmsprop(
            params[name], gradients[name], squares[name], rate, memory
        )
    return params, squares


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="`make weights` fetches SevenNet's")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--output", type=Path, default=Path("tuned.safetensors"))
    options = parser.parse_args()
    model = SevenNet.load(options.checkpoint)
    held_out = [labelled(model, seed) for seed in range(3)]

    def report(label, model):
        error = (
            np.mean([float(force_error(model.params, model, *each)) for each in held_out]) ** 0.5
        )
        print(f"{label}: held-out force error {1e3 * error:.1f} meV/A")

    report("before", model)
    tuned = [name for name in model.params if name.startswith(("layer", "readout"))]
    squares = {name: dk.zeros(model.params[name].shape) for name in tuned}
    for step in track(range(options.steps), "Fine-tuning"):
        example = labelled(model, len(held_out) + step)
        rate, memory = 1e-3 * (1 - step / options.steps), min(step / (step + 1), 0.9)
        model.params, squares = train(model.params, squares, model, *example, rate, memory)
    report("after", model)
    model.save(options.output)
    report(f"loaded from {options.output}", SevenNet.load(options.output))


if __name__ == "__main__":
    main()
