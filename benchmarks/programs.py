"""Ordinary NumPy programs, each written once for dk.jit, jax.jit and torch.compile.

A program takes a `Library` and a scale, and gives a function and its inputs.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Program = tuple[Callable[..., Any], list[np.ndarray]]


class Library(NamedTuple):
    xp: Any  # NumPy's names
    grad: Callable[..., Any]
    scan: Callable[..., Any] | None
    erf: Callable[..., Any]
    row_max: Callable[..., Any]
    softmax: Callable[..., Any]
    bordered: Callable[..., Any]  # by one zero on each side
    lower_solve: Callable[..., Any]


def _normal(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def black_scholes(lib: Library, size: int) -> Program:
    def below(z: Any) -> Any:
        return 0.5 + 0.5 * lib.erf(z * 0.5**0.5)

    def call_price(spot: Any, strike: Any, years: Any) -> Any:
        spread = 0.3 * lib.xp.sqrt(years)
        upper = (lib.xp.log(spot / strike) + 0.065 * years) / spread
        return spot * below(upper) - strike * lib.xp.exp(-0.02 * years) * below(upper - spread)

    return call_price, [np.abs(each) + 1 for each in _normal(*[(size,)] * 3)]


def softmax(lib: Library, size: int) -> Program:
    def shares(x: Any, bias: Any) -> Any:
        scores = x * 0.125 + bias
        raised = lib.xp.exp(scores - lib.row_max(scores))
        return raised / lib.xp.sum(raised, axis=1, keepdims=True)

    return shares, _normal((size, 4096), (4096,))


def norm_gradient(lib: Library, size: int) -> Program:
    def loss(given: tuple, target: Any) -> Any:
        x, weight = given
        centred = x - lib.xp.mean(x, axis=1, keepdims=True)
        variance = lib.xp.mean(centred * centred, axis=1, keepdims=True)
        return lib.xp.sum(centred / lib.xp.sqrt(variance + 1e-5) * weight * target)

    inputs = _normal((size, 1024), (1024,), (size, 1024))
    return lambda x, weight, target: lib.grad(loss)((x, weight), target), inputs


def gravity(lib: Library, size: int) -> Program:
    def pull(x: Any, mass: Any) -> Any:
        apart = x[None, :, :] - x[:, None, :]
        square = lib.xp.sum(apart * apart, axis=2) + 0.01
        strength = mass[None, :] / (square * lib.xp.sqrt(square))
        return lib.xp.sum(apart * strength[:, :, None], axis=1)

    x, mass = _normal((size, 3), (size,))
    return pull, [x, np.abs(mass)]


def pair_forces(lib: Library, size: int) -> Program:
    def energy(x: Any) -> Any:
        inverse = 1 / (lib.xp.sum((x[None, :, :] - x[:, None, :]) ** 2, axis=2) + 0.8)
        cube = inverse * inverse * inverse
        return lib.xp.sum(cube * cube - cube)

    return lib.grad(energy), [3 * _normal((size, 3))[0]]


def nearest(lib: Library, size: int) -> Program:
    def labels(points: Any, centres: Any) -> Any:
        apart = points[:, None, :] - centres[None, :, :]
        return lib.xp.argmin(lib.xp.sum(apart**2, axis=2), axis=1)

    return labels, _normal((size, 8), (64, 8))


def diffusion(lib: Library, size: int) -> Program:
    def ten_steps(u: Any) -> Any:
        for _ in range(10):
            p = lib.bordered(u)
            u = 0.2 * (u + p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:])
        return u

    return ten_steps, _normal((size, size))


def rotary(lib: Library, size: int) -> Program:
    def turned(x: Any, weight: Any, cos: Any, sin: Any) -> Any:
        x = x / lib.xp.sqrt(lib.xp.mean(x * x, axis=-1, keepdims=True) + 1e-6) * weight
        return x * cos + lib.xp.concatenate([-x[..., 64:], x[..., :64]], axis=-1) * sin

    return turned, _normal((size, 1024, 128), (128,), (1024, 128), (1024, 128))


def network(lib: Library, size: int) -> Program:
    def loss(w: tuple, x: Any, y: Any) -> Any:
        return lib.xp.mean((lib.xp.tanh(lib.xp.tanh(x @ w[0]) @ w[1]) @ w[2] - y) ** 2)

    def step(x: Any, y: Any, *w: Any) -> Any:
        return [each - 0.1 * slope for each, slope in zip(w, lib.grad(loss)(w, x, y))]

    x, y, *weights = _normal((size, 784), (size, 10), (784, 512), (512, 512), (512, 10))
    return step, [x, y, *(each / 30 for each in weights)]


def block(lib: Library, size: int) -> Program:
    """The gradient of a transformer's layer."""

    def normed(x: Any) -> Any:
        return x / lib.xp.sqrt(lib.xp.mean(x * x, axis=-1, keepdims=True) + 1e-6)

    def loss(w: tuple, x: Any) -> Any:
        q, k, v = ((normed(x) @ each).reshape(size, 256, 4, 64).swapaxes(1, 2) for each in w[:3])
        attended = lib.softmax(q @ k.swapaxes(2, 3) * 0.125) @ v
        x = x + attended.swapaxes(1, 2).reshape(x.shape) @ w[3]
        hidden = normed(x) @ w[4]
        return lib.xp.mean((x + (hidden / (1 + lib.xp.exp(-hidden))) @ w[5]) ** 2)

    x, *weights = _normal((size, 256, 256), *[(256, 256)] * 4, (256, 1024), (1024, 256))
    return lambda x, *w: lib.grad(loss)(w, x), [x, *(each / 16 for each in weights)]


def adam(lib: Library, size: int) -> Program:
    def update(*given: Any) -> Any:
        new = []
        for first in range(0, len(given), 4):
            value, slope, mean, square = given[first : first + 4]
            mean, square = 0.9 * mean + 0.1 * slope, 0.999 * square + 0.001 * slope * slope
            new += [value - 0.001 * mean / (lib.xp.sqrt(square) + 1e-8), mean, square]
        return new

    return update, list(map(np.abs, _normal(*([(128, 128)] * 4 + [(128,)] * 4) * size)))


def small(lib: Library, size: int) -> Program:
    def eight_layers(w: Any, x: Any) -> Any:
        for _ in range(8):
            x = lib.xp.tanh(x @ w)
            x = x / lib.xp.sum(x * x)
        return x

    return eight_layers, _normal((16, 16), (size, 16))


def oscillators(lib: Library, size: int) -> Program:
    def step(state: tuple, _: None) -> tuple:
        angle, speed = state
        speed = speed - 0.01 * lib.xp.sin(angle)
        return (angle + 0.01 * speed, speed), None

    return lambda *state: lib.scan(step, state, length=1000)[0], _normal((size,), (size,))


def recurrent(lib: Library, size: int) -> Program:
    def loss(w: Any, xs: Any, first: Any) -> Any:
        last, _ = lib.scan(lambda h, x: (lib.xp.tanh(h @ w + x), None), first, xs)
        return lib.xp.sum(last**2)

    w, xs, first = _normal((64, 64), (200, size, 64), (size, 64))
    return lib.grad(loss), [w / 10, xs, first]


def poisson(lib: Library, size: int) -> Program:
    """The gradient of a misfit in the potential, by the charge, on a periodic square."""

    def misfit(charge: Any, wanted: Any, down: Any, across: Any) -> Any:
        squares = down[:, None] ** 2 + across**2
        spectrum = lib.xp.fft.rfft2(charge) / lib.xp.where(squares > 0, squares, np.inf)
        return lib.xp.sum((lib.xp.fft.irfft2(spectrum) - wanted) ** 2)

    waves = [2 * np.pi * each(size).astype("f4") for each in (np.fft.fftfreq, np.fft.rfftfreq)]
    return lib.grad(misfit), _normal((size, size), (size, size)) + [8 * each for each in waves]


def gaussian_process(lib: Library, size: int) -> Program:
    """The gradient of the marginal likelihood by three length scales, the signal and the noise."""

    def surprise(logs: Any, x: Any, y: Any, identity: Any) -> Any:
        scales = lib.xp.exp(logs)
        apart = (x[:, None] - x) / scales[:3]
        covariance = scales[3] * lib.xp.exp(-0.5 * lib.xp.sum(apart**2, axis=2))
        factor = lib.xp.linalg.cholesky(covariance + scales[4] * identity)
        whitened = lib.lower_solve(factor, y)
        return 0.5 * lib.xp.sum(whitened**2) + lib.xp.sum(lib.xp.log(lib.xp.diagonal(factor)))

    x, noise = _normal((size, 3), (size, 1))
    y = np.sin(x.sum(1, keepdims=True)) + 0.3 * noise
    return lib.grad(surprise), [np.zeros(5, "f4"), x, y, np.eye(size, dtype="f4")]


SCIENCE = {poisson: 1024, gaussian_process: 2000}
# On a CPU, and on a GPU.
SIZES = {
    black_scholes: (1 << 22, 1 << 26),
    softmax: (2048, 16384),
    norm_gradient: (4096, 32768),
    gravity: (2048, 8192),
    pair_forces: (1024, 8192),
    nearest: (50_000, 500_000),
    diffusion: (1024, 4096),
    rotary: (32, 256),
    network: (256, 256),
    block: (4, 32),
    adam: (20, 20),
    small: (4, 4),
    oscillators: (1024, 1024),
    recurrent: (16, 16),
}
WITH_LOOPS = (oscillators, recurrent)  # which torch.compile would unroll


def call(
    lib: Library, name: str, scale: int, compile: Callable[..., Any], put: Callable[..., Any]
) -> Callable[[], Any]:
    """It returns the first result, to be compared."""
    function, inputs = globals()[name](lib, scale)
    compiled, given = compile(function), list(map(put, inputs))

    def run() -> Any:
        result = compiled(*given)
        return result[0] if isinstance(result, (tuple, list)) else result

    return run
