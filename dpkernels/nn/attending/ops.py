"""`attention`, and its two ops. The first gradient has kernels; other derivatives come from
`plainly`."""

import functools
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from dpkernels.core.op import Op
from dpkernels.core.placement import placed
from dpkernels.core.registry import custom_op
from dpkernels.functions.creation import zeros_like
from dpkernels.functions.elementwise.catalogue import astype
from dpkernels.functions.views import broadcast_to, folded, reshape, stacked
from dpkernels.language import promotion
from dpkernels.nn.attending import launching, plainly
from dpkernels.nn.attending.plainly import Results
from dpkernels.runtime.geometry import Array
from dpkernels.runtime.programs.numbers import example
from dpkernels.transforms.forward import jvp
from dpkernels.transforms.reverse import vjp

MOST_WIDTH = 256
_MOST_LENGTH = 2**29  # positions are int32 in a tile
_MASK = 3  # its place among the arguments


@custom_op("dk::_attention", prepared=True)
def _attention(
    q: Array, k: Array, v: Array, mask: Array | None, scale: float, causal: bool
) -> tuple[Array, Array, Array]:
    return launching.attend(q, k, v, mask, scale, causal)


@custom_op("dk::_attention_gradient", prepared=True)
def _gradient(
    q: Array, k: Array, v: Array, mask: Array | None, out: Array, top: Array, rest: Array,
    grad: Array, scale: float, causal: bool,
) -> tuple[Array, Array, Array]:  # fmt: skip
    return launching.pull_back(q, k, v, mask, out, top, rest, grad, scale, causal)


def _of_moving(
    plain: Callable[..., Results], arguments: Sequence, needs: Sequence[bool]
) -> tuple[Callable[..., Results], list[Array]]:
    def function(*moving: Array) -> Results:
        given = iter(moving)
        return plain(*(next(given) if flag else x for x, flag in zip(arguments, needs)))

    return function, [x for x, flag in zip(arguments, needs) if flag]


def _pulled(
    plain: Callable[..., Results], grad: tuple, out: tuple, *arguments: Any, needs: Sequence[bool]
) -> list[Array | None]:
    function, moving = _of_moving(plain, arguments, needs)
    whole = tuple(zeros_like(y) if each is None else each for each, y in zip(grad, out))
    found = iter(vjp(function, *moving)[1](whole))
    return [next(found) if flag else None for flag in needs]


def _pushed(
    plain: Callable[..., Results],
    tangents: tuple,
    out: tuple,
    *arguments: Any,
    needs: Sequence[bool],
) -> Results:
    function, moving = _of_moving(plain, arguments, needs)
    return jvp(function, tuple(moving), tuple(x for x, flag in zip(tangents, needs) if flag))[1]


def _batched(op: Op, size: int, flags: tuple, *arguments: Any) -> tuple[Array, ...]:
    """The examples are further batches. A mask that all share stays as small as it is."""
    given, batches = list(arguments), arguments[0].shape[flags[0]]
    if (mask := given[_MASK]) is not None and (flags[_MASK] or len(mask) > 1):
        mask = broadcast_to(stacked(size, flags[_MASK], mask), (size, batches, *mask.shape[-3:]))
        mask = folded(size, True, mask)
    given[:-2] = [
        mask if n == _MASK else folded(size, flags[n], x) for n, x in enumerate(given[:-2])
    ]
    return tuple(reshape(x, (size, batches, *x.shape[1:])) for x in op(*given))


for _op, _plain in ((_attention, plainly.attend), (_gradient, plainly.pull_back)):
    _op.register_jvp(functools.partial(_pushed, _plain))
    _op.register_batch(functools.partial(_batched, _op))
    _op.rules.takes_absent_cotangents = True


_gradient.register_vjp(functools.partial(_pulled, plainly.pull_back))


@_attention.register_vjp
def _first_gradient(
    grad: tuple, out: tuple, *arguments: Any, needs: Sequence[bool]
) -> Sequence[Array | None]:
    if grad[1] is not None or grad[2] is not None or needs[_MASK]:
        return _pulled(plainly.attend, grad, out, *arguments, needs=needs)
    return *_gradient(*arguments[:-2], *out, grad[0], *arguments[-2:]), None, None, None


def _numpy_scores(
    q: np.ndarray, k: np.ndarray, mask: np.ndarray | None, scale: float, causal: bool
) -> np.ndarray:
    scores = q @ k.repeat(q.shape[1] // k.shape[1], 1).swapaxes(2, 3) * scale
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    rows, columns = scores.shape[2:]
    return np.where(np.tri(rows, columns, columns - rows * causal, bool), scores, -np.inf)


@_attention.register_reference
def _reference(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, mask: np.ndarray | None, scale: float, causal: bool
) -> tuple[np.ndarray, ...]:
    scores = _numpy_scores(q, k, mask, scale, causal)
    top = np.nan_to_num(scores.max(-1, keepdims=True), neginf=0)
    total = np.maximum((weights := np.exp(scores - top)).sum(-1, keepdims=True), 1)
    return weights / total @ v.repeat(q.shape[1] // v.shape[1], 1), top, np.log(total)


@_gradient.register_reference
def _gradient_reference(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, mask: np.ndarray | None, out: np.ndarray,
    top: np.ndarray, rest: np.ndarray, grad: np.ndarray, scale: float, causal: bool,
) -> tuple[np.ndarray, ...]:  # fmt: skip
    weights = np.exp(_numpy_scores(q, k, mask, scale, causal) - top - rest)
    keys, values = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    slopes = scale * weights * (grad @ values.swapaxes(2, 3) - (grad * out).sum(-1, keepdims=True))
    shared = slopes.swapaxes(2, 3) @ q, weights.swapaxes(2, 3) @ grad
    return slopes @ keys, *(x.reshape(*k.shape[:2], -1, *x.shape[2:]).sum(2) for x in shared)


@_attention.register_samples
def _samples(rng: np.random.Generator) -> Iterator[tuple]:
    shapes = (2, 2, 5, 6), (2, 1, 7, 6), (2, 1, 7, 4)
    yield *(rng.standard_normal(shape, np.float32) for shape in shapes), None, 0.4, True


@_gradient.register_samples
def _gradient_samples(rng: np.random.Generator) -> Iterator[tuple]:
    for given in _samples(rng):
        out, top, rest = (x.astype(np.float32) for x in _reference(*given))
        yield *given[:-2], out, top, rest, rng.standard_normal(out.shape, np.float32), *given[-2:]


def _expect_shapes(q: Array, k: Array, v: Array) -> None:
    got = f"got q {q.shape}, k {k.shape} and v {v.shape}"
    if not q.ndim == k.ndim == v.ndim == 4:
        raise ValueError(f"attention: expected shapes of (batch, heads, length, width), {got}")
    if q.shape[0] != k.shape[0] or k.shape[:3] != v.shape[:3]:
        raise ValueError(
            f"attention: all need one batch, and k and v one count of heads and one length, {got}"
        )
    if q.shape[3] != k.shape[3]:
        raise ValueError(f"attention: q and k need the same width, {got}")
    if not k.shape[1] or q.shape[1] % k.shape[1]:
        raise ValueError(f"attention: the heads of k and v must divide those of q, {got}")
    if max(q.shape[3], v.shape[3]) > MOST_WIDTH or max(q.shape[2], k.shape[2]) > _MOST_LENGTH:
        raise ValueError(
            f"attention: a width is at most {MOST_WIDTH}, and a length {_MOST_LENGTH:,}, {got}"
        )


def _with_four_axes(mask: Array, scores: tuple[int, ...]) -> Array:
    if mask.dtype.kind not in "bf":
        raise TypeError(f"attention: mask must hold bools, or floats to add, got {mask.dtype}")
    shape = (1,) * (4 - mask.ndim) + mask.shape
    if mask.ndim > 4 or any(size not in (1, wanted) for size, wanted in zip(shape, scores)):
        raise ValueError(f"attention: a mask of {mask.shape} does not broadcast to {scores}")
    return reshape(mask, shape)


@placed("q", "k", "v", "mask")
def attention(
    q: Array,
    k: Array,
    v: Array,
    causal: bool = False,
    scale: float | None = None,
    mask: Array | None = None,
) -> Array:
    """`softmax(scale * q @ k.mT) @ v` for (batch, heads, length, width), in memory that is linear
    in the length. `scale` is 1 / sqrt(width) unless given.

    k and v may have fewer heads, each of which serves neighbouring heads of q. If `causal`, a query
    sees no later key; where the lengths differ, their ends are aligned. `mask` broadcasts to
    (batch, heads, queries, keys), and is True where a key is seen, or holds floats to add to the
    scores. A query that sees no key gives zeros.
    """
    _expect_shapes(q, k, v)
    if any(x.dtype.kind != "f" for x in (q, k, v)):
        raise TypeError(f"attention: expected floats, got {q.dtype}, {k.dtype} and {v.dtype}")
    if not isinstance(example(causal), (bool, np.bool_)):
        raise TypeError(f"attention: causal must be a bool, got {type(causal).__name__}; use mask=")
    scale = max(q.shape[3], 1) ** -0.5 if scale is None else scale
    if not isinstance(example(scale), numbers.Real):
        raise TypeError("attention: scale must be a number; multiply q by an array instead")
    dtype = promotion.promote([q.dtype, k.dtype, v.dtype])
    mask = None if mask is None else _with_four_axes(mask, (*q.shape[:3], k.shape[2]))
    # One query would leave a tile's other rows idle.
    attend = plainly.attend if dtype == np.float64 or q.shape[2] == 1 else _attention
    q, k, v = (astype(x, dtype) for x in (q, k, v))
    return attend(q, k, v, mask, float(scale), bool(causal))[0]
