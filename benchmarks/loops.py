"""Our side of the cases on loops and on `jit` under a gradient."""

from collections.abc import Callable

import numpy as np

import dpkernels as dk

Call = Callable[[], object]
_STRETCH = 32


def _normal(*shapes: tuple[int, ...]) -> list[dk.Array]:
    rng = np.random.default_rng(0)
    return [dk.asarray(rng.standard_normal(shape, np.float32)) for shape in shapes]


def _swing(state: tuple, _: None) -> tuple:
    angle, speed = state
    speed = speed - 0.01 * dk.sin(angle)
    return (angle + 0.01 * speed, speed), None


def first_scan_gradient(steps: int) -> Call:
    """Each call compiles a new function, whose kernels are in the cache, and runs it once."""
    state = tuple(_normal((1024,), (1024,)))

    def call() -> object:
        return dk.jit(dk.grad(lambda x: dk.sum(dk.scan(_swing, x, length=steps)[0][0])))(state)[0]

    return call


def wave_gradient(steps: int, side: int, checkpointed: bool) -> Call:
    """Of the last field, for the squared speed of the medium."""

    def loss(speed: dk.Array, start: dk.Array) -> dk.Array:
        def step(fields: tuple, _: None) -> tuple:
            before, now = fields
            inner = now[1:-1, 1:-1]
            around = now[2:, 1:-1] + now[:-2, 1:-1] + now[1:-1, 2:] + now[1:-1, :-2]
            new = dk.zeros_like(now)
            new[1:-1, 1:-1] = 2 * inner - before[1:-1, 1:-1] + speed * (around - 4 * inner)
            return (now, new), None

        def run(fields: tuple, count: int = _STRETCH) -> tuple:
            return dk.scan(step, fields, length=count)[0]

        fields = start, start
        if checkpointed:
            stretch = dk.checkpoint(lambda fields, _: (run(fields), None))
            fields = run(dk.scan(stretch, fields, length=steps // _STRETCH)[0], steps % _STRETCH)
        return dk.sum((fields if checkpointed else run(fields, steps))[1] ** 2)

    gradient, (start,) = dk.jit(dk.grad(loss)), _normal((side, side))
    speed = dk.full((side - 2, side - 2), 0.2, "f4")
    return lambda: gradient(speed, start)


def network_gradient(batch: int, order: str) -> Call:
    weights = [each / 30 for each in _normal((784, 512), (512, 512), (512, 10))]
    x, y = _normal((batch, 784), (batch, 10))

    def loss(weights: list, x: dk.Array, y: dk.Array) -> dk.Array:
        hidden = dk.tanh(dk.tanh(x @ weights[0]) @ weights[1])
        return dk.mean((hidden @ weights[2] - y) ** 2)

    gradient = {
        "grad(jit(f))": dk.grad(dk.jit(loss)),
        "jit(grad(f))": dk.jit(dk.grad(loss)),
        "grad(f)": dk.grad(loss),
    }[order]
    return lambda: gradient(weights, x, y)[0]
