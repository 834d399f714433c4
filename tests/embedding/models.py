"""Random batches, and tables written out with Python loops."""

import itertools

import numpy as np

import dpkernels as dk


def random_batch(rng, rows, bags):
    """`rows[n]` and `bags[n]` are feature n's table size and batch size."""
    lengths = [rng.integers(0, 6, count) for count in bags]
    indices = np.concatenate(
        [rng.integers(size, size=each.sum()) for size, each in zip(rows, lengths)]
    )
    return (
        indices,
        np.cumsum([0, *np.concatenate(lengths)]),
        rng.uniform(0.5, 2, indices.size).astype("f4"),
    )


def host_weights(tables):
    return [dk.asnumpy(each, "f8") for each in tables.weights]


def lookups(mapping, offsets, mean):
    """(position, feature, sample, factor) of every lookup in a batch of one size."""
    batch = (len(offsets) - 1) // len(mapping)
    for bag, (first, end) in enumerate(itertools.pairwise(offsets)):
        for position in range(first, end):
            yield position, *divmod(bag, batch), 1 / (end - first) if mean else 1


def plain_pass(weights, mapping, indices, offsets, factors, grad, mean):
    """The output, each table's gradient, and the factors' gradient."""
    columns = np.cumsum([0, *(weights[table].shape[1] for table in mapping)])
    out, sums, for_factors = (
        np.zeros(grad.shape),
        [np.zeros_like(each) for each in weights],
        np.zeros(len(indices)),
    )
    for position, feature, sample, scale in lookups(mapping, offsets, mean):
        table, row, part = (
            mapping[feature],
            indices[position],
            np.s_[sample, columns[feature] : columns[feature + 1]],
        )
        out[part] += scale * factors[position] * weights[table][row]
        sums[table][row] += scale * factors[position] * grad[part]
        for_factors[position] = scale * grad[part] @ weights[table][row]
    return out, sums, for_factors
