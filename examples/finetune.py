"""Fine-tune MACE or SevenNet on the energies, forces and stresses of an extended XYZ file.

Without a file, it trains on copper that is model-labelled by ASE's EMT potential, not by DFT.
"""

import argparse
import sys
import zlib
from pathlib import Path

import numpy as np
from labels import SHAPES, copper, read_examples
from rich.progress import track

import dpkernels as dk
from dpkernels.atomistic import PotentialCalculator, load_potential

FROZEN = ("frequencies", "scale")
WEIGHTS = {"energy": 1.0, "forces": 1.0, "stress": 10.0}  # on eV an atom, eV/A and eV/A^3
SAVE_EVERY = 50


def report(label, model, examples):
    found = PotentialCalculator(model).evaluate(each.atoms for each in examples)
    pairs = list(zip(examples, found))
    energies = [(ours["energy"] - each.energy) / len(each.atoms) for each, ours in pairs]
    forces = np.concatenate([ours["forces"] - each.forces for each, ours in pairs])
    stresses = [
        ours["stress"] - each.stress.ravel()[[0, 4, 8, 5, 2, 1]]
        for each, ours in pairs
        if each.stress is not None
    ]

    def rms(errors):
        return f"{1e3 * np.sqrt(np.mean(np.square(errors))):.1f}"

    parts = [f"force error {rms(forces)} meV/A", f"energy {rms(energies)} meV/atom"]
    parts += [f"stress {rms(stresses)} meV/A^3"] if stresses else []
    print(f"{label}: held-out {', '.join(parts)}")


def align_energies(model, examples):
    """Codes differ by a constant for each element, which gradient steps would be slow to find."""
    found = PotentialCalculator(model).evaluate(each.atoms for each in examples)
    shares = [[np.mean(each.atoms.numbers == z) for z in model.element_rows] for each in examples]
    gaps = [(each.energy - ours["energy"]) / len(each.atoms) for each, ours in zip(examples, found)]
    offsets = np.linalg.lstsq(shares, gaps, rcond=1e-6)[0]
    shift = dk.asnumpy(model.params["shift"]) + offsets
    model.params = {**model.params, "shift": dk.asarray(shift, model.dtype, model.device)}


def labels_of(model, examples):
    stressed = np.array([each.stress is not None for each in examples])[:, None, None]
    volumes = np.array([each.atoms.cell.volume or 1 for each in examples])[:, None, None]
    labels = (
        [each.energy / len(each.atoms) for each in examples],
        np.concatenate([each.forces for each in examples]),
        [np.zeros((3, 3)) if each.stress is None else each.stress for each in examples],
        stressed / volumes,
    )
    return [dk.asarray(np.array(each), model.dtype, model.device) for each in labels]


def loss(tuned, model, batch, energies, forces, stresses, per_volume):
    ours = model.predict({**model.params, **tuned}, batch)
    errors = {
        "energy": batch.totals(ours.energies) / batch.sizes - energies,
        "forces": ours.forces - forces,
        "stress": ours.virial * per_volume - stresses,
    }
    return sum(WEIGHTS[name] * dk.mean(dk.square(error)) for name, error in errors.items())


def optimizer_for(rate, steps):
    schedule = dk.optim.cosine_decay_schedule(rate, max(steps, 1))
    return dk.optim.chain(dk.optim.clip_by_global_norm(10.0), dk.optim.adam(schedule))


def fit(model, examples, steps, batch_size, rate, state=None, first=0):
    """Updates `model.params`, and yields the number of steps done with the optimizer's state."""
    optimizer = optimizer_for(rate, steps)
    tuned = {name: value for name, value in model.params.items() if name not in FROZEN}
    state = optimizer.init(tuned) if state is None else state

    @dk.jit
    def update(tuned, state, gradients):
        updates, state = optimizer.update(gradients, state, tuned)
        return dk.optim.apply_updates(tuned, updates), state

    per_epoch = -(-len(examples) // batch_size)
    for step in range(first, steps):
        order = np.random.default_rng(step // per_epoch).permutation(len(examples))
        chosen = [examples[n] for n in order[step % per_epoch :: per_epoch]]
        batch = model.batch([each.atoms for each in chosen])
        value, gradients = dk.value_and_grad(loss)(tuned, model, batch, *labels_of(model, chosen))
        if not np.isfinite(float(value)):
            raise ValueError(f"the loss is not finite at step {step}; lower --rate")
        tuned, state = update(tuned, state, gradients)
        model.params = {**model.params, **tuned}
        yield step + 1, state


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="a model's file, or a name such as 7net-0")
    parser.add_argument("data", nargs="?", help="an extended XYZ file; a tenth is held out")
    parser.add_argument("--head", help="MACE's head or SevenNet's modality")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch", type=int, default=4, help="structures in a step")
    parser.add_argument("--rate", type=float, default=2e-3, help="Adam's, at the start")
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--output", type=Path, default=Path("tuned.safetensors"))
    parser.add_argument("--stop-after", type=int, help="this many of the steps, to resume later")
    parser.add_argument("--resume", action="store_true", help="from the run beside --output")
    for quantity in SHAPES:
        parser.add_argument(f"--{quantity}-key", default=quantity, help="its name in the file")
    options = parser.parse_args()
    if options.steps < 0 or options.batch < 1 or not 0 < options.rate < np.inf:
        parser.error("--steps must be at least 0, and --batch and --rate above it")
    if not options.output.parent.is_dir():
        parser.error(f"--output: there is no folder {options.output.parent}")
    return options


def main(options):
    model = load_potential(options.checkpoint, dtype=options.dtype, output=options.head)
    keys = {quantity: getattr(options, f"{quantity}_key") for quantity in SHAPES}
    if options.data is None and 29 not in model.elements:
        raise ValueError("the model does not know copper; give a file to train on")
    examples = read_examples(options.data, keys, model.elements) if options.data else copper()
    examples = [examples[n] for n in np.random.default_rng(0).permutation(len(examples))]
    held_out, training = examples[::10], [each for n, each in enumerate(examples) if n % 10]
    report("before", model, held_out)

    labels = np.concatenate([each.forces for each in examples]).tobytes()
    plan = {name: getattr(options, name) for name in ("steps", "batch", "rate", "dtype", "head")}
    plan["data"], run_file = zlib.crc32(labels), Path(f"{options.output}.run")
    run = {"plan": plan, "done": 0, "state": None}
    if options.resume:
        run = dk.load(run_file, model.device)
        if changed := [name for name in plan if plan[name] != run["plan"][name]]:
            raise ValueError(f"{run_file} was made with another choice of {', '.join(changed)}")
        model.params = run["params"]
    else:
        align_energies(model, training)
    steps = fit(
        model, training, options.steps, options.batch, options.rate, run["state"], run["done"]
    )
    for done, state in track(steps, "Fine-tuning", options.steps - run["done"]):
        if done % SAVE_EVERY == 0 or done in (options.steps, options.stop_after):
            dk.save(run_file, {"plan": plan, "done": done, "state": state, "params": model.params})
        if done == options.stop_after:
            break
    report("after", model, held_out)
    model.save(options.output)
    report(
        f"loaded from {options.output}",
        load_potential(options.output, dtype=options.dtype),
        held_out,
    )


if __name__ == "__main__":
    try:
        main(parse_options())
    except (OSError, ValueError) as error:
        sys.exit(f"finetune.py: {error}")
