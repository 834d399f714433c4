"""Labels of classes: their cross-entropy, and their one-hot form."""

import functools
import operator
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from dpkernels.core.placement import placed
from dpkernels.core.registry import custom_op
from dpkernels.functions import reductions, softmax
from dpkernels.functions.arranging import expand_dims, squeeze
from dpkernels.functions.creation import iota, zeros_like
from dpkernels.functions.elementwise.catalogue import astype, equal, exp, log, subtract
from dpkernels.functions.elementwise.op import fixed
from dpkernels.functions.indexing.gathering import checked_places, picked
from dpkernels.functions.views import stacked
from dpkernels.language import promotion
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array
from dpkernels.transforms.forward import jvp
from dpkernels.transforms.jit.compiled import Compiled
from dpkernels.transforms.reverse import vjp


def _columns(logits: Array) -> Array:
    return iota(logits.shape[-1], arrays.device_of(logits))


def _parts(logits: Array, labels: Array) -> tuple[Array, Array, Array]:
    """The losses, each row's maximum, and the logsumexp of the row less that."""
    dtype = softmax.real_type("cross_entropy", logits)
    wide = astype(logits, promotion.working(dtype))
    labels = checked_places("cross_entropy", "labels", labels, logits.shape[-1], False)
    top = reductions.max(wide, -1) if logits.size else reductions.sum(wide, -1)
    shifted = subtract(wide, expand_dims(top, -1))
    rest = log(reductions.sum(exp(shifted), -1))
    own = squeeze(picked(wide, expand_dims(labels, -1)), -1)
    return astype(subtract(rest, subtract(own, top)), dtype), top, rest


_compiled = functools.partial(Compiled, is_users=False)
_compiled_parts = _compiled(_parts)


@custom_op("dk::_cross_entropy")
def _cross_entropy(logits: Array, labels: Array) -> tuple[Array, Array, Array]:
    if not logits.ndim or labels.shape != logits.shape[:-1]:
        raise ValueError(
            f"cross_entropy: expected a label for each row of {logits.shape}, got {labels.shape}"
        )
    return _compiled_parts(logits, labels)


_slope = fixed(
    lambda x, grad, top, rest, label, column: grad * (exp(x - top - rest) - (label == column)),
    "cross_entropy_gradient",
)


@_compiled
def _slopes(logits: Array, *of_rows: Array) -> Array:
    found = _slope(logits, *(expand_dims(each, -1) for each in of_rows), _columns(logits))
    return astype(found, logits.dtype)


@_cross_entropy.register_vjp
def _gradient(grad: Sequence[Array | None], out: tuple, logits: Array, labels: Array) -> tuple:
    if grad[1] is None and grad[2] is None:
        return _slopes(logits, grad[0], out[1], out[2], labels), None
    whole = tuple(zeros_like(y) if each is None else each for each, y in zip(grad, out))
    return vjp(lambda x: _parts(x, labels), logits)[1](whole)[0], None


@_cross_entropy.register_jvp
def _tangent(tangents: tuple, out: tuple, logits: Array, labels: Array, needs: tuple) -> tuple:
    return jvp(lambda x: _parts(x, labels), (logits,), tangents[:1])[1]


@_cross_entropy.register_reference
def _reference(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, ...]:
    top, whole = logits.max(-1), np.logaddexp.reduce(logits, -1)
    return whole - np.take_along_axis(logits, labels[..., None], -1)[..., 0], top, whole - top


_cross_entropy.register_batch(
    lambda size, flags, *given: _cross_entropy(*map(stacked, (size, size), flags, given))
)
_cross_entropy.register_samples(
    lambda rng: [(rng.standard_normal((3, 4, 37), np.float32), rng.integers(37, size=(3, 4)))]
)
_cross_entropy.rules.takes_absent_cotangents = True


@placed("logits", "labels")
def cross_entropy(logits: Array, labels: Array) -> Array:
    """The loss of each row of logits, along the last axis, for an integer label.

    A label outside the classes raises IndexError.
    """
    return _cross_entropy(logits, labels)[0]


@placed("labels")
def one_hot(labels: Array, num_classes: int, *, dtype: DTypeLike = np.float32) -> Array:
    """Turn labels into rows of zeros with a single 1, along a new last axis.

    A label outside the classes raises IndexError.
    """
    if operator.index(num_classes) < 0:
        raise ValueError(f"one_hot: num_classes must not be negative, got {num_classes}")
    labels = checked_places("one_hot", "labels", arrays.asarray(labels), num_classes, False)
    return astype(
        equal(expand_dims(labels, -1), iota(num_classes, arrays.device_of(labels))), dtype
    )
