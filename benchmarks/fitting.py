"""Training MACE, beside mace-torch: `python -m benchmarks.fitting --help`."""

import argparse
import gc
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT

MODEL, BATCH = "build/mace/mpa.model", 32
SMALL = {"r_max": 4.5, "num_channels": 16, "max_L": 1, "max_ell": 2}
EPOCHS, SMALL_BATCH, RATE = 20, 10, 0.01


def silicon_batch() -> list[Atoms]:
    """Of 24 to 36 atoms, with random labels."""
    rng, found = np.random.default_rng(0), []
    for number in range(BATCH):
        atoms = bulk("Si").repeat([(3, 2, 2), (5, 3, 1), (4, 2, 2), (3, 3, 2)][number % 4])
        atoms.rattle(0.1, rng=rng)
        atoms.info.update(REF_energy=rng.normal(), REF_stress=rng.normal(0, 0.01, 6))
        atoms.arrays["REF_forces"] = rng.normal(0, 1, (len(atoms), 3))
        found.append(atoms)
    return found


def _peak_on_gpu(run: Callable[[], object]) -> int:
    """The most that is allocated at once, which is what torch's `max_memory_allocated` counts."""
    if (cupy := sys.modules.get("cupy")) is None:
        return 0
    pool, peaks = cupy.get_default_memory_pool(), [0]

    class Watch(cupy.cuda.MemoryHook):
        def malloc_postprocess(self, **_: object) -> None:
            peaks.append(pool.used_bytes())

    gc.collect()
    with Watch():
        run()
    return max(peaks)


def our_step(steps: int) -> dict[str, float]:
    """All of a step of `fit`, with its packing and its neighbour list."""
    from dpkernels.atomistic import MACE, fit, read_dataset

    times: list[float] = []

    def rate(step: int) -> float:
        times.append(time.perf_counter())
        return 1e-4

    options = {"batch_size": BATCH, "learning_rate": rate, "progress": False}
    model, data = MACE.load(MODEL), read_dataset(silicon_batch())
    peak = _peak_on_gpu(lambda: fit(model, data, 3, **options))
    fit(model, data, steps + 3, **options)
    return {"seconds": float(np.median(np.diff(times[-steps:]))), "bytes": peak}


def their_step(steps: int) -> dict[str, float]:
    """Its batch is made once, and is on the device already."""
    import torch
    from mace import data, modules, tools
    from torch_ema import ExponentialMovingAverage

    from benchmarks.mace_model import ELEMENTS, build

    device, model = "cuda" if torch.cuda.is_available() else "cpu", build().float()
    torch.set_default_dtype(torch.float32)
    if device == "cuda":
        from mace.cli.convert_e3nn_cueq import run

        model = run(model, device=device)
    keys, table = data.KeySpecification.from_defaults(), tools.AtomicNumberTable(ELEMENTS)
    graphs = [
        data.AtomicData.from_config(data.config_from_atoms(x, keys), table, 6.0)
        for x in silicon_batch()
    ]
    (batch,) = tools.torch_geometric.DataLoader(graphs, BATCH)
    model, batch, times = model.to(device), batch.to(device), []
    optimizer, loss = (
        torch.optim.Adam(model.parameters(), 1e-4),
        modules.WeightedEnergyForcesStressLoss(1, 1, 10),
    )
    average = ExponentialMovingAverage(model.parameters(), 0.99)
    for _ in range(steps + 3 if device == "cuda" else 3):
        times.append(time.perf_counter())
        optimizer.zero_grad()
        value = loss(batch, model(batch.to_dict(), training=True, compute_stress=True))
        value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10)
        optimizer.step()
        average.update()
        value.item()
    return {
        "seconds": float(np.median(np.diff([*times[1:], time.perf_counter()]))),
        "bytes": torch.cuda.max_memory_allocated() if device == "cuda" else 0,
    }


def alloys(count: int, seed: int) -> list[Atoms]:
    """Copper, silver and gold, model-labelled by ASE's EMT potential."""
    rng, found = np.random.default_rng(seed), []
    for _ in range(count):
        atoms = bulk("Cu", a=rng.uniform(3.8, 4.15)).repeat((2, 2, 3))
        atoms.numbers = rng.choice([29, 47, 79], len(atoms))
        atoms.rattle(rng.uniform(0.03, 0.15), rng=rng)
        atoms.info["REF_energy"] = (labels := EMT()).get_potential_energy(atoms)
        atoms.arrays["REF_forces"] = labels.get_forces(atoms)
        found.append(atoms)
    return found


def from_scratch(peers: Path, seed: int) -> None:
    from dpkernels.atomistic import MACE, errors_of, fit, read_dataset

    sets = {"train": alloys(200, 0), "valid": alloys(20, 1), "test": alloys(100, 2)}
    training, validation, test = map(read_dataset, sets.values())
    per_epoch, start = len(training) // SMALL_BATCH, time.perf_counter()
    ours = fit(
        MACE.new(training, seed, **SMALL), training, EPOCHS * per_epoch, validation, seed,
        batch_size=SMALL_BATCH, learning_rate=lambda step: RATE, forces_weight=100,
        report_every=per_epoch, progress=False,
    )  # fmt: skip
    middle = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        for name in ("train", "valid"):
            ase.io.write(Path(folder, f"{name}.xyz"), sets[name])
        options = {
            **SMALL, "name": "small", "train_file": "train.xyz", "valid_file": "valid.xyz",
            "E0s": "average", "batch_size": SMALL_BATCH, "max_num_epochs": EPOCHS, "lr": RATE,
            "seed": seed, "default_dtype": "float32", "plot": False,
        }  # fmt: skip
        command = [peers.absolute().with_name("mace_run_train"), "--ema"]
        command += [f"--{name}={value}" for name, value in options.items()]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        theirs, end = MACE.load(Path(folder, "small.model")), time.perf_counter()
    for name, model, seconds in (
        ("fit", ours, middle - start),
        ("mace_run_train", theirs, end - middle),
    ):
        _, energy, forces, _ = errors_of(model, test)
        errors = f"{1e3 * forces:.1f} meV/Å, {1e3 * energy:.1f} meV an atom"
        print(f"seed {seed}, {name}: {errors}, {seconds:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, help="a Python with mace-torch")
    parser.add_argument("--steps", type=int, default=3, help="to time")
    parser.add_argument("--seeds", type=int, default=0, help="of small models trained from scratch")
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_peer:
        print(json.dumps(their_step(options.steps)))
        return
    found = {"fit": our_step(options.steps)} if options.steps else {}
    if options.peers and options.steps:
        command = [options.peers, "-W", "ignore", "-m", __spec__.name, *sys.argv[1:], "--as-peer"]
        found["mace-torch"] = json.loads(
            subprocess.check_output(command, text=True).splitlines()[-1]
        )
    for name, each in found.items():
        ratio, memory = each["seconds"] / found["fit"]["seconds"], each["bytes"] / 1e6
        print(f"{name}: {1e3 * each['seconds']:,.1f} ms ({ratio:.2f}), {memory:,.0f} MB on a GPU")
    for seed in range(options.seeds):
        from_scratch(options.peers, seed)


if __name__ == "__main__":
    main()
