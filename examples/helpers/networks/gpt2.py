"""GPT-2's architecture, over a dict of arrays with the names of its published weights."""

import functools
import math

import numpy as np

import dpkernels as dk


def initial_params(key, vocabulary, context, width, layers):
    matrices = {"wte": (vocabulary, width), "wpe": (context, width)}
    blocks = {
        "attn.c_attn": (1, 3),
        "attn.c_proj": (1, 1),
        "mlp.c_fc": (1, 4),
        "mlp.c_proj": (4, 1),
    }
    params = {}
    for n in range(layers):
        for name, (rows, columns) in blocks.items():
            matrices[f"h.{n}.{name}"] = (rows * width, columns * width)
            params[f"h.{n}.{name}.bias"] = dk.zeros(columns * width)
    for number, (name, shape) in enumerate(matrices.items()):
        drawn = dk.random.normal(dk.random.fold_in(key, number), shape)
        params[f"{name}.weight"] = dk.multiply(drawn, 0.02)
    for name in ["ln_f", *(f"h.{n}.ln_{m}" for n in range(layers) for m in (1, 2))]:
        params[f"{name}.weight"], params[f"{name}.bias"] = dk.ones(width), dk.zeros(width)
    return params


@dk.fuse
def gelu(x):
    """GPT-2's approximation, with (1 + tanh(u)) / 2 written as sigmoid(2 u)."""
    return x * dk.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))


def attention(mixed, heads, positions, cache):
    """`mixed` has queries, keys and values side by side, and `cache` earlier keys and values."""
    batch, length, _ = mixed.shape
    q, k, v = (x.reshape(batch, length, heads, -1).swapaxes(1, 2) for x in dk.split(mixed, 3, -1))
    if cache:
        cache[:] = k, v = [dk.index_add(old, positions, new, 2) for old, new in zip(cache, (k, v))]
    visible = dk.arange(k.shape[2]) <= positions[:, None] if cache else None
    attended = dk.nn.attention(q, k, v, causal=not cache, mask=visible)
    return attended.swapaxes(1, 2).reshape(batch, length, -1)


def layer_count(params):
    return sum(name.endswith("ln_1.weight") for name in params)


def logits(params, heads, tokens, start=0, caches=None):
    """For the token after each of `tokens`, which stand at the positions from `start`."""

    def norm(name, x):
        return dk.layer_norm(x, params[f"{name}.weight"], params[f"{name}.bias"])

    def linear(name, x):
        return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

    positions = dk.arange(tokens.shape[1]) + start
    x = dk.take(params["wte.weight"], tokens, 0) + dk.take(params["wpe.weight"], positions, 0)
    for n in range(layer_count(params)):
        mixed = linear(f"h.{n}.attn.c_attn", norm(f"h.{n}.ln_1", x))
        attended = attention(mixed, heads, positions, caches and caches[n])
        x = x + linear(f"h.{n}.attn.c_proj", attended)
        hidden = gelu(linear(f"h.{n}.mlp.c_fc", norm(f"h.{n}.ln_2", x)))
        x = x + linear(f"h.{n}.mlp.c_proj", hidden)
    return norm("ln_f", x) @ params["wte.weight"].T


def loss(params, heads, windows):
    return dk.mean(dk.nn.cross_entropy(logits(params, heads, windows[:, :-1]), windows[:, 1:]))


@functools.partial(dk.jit, static_argnums=(1, 2))
def _next_token(params, heads, temperature, key, tokens, start, caches):
    caches = [list(pair) for pair in caches]  # jit refuses changes to its arguments' lists
    last = logits(params, heads, tokens, start, caches)[:, -1:]
    if not temperature:
        return dk.argmax(last, -1), caches
    return dk.random.categorical(dk.random.fold_in(key, start), last / temperature), caches


def continued(params, heads, prompt, count, temperature=0.0, seed=0):
    """Yields `count` further tokens. When the context is full, it starts from its latter half."""
    (context, width), key = params["wpe.weight"].shape, dk.random.key(seed)
    room = min(context, len(prompt) + count)
    history, start, blank = list(prompt), room, dk.zeros((1, heads, room, width // heads))
    for number in range(count):
        if start == room:
            kept = history[-(room - room // 2 if number else room) :]
            tokens, start = dk.asarray(np.array([kept])), 0
            caches = [[blank, blank] for _ in range(layer_count(params))]
            key = dk.random.fold_in(key, number)
        token, caches = _next_token(params, heads, temperature, key, tokens, start, caches)
        tokens, start = token, start + tokens.shape[1]
        history.append(dk.asnumpy(token).item())
        yield history[-1]
