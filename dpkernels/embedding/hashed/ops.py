"""A lookup and a step as ops that run their Python at each call, since a growth moves the rows.

Transformations see the tables as a token, which a lookup reads and a step writes. If one hands an
op a copy of it, the copy tells whether the tables are still as they were.
"""

import numpy as np

from dpkernels.core.registry import custom_op
from dpkernels.core.rules import declare_linear
from dpkernels.embedding.hashed.settings import Settings
from dpkernels.embedding.hashed.store import NAME, Store
from dpkernels.embedding.lookup.bags import Bags, arrange
from dpkernels.embedding.lookup.updates import Update
from dpkernels.embedding.storage import checked_gradient
from dpkernels.runtime import arrays, devices, modes
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import Number
from dpkernels.runtime.programs.virtual import refuse_reading


def _expect_current(token: Array, store: Store) -> None:
    found = arrays.describe(token)
    if modes.current().recording:
        refuse_reading(found)
    is_own = found.pointer == arrays.describe(store.token).pointer
    if not is_own and arrays.asnumpy(token).tolist() != [store.version]:
        raise RuntimeError(
            f"{NAME}: a gradient needs the tables as they were before a step; take the gradient "
            "first, and step outside the function"
        )


@custom_op("dk::_look_up_ids")
def look_up(factors: Array | None, token: Array, store: Store, bags: Bags) -> Array:
    _expect_current(token, store)
    return store.pool(factors, bags)


@custom_op("dk::_factor_gradient_of_ids")
def _factor_gradient(grad: Array, token: Array, store: Store, bags: Bags) -> Array:
    _expect_current(token, store)
    return store.factor_gradient(grad, bags)


@custom_op("hashed::_step_on_ids", mutates=("token",))
def step(
    token: Array, grad: Array, factors: Array | None, store: Store, bags: Bags, rule: str,
    lr: float | Number, eps: float | Number, l2: float | Number, decoupled: float | Number,
    first_share: float | Number, second_share: float | Number,
) -> Array | None:  # fmt: skip
    _expect_current(token, store)
    if modes.current().rehearses:
        return (
            None if factors is None else store.factor_gradient(checked_gradient(grad, bags), bags)
        )
    update = Update(rule, lr, eps, l2, decoupled, first_share, second_share)
    try:
        return store.begin_step(update, grad, bags, factors)()
    finally:
        for each in {id(token): token, id(store.token): store.token}.values():
            arrays.write(arrays.describe(each), np.array([store.version], np.int64))


def _blank(shape: tuple[int, ...], store: Store) -> Array:
    return arrays.empty(shape, np.float32, store.device)


look_up.rules.blank = lambda factors, token, store, bags: _blank(bags.lookup.shape, store)
_factor_gradient.rules.blank = lambda grad, token, store, bags: _blank(bags.indices.shape, store)
step.rules.blank = lambda token, grad, factors, store, *_: (
    None if factors is None else _blank(factors.shape, store)
)
look_up.register_vjp(lambda grad, out, _, *rest: (_factor_gradient(grad, *rest), None, None, None))
_factor_gradient.register_vjp(lambda grad, out, _, *rest: (look_up(grad, *rest), None, None, None))
declare_linear(look_up, _factor_gradient)


def _sample(rng: np.random.Generator, shape: tuple[int, ...]) -> list[tuple]:
    settings = Settings.checked("sample", [8], None, "mean", "float32", "raise", 0, 0.5, None)
    store = Store(settings, devices.default_device(), False)
    batch = map(arrays.asarray, (rng.integers(-3, 3, 5), np.array([0, 2, 2, 5])))
    bags = arrange("sample", settings.unplaced, "mean", *batch)
    return [(rng.standard_normal(shape, np.float32), store.token, store, bags)]


look_up.register_samples(lambda rng: _sample(rng, (5,)))
_factor_gradient.register_samples(lambda rng: _sample(rng, (3, 8)))
