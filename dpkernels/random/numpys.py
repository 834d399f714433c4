"""NumPy's own generators, for scripts that were written for them.

They draw on the host and give NumPy's numbers, which are then copied to the default device.
"""

import functools
from collections.abc import Callable

import numpy as np

from dpkernels.errors import UntraceableError
from dpkernels.plumbing.trees import substituted
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.recording import current_recording


def _through_the_host(draw: Callable[..., object], /, *given: object, **options: object) -> Array:
    if current_recording() is not None:
        raise UntraceableError(
            "NumPy's generator would draw only while dk.jit traces, and not at later calls; pass "
            "the numbers in, or draw them from a dk.random.key"
        )
    if "out" in options:
        raise TypeError("a generator of NumPy's cannot write to out= on a device; use its result")
    on_host, named = substituted(
        (given, options), lambda x: arrays.asnumpy(x) if arrays.is_device_array(x) else x
    )
    found = draw(*on_host, **named)
    if draw.__name__ == "shuffle" and arrays.is_device_array(given[0]):
        given[0][...] = arrays.asarray(on_host[0], device=arrays.device_of(given[0]))  # type: ignore[index, arg-type]
    return arrays.asarray(found) if isinstance(found, np.ndarray) else found  # type: ignore[return-value]


class Generator:
    """It has the methods of `np.random.Generator`."""

    def __init__(self, on_host: np.random.Generator) -> None:
        self._on_host = on_host

    def __getattr__(self, name: str) -> Callable[..., Array]:
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self._on_host, name)
        return functools.partial(_through_the_host, found) if callable(found) else found


def default_rng(seed: int | None = None) -> Generator:
    """NumPy's generator, with NumPy's numbers. Draws from a `key` are faster, and compile."""
    return Generator(np.random.default_rng(seed))


def seed(seed: int | None = None) -> None:
    """Seed NumPy's global generator, which `rand`, `randn` and `random` draw from."""
    np.random.seed(seed)


def rand(*shape: int) -> Array:
    """As `np.random.rand`."""
    return _through_the_host(np.random.rand, *shape)


def randn(*shape: int) -> Array:
    """As `np.random.randn`."""
    return _through_the_host(np.random.randn, *shape)


def random(size: int | tuple[int, ...] | None = None) -> Array:
    """As `np.random.random`."""
    return _through_the_host(np.random.random, size)
