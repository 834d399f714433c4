"""Pieces of neural networks that are no plain NumPy."""

import operator
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from dpkernels import random
from dpkernels.core.placement import placed
from dpkernels.core.registry import custom_op
from dpkernels.core.rules import declare_reads
from dpkernels.functions import softmax
from dpkernels.functions.arranging import expand_dims, squeeze
from dpkernels.functions.creation import iota
from dpkernels.functions.elementwise.catalogue import astype, equal, exp, negative, total, where
from dpkernels.functions.elementwise.op import fixed
from dpkernels.functions.indexing.gathering import checked_places, picked
from dpkernels.functions.views import stacked
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import derive

__all__ = ["cross_entropy", "dropout", "one_hot"]


def _at_labels(x: Array, labels: Array) -> Array:
    return negative(squeeze(picked(x, expand_dims(labels, -1)), -1))


@custom_op("dk::_cross_entropy", prepared=True)
def _cross_entropy(logits: Array, labels: Array) -> tuple[Array, Array]:
    """The losses, and the logarithms of the probabilities."""
    if not logits.ndim or labels.shape != logits.shape[:-1]:
        raise ValueError(
            f"cross_entropy: expected a label for each row of {logits.shape}, got {labels.shape}"
        )
    labels = checked_places("cross_entropy", "labels", labels, logits.shape[-1], False)
    logarithms = softmax.log_softmax(logits)
    return _at_labels(logarithms, labels), logarithms


_slope = fixed(
    lambda grad, y, label, column: grad * where(label == column, exp(y) - 1, exp(y)),
    "cross_entropy_gradient",
)


@_cross_entropy.register_vjp
def _gradient(grad: Sequence[Array | None], out: tuple, logits: Array, labels: Array) -> tuple:
    terms, columns = [], iota(logits.shape[-1], arrays.device_of(logits))
    if grad[0] is not None:
        terms.append(_slope(expand_dims(grad[0], -1), out[1], expand_dims(labels, -1), columns))
    if grad[1] is not None:
        terms.append(softmax.log_softmax_gradient(grad[1], out[1], logits, -1)[0])
    return total(terms), None


@_cross_entropy.register_jvp
def _tangent(tangents: tuple, out: tuple, logits: Array, labels: Array, needs: tuple) -> tuple:
    moved = softmax.log_softmax_tangent(tangents, out[1], logits, -1)
    return _at_labels(moved, astype(labels, np.int64)), moved


@_cross_entropy.register_reference
def _reference(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    logarithms = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
    return -np.take_along_axis(logarithms, labels[..., None], -1)[..., 0], logarithms


_cross_entropy.register_batch(
    lambda size, flags, *given: _cross_entropy(*map(stacked, (size, size), flags, given))
)
_cross_entropy.register_samples(
    lambda rng: [(rng.standard_normal((3, 4, 37), np.float32), rng.integers(37, size=(3, 4)))]
)
declare_reads(_cross_entropy, lambda moving: [1], result=True)
_cross_entropy.rules.takes_absent_cotangents = True


@placed("logits", "labels")
def cross_entropy(logits: Array, labels: Array) -> Array:
    """One loss for each row of the last axis. A label outside the classes is an IndexError."""
    return _cross_entropy(logits, labels)[0]


def _kept_share(rate: float) -> float:
    if not 0 <= rate <= 1:
        raise ValueError(f"dropout: rate must be from 0 to 1, got {rate}")
    return 1 - float(rate)


_dropped = fixed(
    lambda x, unit, kept: where(unit < kept, x / where(kept == 0, 1.0, kept), 0), "dropout"
)


@placed("key", "x")
def dropout(key: Array, x: Array, rate: float) -> Array:
    """Each element is 0 with the probability `rate`, and else scaled so that its mean stays."""
    return _dropped(x, random.uniform(key, x.shape), derive(_kept_share, rate))


@placed("labels")
def one_hot(labels: Array, num_classes: int, *, dtype: DTypeLike = np.float32) -> Array:
    """Along a new last axis. A label outside the classes is an IndexError."""
    if operator.index(num_classes) < 0:
        raise ValueError(f"one_hot: num_classes must not be negative, got {num_classes}")
    labels = checked_places("one_hot", "labels", arrays.asarray(labels), num_classes, False)
    return astype(
        equal(expand_dims(labels, -1), iota(num_classes, arrays.device_of(labels))), dtype
    )
