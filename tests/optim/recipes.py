"""Optimizers as source text. Run with Optax installed, this writes tests/data/optax.npz."""

import numpy as np

RECIPES = """
o.sgd(0.1)
o.sgd(o.linear_schedule(0.1, 0.01, 4, 1), momentum=0.9)
o.sgd(o.exponential_decay(0.1, 2, 0.5, 1, staircase=True, end_value=0.03), 0.8, nesterov=True)
o.adam(0.01)
o.adam(o.cosine_decay_schedule(0.1, 5, alpha=0.1), b1=0.5, b2=0.9, eps=0.01, eps_root=0.1)
o.adamw(0.1)
o.adamw(o.warmup_cosine_decay_schedule(0, 0.1, 2, 6, 0.01), weight_decay=0.3, mask=[True, False])
o.chain(o.clip_by_global_norm(4.0), o.sgd(o.constant_schedule(0.5)))
""".strip().splitlines()


def trained(recipe, o, asarray, wrap=lambda step: step):
    """Two parameters after eight steps of given gradients."""
    rng, optimizer = np.random.default_rng(0), eval(recipe, {"o": o})
    params, *gradients = (
        [asarray(rng.standard_normal(shape, "f4")) for shape in [(3, 4), (4,)]] for _ in range(9)
    )

    @wrap
    def step(params, state, gradient):
        updates, state = optimizer.update(gradient, state, params)
        return o.apply_updates(params, updates), state

    state = optimizer.init(params)
    for gradient in gradients:
        params, state = step(params, state, gradient)
    return params


if __name__ == "__main__":
    import jax
    import optax

    found = [trained(recipe, optax, jax.numpy.asarray) for recipe in RECIPES]
    weight, bias = map(np.array, zip(*found))
    np.savez("tests/data/optax.npz", weight=weight, bias=bias, source=f"optax {optax.__version__}")
