"""Adding small steps to float16 parameters, which rounding to nearest would lose.

The sum goes to one of its two neighbours, with chances that make its mean exact. The draw is a hash
of the element's place and of its step, so `apply_updates` stays a pure function. An optimizer makes
equal steps differ from one count to the next, in digits that a float16 gradient does not have.
"""

import numpy as np

from dpkernels import language as dl
from dpkernels.core.registry import custom_op
from dpkernels.functions.elementwise.catalogue import astype
from dpkernels.functions.elementwise.op import fixed
from dpkernels.functions.ordering.keys import flat
from dpkernels.functions.views import stacked
from dpkernels.kernels.kernel import builtin_kernel
from dpkernels.kernels.launch import launch
from dpkernels.language.types import Item, Memory
from dpkernels.random.hashing import GOLDEN, mixed, to_a_neighbouring_half
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array

_TURN = 4093  # counts after which the marks repeat

marked = fixed(
    lambda step, count: (
        step * (1 + (count % _TURN * 2531 % _TURN - _TURN // 2).astype("f4") * 2.0**-23)
    ),
    "marked",
)


@builtin_kernel
def add_at_random(item: Item, values: Memory, steps: Memory, size: int, out: Memory) -> None:
    at = item.get_id(0)
    value, step = dl.load(values, at, 1), steps[at]
    state = dl.uint64(at % size) * GOLDEN + mixed(dl.uint64(dl.bitcast(step, dl.uint32)))
    dl.store(out, at, to_a_neighbouring_half(value + step, state))


@custom_op("dk::_add_at_random", prepared=True)
def _added(values: Array, steps: Array, size: int) -> Array:
    """Each run of `size` elements draws alike."""
    out = arrays.empty_like(values)
    launch(add_at_random, out.size, flat(values), flat(steps), size, flat(out))
    return out


_added.register_vjp(lambda grad, out, values, steps, size: (grad, grad, None))
_added.register_jvp(lambda moved, out, values, steps, size: _added(moved[0], moved[1], size))
_added.register_batch(
    lambda count, batched, values, steps, size: _added(
        stacked(count, batched[0], values), stacked(count, batched[1], steps), size
    )
)
_added.register_reference(lambda values, steps, size: (values + steps).astype(values.dtype))
_added.register_samples(
    lambda rng: [(rng.standard_normal(21).astype("f2"), rng.standard_normal(21, "f4"), 21)]
)


def added_without_bias(values: Array, steps: Array) -> Array:
    return _added(values, astype(steps, np.float32), values.size)
