"""Recover a medium's wave speed from the waves that pass through it.

Sources around a square send pulses, which receivers on its edge record. Starting from a uniform
guess, gradient descent changes the speeds until simulated recordings match those. Each gradient
goes back through 1,000 steps of the wave equation, and keeps only a few of them in memory.
"""

import argparse

import numpy as np
from matplotlib.figure import Figure
from rich.progress import track

import dpkernels as dk

STRETCH = 25  # steps, between two fields that the gradient keeps
BACKGROUND, BORDER, PERIOD = 0.25, 10, 80  # cells a step; the cells that absorb; a pulse's steps


def true_medium(side):
    """A fast disc and a slow one."""
    y, x = np.mgrid[:side, :side] / side

    def disc(centre_x, centre_y):
        return 1 / (1 + np.exp((np.hypot(x - centre_x, y - centre_y) - 0.11) * side))

    return (BACKGROUND * (1 + 0.15 * disc(0.4, 0.42) - 0.15 * disc(0.62, 0.6))).astype("f4")


def on_a_ring(side, count):
    """The rows and columns of points that lie just inside the border."""
    angles, radius = 2 * np.pi * np.arange(count) / count, side / 2 - BORDER - 2
    return tuple(dk.asarray((side / 2 + radius * f(angles)).astype("i8")) for f in (np.sin, np.cos))


def simulator(side, steps, shots):
    """A function from the speeds to what the receivers record of each source."""
    edge = np.maximum(BORDER - np.minimum(np.arange(side), np.arange(side)[::-1]), 0)
    damping = dk.asarray(np.exp(-0.05 * np.add.outer(edge**2, edge**2) / BORDER**2), "f4")
    phase = (np.pi * (np.arange(steps) - PERIOD) / PERIOD) ** 2
    pulse = dk.asarray(((1 - 2 * phase) * np.exp(-phase)).reshape(-1, STRETCH), "f4")
    sources, receivers = on_a_ring(side, shots), on_a_ring(side, 64)

    def shot(speed, row, column):
        source = dk.at(dk.zeros((side, side)))[row, column].set(1.0)

        def step(fields, strength):
            before, now = fields
            curvature = dk.zeros_like(now)
            around = now[2:, 1:-1] + now[:-2, 1:-1] + now[1:-1, 2:] + now[1:-1, :-2]
            curvature[1:-1, 1:-1] = around - 4 * now[1:-1, 1:-1]
            new = damping * (2 * now - damping * before + speed**2 * curvature) + strength * source
            return (now, new), new[receivers]

        stretch = dk.checkpoint(lambda fields, strengths: dk.scan(step, fields, strengths))
        at_rest = dk.zeros((side, side)), dk.zeros((side, side))
        return dk.scan(stretch, at_rest, pulse)[1]

    return lambda speed: dk.vmap(shot, (None, 0, 0))(speed, *sources)


def draw(truth, found, losses, path):
    figure = Figure((12, 3.6), layout="constrained")
    axes = figure.subplots(1, 3)
    for axis, speed, title in zip(axes, (truth, found), ("The medium", "Recovered")):
        image = axis.imshow(speed, cmap="RdBu_r", vmin=truth.min(), vmax=truth.max())
        axis.set(title=title, xticks=[], yticks=[])
    figure.colorbar(image, ax=axes[:2], label="speed, cells a step")
    axes[2].semilogy(losses)
    axes[2].set(title="Misfit of the recordings", xlabel="iteration")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--side", type=int, default=96, help="cells along an edge")
    parser.add_argument("--shots", type=int, default=4)
    parser.add_argument("--iterations", type=int, default=30)
    parser.add_argument("--picture", default="wave_speed.png")
    options = parser.parse_args()
    if options.side < 4 * BORDER or options.shots < 1 or options.iterations < 1:
        parser.error(f"needs a side of {4 * BORDER} or more, a shot and an iteration")
    truth, record = true_medium(options.side), simulator(options.side, 1000, options.shots)
    recorded = dk.jit(record)(dk.asarray(truth))
    optimizer = dk.optim.adam(0.003, eps=1e-4)

    @dk.jit
    def improve(speed, state):
        def misfit(speed):
            return dk.sum((record(speed) - recorded) ** 2) / dk.sum(recorded**2)

        loss, gradient = dk.value_and_grad(misfit)(speed)
        updates, state = optimizer.update(gradient, state, speed)
        return loss, dk.clip(dk.optim.apply_updates(speed, updates), 0.1, 0.5), state

    speed = dk.full(truth.shape, BACKGROUND, "f4")
    state, losses = optimizer.init(speed), []
    for _ in track(range(options.iterations), "descending"):
        loss, speed, state = improve(speed, state)
        losses.append(float(loss))
    found = dk.asnumpy(speed)
    left = np.linalg.norm(found - truth) / np.linalg.norm(BACKGROUND - truth)
    print(f"the misfit fell from {losses[0]:.2e} to {losses[-1]:.2e}")
    print(f"{left:.0%} of the first guess's error in the speeds is left")
    draw(truth, found, losses, options.picture)
    print(f"wrote {options.picture}")


if __name__ == "__main__":
    main()
