"""`fit`: its arguments, its ranks, and its files."""

import fnmatch
import importlib.util
import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast

import numpy as np
from ase.data import atomic_numbers
from tqdm.auto import tqdm

from dpkernels.atomistic.arguments import expect_amount, expect_count
from dpkernels.atomistic.data.dataset import Dataset, Example
from dpkernels.atomistic.data.statistics import counting
from dpkernels.atomistic.potential import Potential
from dpkernels.atomistic.ranks import ending_all, ending_together, take_share_of_host
from dpkernels.atomistic.training import plot as plotting
from dpkernels.atomistic.training.objective import Errors, Objective
from dpkernels.atomistic.training.run import DivergenceError, Run, Schedule
from dpkernels.atomistic.training.state import (
    State,
    checksum_of,
    differences,
    identity_of,
    load_state,
    save_state,
)
from dpkernels.extending import device_in_turn
from dpkernels.plumbing.files import PathLike, user_path

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

P = TypeVar("P", bound=Potential)

_LAUNCHERS = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK")
_LAST_RATE = 0.01  # of the first
_REPORTS = 20


def _communicator(given: "Intracomm | None") -> "Intracomm | None":
    if given is None and ("mpi4py.MPI" in sys.modules or any(map(os.environ.get, _LAUNCHERS))):
        if importlib.util.find_spec("mpi4py") is None:
            raise RuntimeError("under mpirun, fit needs mpi4py: install the extra 'mpi'")
        from mpi4py import MPI

        given = MPI.COMM_WORLD
    return given if given is not None and given.Get_size() > 1 else None


def _split(
    data: Iterable[Example], validation: Iterable[Example] | float | None, seed: int,
    type_weights: Mapping[str, float],
) -> tuple[Dataset, Dataset]:  # fmt: skip
    types = {each.config_type for each in counting("fit", data)} if type_weights else set()
    for name, weight in type_weights.items():
        expect_amount("fit", f"the weight of {name}", weight)
        if name not in types | {"Default"}:
            raise ValueError(f"fit: no example has the config_type {name!r}; they have {types}")
    training = counting("fit", data, type_weights)
    if not isinstance(validation, float):
        held_out = (
            None if validation is None else counting("fit's validation", validation, type_weights)
        )
        return training, held_out or Dataset([])
    if not 0 < validation < 1 or (count := math.ceil(validation * len(training))) >= len(training):
        raise ValueError(f"fit: cannot hold out {validation:g} of {len(training)} examples")
    order = np.random.default_rng(seed).permutation(len(training))
    return training[np.sort(order[count:])], training[np.sort(order[:count])]


def _lone(
    model: Potential, data: Dataset, given: Mapping[int | str, float] | None
) -> dict[int, float]:
    """The isolated energies, by species. A file may hold some that the model has no use for."""
    rows = model.element_rows
    if given is None:
        return {rows[z]: energy for z, energy in sorted(data.isolated.items()) if z in rows}
    for name, energy in given.items():
        if atomic_numbers.get(name, name) not in rows or not math.isfinite(energy):
            raise ValueError(f"fit: the model cannot take the reference energy {energy} for {name}")
    return dict(sorted((rows[atomic_numbers.get(x, x)], float(e)) for x, e in given.items()))


def _frozen_names(model: Potential, frozen: Iterable[str] | str) -> set[str]:
    names = set(model._CONSTANTS)
    for pattern in [frozen] if isinstance(frozen, str) else frozen:
        if not (
            found := [
                x for each in (pattern, f"{pattern}.*") for x in fnmatch.filter(model.params, each)
            ]
        ):
            raise ValueError(
                f"fit: {pattern!r} matches none of the parameters {list(model.params)}"
            )
        names.update(found)
    if names >= model.params.keys():
        raise ValueError("fit: all parameters are frozen")
    return names


def _rates(learning_rate: float | Callable[[int], float], steps: int) -> Callable[[int], float]:
    if callable(learning_rate):
        return lambda step: float(learning_rate(step))
    expect_amount("fit", "learning_rate", learning_rate)
    falling = (1 - _LAST_RATE) / 2
    return lambda n: (
        learning_rate * (_LAST_RATE + falling * (1 + math.cos(math.pi * n / max(steps, 1))))
    )


def _output(name: str, path: PathLike | None) -> Path | None:
    if path is not None and not user_path(path).absolute().parent.is_dir():
        raise ValueError(f"fit: there is no folder {user_path(path).parent} for the {name}")
    if path is not None and name == "plot" and importlib.util.find_spec("matplotlib") is None:
        raise RuntimeError("fit: a plot needs matplotlib")
    return None if path is None else user_path(path)


def fit(
    model: P,
    data: Iterable[Example],
    steps: int = 1000,
    validation: Iterable[Example] | float | None = None,
    seed: int = 0,
    *,
    batch_size: int = 8,
    learning_rate: float | Callable[[int], float] = 2e-3,
    energy_weight: float = 1.0,
    forces_weight: float = 1.0,
    stress_weight: float = 10.0,
    config_type_weights: Mapping[str, float] | None = None,
    reference_energies: Mapping[int | str, float] | None = None,
    frozen: Iterable[str] | str = (),
    ema_decay: float = 0.99,
    report_every: int | None = None,
    checkpoint: PathLike | None = None,
    stop_after: int | None = None,
    plot: PathLike | None = None,
    progress: bool = True,
    comm: "Intracomm | None" = None,
) -> P:
    """Fit a model to the examples with Adam, and return the result as a new model.

    The result has the moving average of the weights. `validation` is more examples, or the share of
    these to hold out; with it, the result is the average that did best on them.

    If the file `checkpoint` exists, the run resumes from it. Under `mpirun`, all ranks must make
    the same call, and they share each batch.
    """
    if not isinstance(model, Potential):
        raise TypeError(f"fit: expected a Potential, got {type(model).__name__}")
    every = max(steps // _REPORTS, 10) if report_every is None else report_every
    counts = {"steps": steps, "seed": seed, "stop_after": stop_after or 0}
    for name, count in {**counts, "batch_size": batch_size, "report_every": every}.items():
        expect_count("fit", name, count, int(name not in counts))
    weights = {
        "energy_weight": energy_weight,
        "forces_weight": forces_weight,
        "stress_weight": stress_weight,
    }
    for name, amount in {**weights, "ema_decay": ema_decay}.items():
        expect_amount("fit", name, amount)
    if ema_decay >= 1:
        raise ValueError(f"fit: ema_decay must be below 1, got {ema_decay}")
    ranks = _communicator(comm)
    place, is_first = take_share_of_host(ranks), ranks is None or ranks.Get_rank() == 0
    with ending_together(ranks):
        run_file, plot_file = _output("checkpoint", checkpoint), _output("plot", plot)
        model = model.to(device_in_turn(place, model.device)) if ranks else model
        listed = list(data) if isinstance(data, Iterable) and iter(data) is data else data
        training, held_out = _split(listed, validation, seed, config_type_weights or {})
        if not any(np.dot(each.weights, list(weights.values())) for each in training):
            raise ValueError("fit: the examples have none of the labels whose weight is above 0")
        lone, names = _lone(model, training, reference_energies), _frozen_names(model, frozen)
        size, rate = min(batch_size, len(training)), _rates(learning_rate, steps)
        schedule = Schedule(int(steps), int(size), int(seed), rate, float(ema_decay), int(every))
        plan = {
            "model": identity_of(model), "data": checksum_of(training),
            "validation": checksum_of(held_out), "reference_energies": lone,
            "frozen": sorted(names), "learning_rate": [rate(steps * n // 8) for n in range(8)],
            **{name: float(weight) for name, weight in weights.items()},
            **schedule._replace(rate=None)._asdict(),  # type: ignore[arg-type]
        }  # fmt: skip
        objective = Objective(model, training, held_out, lone, [*weights.values()], size, ranks)
        saved = load_state(run_file, plan, model) if run_file and run_file.exists() else None
    for other in ranks.allgather({**plan, "checkpoint": saved and saved[0].done}) if ranks else ():
        if changed := differences(other, {**plan, "checkpoint": saved and saved[0].done}):
            raise ValueError(
                f"fit: the ranks differ in {changed}; for a model on each, pass comm=MPI.COMM_SELF"
            )

    def keep(state: State) -> None:
        if run_file and is_first:
            save_state(run_file, plan, state, objective.offsets)
        if plot_file and is_first:
            plotting.draw(plot_file, state.history)

    run = Run(objective, {x: model.params[x] for x in sorted(names)}, schedule, keep)
    with ending_all(ranks, unless=DivergenceError):
        if saved is None:
            objective.align(model.params)
            state = run.first_state({x: y for x, y in model.params.items() if x not in names})
        else:
            state, objective.offsets = saved
        shown = {"total": steps, "initial": state.done, "disable": not (progress and is_first)}
        with tqdm(desc="Fitting", unit=" steps", **shown) as bar:
            state = run.until(state, steps if stop_after is None else min(stop_after, steps), bar)
        tuned = run.model_of(state)
    if ranks:
        ranks.Barrier()  # so that the files are whole when any rank returns
    return cast(P, tuned)


def errors_of(model: Potential, data: Iterable[Example]) -> Errors:
    """The root mean squares of a model's errors, and `fit`'s loss with its usual weights."""
    examples = counting("errors_of", data)
    objective = Objective(model, examples, (), {}, (1, 1, 10), min(len(examples), 8), None)
    return objective.errors(model.params, objective.training)
