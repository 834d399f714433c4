"""Fine-tune MACE or SevenNet on the energies, forces and stresses of any file that ASE reads.

Without a file, it trains on copper that is model-labelled by ASE's EMT potential, not by DFT.
"""

import argparse
import math
import sys
from pathlib import Path

import numpy as np
from ase.build import bulk
from ase.calculators.emt import EMT

from dpkernels.atomistic import DivergenceError, errors_of, fit, load_potential, read_dataset


def copper(count=40):
    rng = np.random.default_rng(0)
    for _ in range(count):
        atoms = bulk("Cu", cubic=True).repeat((2, 1, 1))
        atoms.set_cell(atoms.cell.array * rng.uniform(0.97, 1.03, 3), scale_atoms=True)
        atoms.rattle(0.1, rng=rng)
        atoms.calc = EMT()
        atoms.get_stress()
        yield atoms


def report(label, model, examples):
    _, energy, forces, stress = errors_of(model, examples)
    texts = {
        "force error {} meV/A": forces,
        "energy {} meV/atom": energy,
        "stress {} meV/A^3": stress,
    }
    parts = [text.format(f"{1e3 * x:.1f}") for text, x in texts.items() if not math.isnan(x)]
    print(f"{label}: held-out {', '.join(parts)}")


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="a model's file, or a name such as 7net-0")
    parser.add_argument("data", nargs="?", help="a training set; a tenth is held out")
    parser.add_argument("--head", help="MACE's head or SevenNet's modality")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch", type=int, default=4, help="structures in a step")
    parser.add_argument("--rate", type=float, default=2e-3, help="Adam's, at the start")
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--output", type=Path, default=Path("tuned.safetensors"))
    parser.add_argument("--export", type=Path, help="also write a file for mace-torch or sevenn")
    parser.add_argument("--plot", type=Path, help="of the learning curves")
    parser.add_argument("--stop-after", type=int, help="this many of the steps, to resume later")
    parser.add_argument("--resume", action="store_true", help="from the run beside --output")
    for quantity in ("energy", "forces", "stress"):
        parser.add_argument(f"--{quantity}-key", help="its name in the file, if that is unusual")
    parser.add_argument("--ignore", action="append", default=[], help="a key not to read")
    options = parser.parse_args()
    if options.output.suffix.lower() in (".model", ".pth"):
        parser.error("--output is a safetensors file; for a .model or a .pth, pass --export")
    if options.export and not options.export.parent.is_dir():
        parser.error(f"--export: there is no folder {options.export.parent}")
    return options


def main(options):
    model = load_potential(options.checkpoint, dtype=options.dtype, output=options.head)
    keys = {name: key for name, key in vars(options).items() if name.endswith("_key")}
    print(data := read_dataset(options.data or copper(), ignore=options.ignore, **keys))
    order = np.random.default_rng(0).permutation([n for n, x in enumerate(data) if any(x.weights)])
    if len(order) < 2:
        raise ValueError(f"there are {len(order)} examples, and one to hold out takes at least 2")
    held_out, training = data[order[::10]], data[np.delete(order, slice(None, None, 10))]
    report("before", model, held_out)
    run_file = Path(f"{options.output}.run")
    if options.resume and not run_file.exists():
        raise ValueError(f"there is no {run_file} to resume")
    if not options.resume:
        run_file.unlink(missing_ok=True)
    tuned = fit(
        model, training, options.steps, held_out, batch_size=options.batch,
        learning_rate=options.rate, checkpoint=run_file, stop_after=options.stop_after,
        plot=options.plot,
    )  # fmt: skip
    report("after", tuned, held_out)
    tuned.save(options.output)
    report(
        f"loaded from {options.output}",
        load_potential(options.output, dtype=options.dtype),
        held_out,
    )
    if options.export:
        tuned.export(options.export)


if __name__ == "__main__":
    try:
        main(parse_options())
    except (OSError, ValueError, DivergenceError) as error:
        sys.exit(f"finetune.py: {error}")
