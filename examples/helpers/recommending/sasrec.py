"""SASRec (Kang and McAuley, 2018): causal attention over a user's items predicts the next one."""

import math

import numpy as np

import dpkernels as dk

CONTEXT, WIDTH, LAYERS, BATCH, NEGATIVES, DROPOUT = 50, 64, 2, 64, 256, 0.2
BEST, USERS_AT_ONCE = 10, 256
padded = dk.ops.fbgemm.jagged_to_padded_dense


def new_model(key, item_count, rate):
    """The items' table, which has its own optimizer, and the other parameters."""
    shapes = {"items": (item_count, WIDTH), "positions": (CONTEXT, WIDTH)}
    for n in range(LAYERS):
        shapes |= {f"mix{n}": (WIDTH, 3 * WIDTH), f"in{n}": (WIDTH, WIDTH), f"out{n}": (WIDTH,) * 2}
    params = {
        name: dk.multiply(dk.random.normal(dk.random.fold_in(key, number), shape), 0.05)
        for number, (name, shape) in enumerate(shapes.items())
    }
    tables = dk.embedding.TableBatchedEmbedding.from_pretrained(
        [params.pop("items")], pooling="none", optimizer=dk.embedding.Adam(rate)
    )
    return tables, params


def jagged(histories, capacity):
    """Indices, filled up to one size so that nothing is traced again, and offsets."""
    indices = np.concatenate(histories)
    offsets = np.cumsum([0, *map(len, histories)])
    return np.pad(indices, (0, capacity - len(indices))), offsets


def states(params, x, key=None):
    """From items' vectors (users, CONTEXT, WIDTH), a state after each. A key turns dropout on."""

    def dropped(x, number):
        return x if key is None else dk.nn.dropout(dk.random.fold_in(key, number), x, DROPOUT)

    x = dropped(dk.layer_norm(x + params["positions"]), 0)
    for n in range(LAYERS):
        q, k, v = dk.split((dk.layer_norm(x) @ params[f"mix{n}"])[:, None], 3, -1)  # one head
        x = x + dk.nn.attention(q, k, v, causal=True)[:, 0]
        hidden = dk.relu(dk.layer_norm(x) @ params[f"in{n}"])
        x = x + dropped(hidden @ params[f"out{n}"], n + 1)
    return dk.layer_norm(x)


def loss(params, rows, offsets, key):
    """The first bag of `rows` has items drawn at random, which each next item must outscore."""
    seen = padded(rows, [offsets[1:]], [CONTEXT + 1])
    after = states(params, seen[:, :-1], key)
    lead = dk.logsumexp(after @ rows[:NEGATIVES].T, -1) - dk.sum(after * seen[:, 1:], -1)
    counts = dk.arange(1, CONTEXT + 1) < (offsets[2:] - offsets[1:-1])[:, None]
    return dk.mean(dk.where(counts, dk.softplus(lead), 0.0)) / dk.mean(dk.astype(counts, "float32"))


def training_step(tables, optimizer, params, state, key, indices, offsets):
    key, now = dk.random.split(key)
    rows = tables(indices, offsets, padded=True)
    value, (d_params, d_rows) = dk.value_and_grad(loss, (0, 1))(params, rows, offsets, now)
    tables.step(d_rows, indices, offsets, padded=True)
    updates, state = optimizer.update(d_params, state, params)
    return dk.optim.apply_updates(params, updates), state, key, value


def training_batch(rng, histories, item_count):
    bags = [rng.integers(item_count, size=NEGATIVES)]
    for user in rng.integers(len(histories), size=BATCH):
        end = rng.integers(2, len(histories[user]) + CONTEXT)
        bags.append(histories[user][:end][-CONTEXT - 1 :])
    return jagged(bags, NEGATIVES + BATCH * (CONTEXT + 1))


def scores(tables, params, items, indices, offsets):
    """Of every item, to follow each history. `tables` may be quantised."""
    after = states(params, padded(tables(indices, offsets, padded=True), [offsets], [CONTEXT]))
    last = dk.take_along_axis(after, (offsets[1:] - offsets[:-1] - 1)[:, None, None], 1)
    return last[:, 0] @ items.T


def best_unseen(score, histories, item_count):
    """Each user's best items, and -1 where there are too few."""

    @dk.jit
    def choose(seen, indices, offsets):
        scores = dk.where(seen, -math.inf, score(indices, offsets))
        values, best = dk.top_k(scores, min(BEST, item_count))
        return dk.where(values > -math.inf, best, -1)

    found = []
    for first in range(0, len(histories), USERS_AT_ONCE):
        group = histories[first : first + USERS_AT_ONCE]
        seen = np.zeros((len(group), item_count), bool)
        for row, history in zip(seen, group):
            row[history] = True
        recent = [history[-CONTEXT:] for history in group]
        found.append(dk.asnumpy(choose(seen, *jagged(recent, len(group) * CONTEXT))))
    return np.concatenate(found)
