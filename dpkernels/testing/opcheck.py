"""`opcheck`: the tests that every op should pass, run on copies of its inputs."""

import contextlib
from collections.abc import Callable, Sequence

import numpy as np

from dpkernels.core.op import Op, OpFamily
from dpkernels.errors import OpCheckError, OutOfBoundsError
from dpkernels.runtime import arrays, modes
from dpkernels.runtime.devices import DeviceLike
from dpkernels.runtime.geometry import Array
from dpkernels.testing import derivative_checks, rule_checks
from dpkernels.testing.trial import Trial, expect_close, expect_identical
from dpkernels.transforms.jit.compiled import jit


def _bounds(trial: Trial) -> None:
    with modes.changed(checked=True):
        trial.run()
        if trial.differentiable:
            try:
                derivative_checks.gradients(trial, trial.random_like(trial.inexact_results))
            except OutOfBoundsError:
                raise
            except (TypeError, ValueError, RuntimeError):
                return  # the gradient check reports these


def _mutation(trial: Trial) -> None:
    values = trial.on_device()
    trial.call(values)
    for place in trial.places:
        if place[0] not in trial.op.schema.mutated:
            what = (
                f"{trial.name_of(place)}, which is not declared in mutates=, "
                "before and after the call"
            )
            expect_identical(
                what, trial.get(trial.values, place), arrays.asnumpy(trial.get(values, place))
            )


def _twice(trial: Trial, poisons: tuple[int, int], what: str) -> None:
    runs = []
    for poison in poisons:
        with modes.changed(poison=poison):
            runs.append(trial.run())
    for name, first in runs[0].items():
        expect_identical(f"{name} {what}", first, runs[1][name])


def _repeatability(trial: Trial) -> None:
    _twice(trial, (0x55, 0x55), "in two identical calls")


def _unwritten(trial: Trial) -> None:
    _twice(
        trial, (0x55, 0xAA), "with other contents in new arrays, so an element is left unwritten"
    )


def _reference(trial: Trial) -> None:
    if trial.op.reference is not None:
        expect_close("the reference", trial.run(), trial.run_reference(trial.values))


def _strided_copy(host: np.ndarray, device: DeviceLike) -> Array:
    """The same values, stored backwards with gaps that hold something else."""
    backwards = (slice(None, None, -2),) * host.ndim
    spaced = np.full([2 * size for size in host.shape], 77, host.dtype)
    spaced[backwards] = host
    stored = arrays.asarray(spaced, device=device)
    return stored[backwards] if host.ndim and host.size else arrays.asarray(host, device=device)


def _views(trial: Trial) -> None:
    with modes.changed(checked=True):
        strided = trial.call(trial.on_device(_strided_copy))
    expect_close("the result on contiguous arrays", strided, trial.run())


def _empty(trial: Trial) -> None:
    """Shorten to nothing every array that has the first one's length."""
    batched = [place for place in trial.places if trial.get(trial.values, place).ndim]
    lengths = [len(trial.get(trial.values, place)) for place in batched]
    chosen = [place for place, length in zip(batched, lengths) if length == lengths[0]]
    values = trial.replaced(
        trial.values, {place: trial.get(trial.values, place)[:0] for place in chosen}
    )
    try:
        wanted = trial.run_reference(values) if trial.op.reference else None
    except (ValueError, IndexError):
        wanted = None
    try:
        with modes.changed(checked=True):
            got = trial.call(trial.on_device(values=values))
    except OutOfBoundsError:
        raise
    except (ValueError, IndexError) as error:
        if wanted is None or isinstance(error, ValueError):
            return  # a clear refusal
        raise
    if wanted is not None:
        expect_close("the reference", got, wanted)


def _compiled(trial: Trial) -> None:
    """The first call traces on other values, so that a result which froze them shows."""

    @jit
    def call(given: list[Array]) -> object:
        return trial.op.schema.invoke(
            trial.op, trial.replaced(trial.values, dict(zip(trial.places, given)))
        )

    halved = {
        place: np.array(trial.get(trial.values, place) / 2, trial.get(trial.values, place).dtype)
        for place in trial.inexact_places
    }
    with contextlib.suppress(ValueError, IndexError):
        other = trial.on_device(values=trial.replaced(trial.values, halved))
        call([trial.get(other, place) for place in trial.places])
    values = trial.on_device()
    got = trial.collect(call([trial.get(values, place) for place in trial.places]), values)
    expect_close("the result without jit", got, trial.run())


CHECKS: dict[str, Callable[[Trial], None]] = {
    "bounds": _bounds,
    "mutation": _mutation,
    "repeatability": _repeatability,
    "unwritten": _unwritten,
    "reference": _reference,
    "views": _views,
    "empty": _empty,
    "jit": _compiled,
    "gradient": derivative_checks.first_derivative,
    "second_gradient": derivative_checks.second_derivative,
    "jvp": rule_checks.forward_rule,
    "batch": rule_checks.batch_rule,
}


def opcheck(
    op: Op | OpFamily, *arguments: object, checks: Sequence[str] | None = None, **keywords: object
) -> None:
    """Test an op on the given arguments, or on its registered samples. Raises OpCheckError.

    `checks` selects from: bounds, mutation, repeatability, unwritten, reference, views, empty,
    jit, gradient, second_gradient, jvp and batch.
    """
    if isinstance(op, OpFamily):
        (op, arguments), keywords = op.specialised(arguments, keywords), {}
    if not isinstance(op, Op):
        raise TypeError(f"opcheck: expected an op from custom_op or fuse, got {type(op).__name__}")
    if unknown := set(checks or ()) - set(CHECKS):
        raise ValueError(f"opcheck: no check is named {sorted(unknown)}; there are {list(CHECKS)}")
    cases = [arguments] if arguments or keywords else op.samples()
    if not cases:
        raise ValueError(f"opcheck: pass arguments for {op.name}, or give it register_samples")
    for case in cases:
        trial = Trial(op, op.schema.bind(case, keywords))
        for name, check in CHECKS.items():
            if checks is not None and name not in checks:
                continue
            try:
                check(trial)
            except Exception as error:
                cause = "" if isinstance(error, AssertionError) else f"{type(error).__name__}: "
                message = f"{op.name} failed the {name.replace('_', ' ')} check: {cause}{error}"
                raise OpCheckError(message, name) from error
