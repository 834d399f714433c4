"""Small kernels, ops and arrays that several test modules use."""

import sys
import uuid

import numpy as np

import dpkernels as dk


@dk.kernel
def increment(item, x):
    x[item.get_id(0)] += 1


def unique():
    return f"tests::op_{uuid.uuid4().hex}"


OFFSET = 1.0


@dk.kernel
def scale_and_shift(item, x, factor, out):
    out[item.get_id(0)] = x[item.get_id(0)] * factor + OFFSET


def counted_op(**options):
    bodies = []

    @dk.custom_op(unique(), **options)
    def scaled(x: dk.Array, factor: dk.Array | float, *, times: int = 1) -> dk.Array:
        bodies.append(x.shape)
        for _ in range(times):
            x, previous = dk.empty_like(x), x
            dk.launch(scale_and_shift, x.shape, previous, factor, x)
        return x

    return scaled, bodies


def library_of(device):
    return sys.modules["cupy" if device.filter_string.startswith("cuda") else "dpnp"]


def counted(function, **options):
    """The compiled function, and a list that grows when it is traced."""
    traces = []
    return dk.jit(lambda *given: traces.append(1) or function(*given), **options), traces


def vector(*values):
    return dk.asarray(np.array(values, "f4"))


def random_view(rng, shape):
    """Equal views of a host and a device array, with random steps and axis order."""
    order = rng.permutation(len(shape))
    steps = rng.choice([1, 1, 2, -1, -3], len(shape))
    host = rng.integers(-9, 9, [shape[axis] * abs(steps[axis]) + 1 for axis in order]).astype("f4")
    index = tuple(slice(1, None, step) if step > 0 else slice(None, 0, step) for step in steps)
    back = tuple(np.argsort(order).tolist())
    placed = dk.transpose(dk.asarray(host), back)
    return host.transpose(back)[index], placed[index] if shape else placed


@dk.fuse
def swiglu(x, gate):
    return x * gate / (1 + dk.exp(-gate))
