"""`einsum` and its kin, as transposes and matrix products."""

import itertools
import math
import re
import string
from collections.abc import Collection, Sequence
from typing import NamedTuple

from dpkernels.core.placement import placed
from dpkernels.functions import reductions
from dpkernels.functions.arranging import diagonal, moveaxis, ravel, together
from dpkernels.functions.dtypes import result_type
from dpkernels.functions.elementwise import catalogue
from dpkernels.functions.elementwise.catalogue import Operand, astype, multiply
from dpkernels.functions.products.matmul import matmul
from dpkernels.functions.views import broadcast_to, checked_axes, reshape, transpose
from dpkernels.language import promotion
from dpkernels.runtime import arrays
from dpkernels.runtime.geometry import Array, Axes

Label = str | int  # a letter, or an axis of the ellipsis counted from its end
_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"


class _Term(NamedTuple):
    array: Array
    labels: list[Label]

    def laid_out(self, *groups: Sequence[Label]) -> Array:
        """With an axis for each group of labels."""
        sizes = dict(zip(self.labels, self.array.shape))
        moved = transpose(self.array, [self.labels.index(x) for group in groups for x in group])
        return reshape(moved, [math.prod(map(sizes.__getitem__, group)) for group in groups])

    def with_only(self, needed: Collection[Label]) -> "_Term":
        axes = tuple(n for n, label in enumerate(self.labels) if label not in needed)
        array = astype(reductions.sum(self.array, axes), self.array.dtype) if axes else self.array
        return _Term(array, [label for label in self.labels if label in needed])


def _labels(text: str, unnamed: int) -> list[Label]:
    before, dots, after = text.partition("...")
    return [*before, *range(unnamed if dots else 0, 0, -1), *after]


def _parsed(subscripts: str, operands: Sequence[Array]) -> tuple[list[_Term], list[Label]]:
    if not isinstance(subscripts, str):
        raise TypeError(f"einsum: subscripts must be a string, got {type(subscripts).__name__}")
    text = "".join(subscripts.split())
    inputs, arrow, output = text.partition("->")
    parts = inputs.split(",")
    if len(parts) != len(operands) or not all(re.fullmatch(_TERM, x) for x in (*parts, output)):
        raise ValueError(f"einsum: {subscripts!r} does not describe {len(operands)} operands")
    terms = [
        _Term(x, _labels(part, x.ndim - len(part.replace(".", ""))))
        for part, x in zip(parts, operands)
    ]
    for part, (x, labels) in zip(parts, terms):
        if len(labels) != x.ndim:
            raise ValueError(f"einsum: {part!r} does not fit an operand of shape {x.shape}")
    if not arrow:
        output = "..." + "".join(sorted(x for x in string.ascii_letters if inputs.count(x) == 1))
    known = {label for term in terms for label in term.labels}
    unnamed = sum(isinstance(label, int) for label in known)
    wanted = _labels(output, unnamed)
    if len(set(wanted) & known) < len(wanted) or (unnamed and "..." not in output):
        raise ValueError(
            f"einsum: the output {output!r} must name axes of the inputs, each once, and keep "
            "their ellipsis"
        )
    return terms, wanted


def _without_repeats(term: _Term) -> _Term:
    x, labels = term
    for first, second in itertools.combinations(range(len(labels)), 2):
        if labels[first] == labels[second]:
            if x.shape[first] != x.shape[second]:
                raise ValueError(f"einsum: {labels[first]!r} has two sizes in the shape {x.shape}")
            others = [label for n, label in enumerate(labels) if n not in (first, second)]
            along_both = diagonal(moveaxis(x, (first, second), (-2, -1)))
            return _without_repeats(_Term(along_both, [*others, labels[first]]))
    return term


def _sizes(terms: Sequence[_Term]) -> dict[Label, int]:
    sizes: dict[Label, int] = {}
    for label, size in itertools.chain(*(zip(labels, x.shape) for x, labels in terms)):
        if sizes.get(label, 1) == 1:
            sizes[label] = size
        elif size not in (1, sizes[label]):
            name = repr(label) if isinstance(label, str) else "an axis of the ellipsis"
            raise ValueError(f"einsum: {name} has the sizes {sizes[label]} and {size}")
    return sizes


def _contracted(a: _Term, b: _Term, needed: set[Label], sizes: dict[Label, int]) -> _Term:
    a, b = a.with_only(needed | set(b.labels)), b.with_only(needed | set(a.labels))
    stack, summed = (
        [x for x in a.labels if x in b.labels and (x in needed) == kept] for kept in (True, False)
    )
    rows, columns = ([x for x in one.labels if x not in stack + summed] for one in (a, b))
    if not summed:
        product = multiply(a.laid_out(stack, rows, []), b.laid_out(stack, [], columns))
    elif rows or columns:
        head = [stack] * bool(stack)
        product = matmul(a.laid_out(*head, rows, summed), b.laid_out(*head, summed, columns))
    else:
        wide = promotion.working(a.array.dtype) if a.array.dtype.kind == "f" else a.array.dtype
        terms = multiply(astype(a.laid_out(stack, summed), wide), b.laid_out(stack, summed))
        product = astype(reductions.sum(terms, 1), terms.dtype)
    labels = stack + rows + columns
    return _Term(reshape(product, [sizes[label] for label in labels]), labels)


def _in_pairs(terms: list[_Term], wanted: list[Label]) -> Array:
    """Each time the pair with the least result, beyond what the two hold now."""
    sizes = _sizes(terms)
    dtype = arrays.device_of(terms[0].array).narrowed(result_type(*(x for x, _ in terms)))
    lone = set(terms[0].labels) ^ set(terms[-1].labels)
    is_one_step = len(terms) <= 2 and lone <= set(wanted)  # so float16 is rounded once
    wide = promotion.working(dtype) if dtype.kind == "f" and not is_one_step else dtype
    terms = [
        _Term(broadcast_to(astype(x, wide), [sizes[label] for label in labels]), labels)
        for x, labels in terms
    ]

    def needed_after(pair: tuple[int, int]) -> set[Label]:
        return set(wanted).union(*(x.labels for n, x in enumerate(terms) if n not in pair))

    def growth(pair: tuple[int, int]) -> int:
        labels = needed_after(pair) & {*terms[pair[0]].labels, *terms[pair[1]].labels}
        return math.prod(sizes[x] for x in labels) - sum(terms[n].array.size for n in pair)

    while len(terms) > 1:
        first, second = pair = min(itertools.combinations(range(len(terms)), 2), key=growth)
        terms[first] = _contracted(terms[first], terms[second], needed_after(pair), sizes)
        del terms[second]
    return astype(terms[0].with_only(wanted).laid_out(*([label] for label in wanted)), dtype)


def einsum(subscripts: str, /, *operands: Array) -> Array:
    """As `np.einsum`. Three or more operands are contracted in pairs, in a greedy order."""
    call = together("einsum", operands)
    given = [arrays.asarray(x, device=call.device) for x in call.arrays]
    terms, wanted = _parsed(subscripts, given)
    return call.result(_in_pairs(list(map(_without_repeats, terms)), wanted))


@placed("x1", "x2")
def tensordot(x1: Array, x2: Array, /, axes: int | tuple[Axes, Axes] = 2) -> Array:
    """Sums products over x1's last `axes` axes and x2's first, or over two lists of axes."""
    if not isinstance(axes, Sequence):
        if axes < 0:
            raise ValueError(f"tensordot: axes must not be negative, got {axes}")
        axes = range(-axes, 0), range(axes)
    left, right = (
        checked_axes("tensordot", each, x.ndim) for each, x in zip(axes, (x1, x2), strict=True)
    )
    if [x1.shape[n] for n in left] != [x2.shape[n] for n in right]:
        raise ValueError(
            f"tensordot: the axes {left} of {x1.shape} do not fit {right} of {x2.shape}"
        )
    first: list[Label] = list(range(x1.ndim))
    second: list[Label] = [
        left[right.index(n)] if n in right else x1.ndim + n for n in range(x2.ndim)
    ]
    wanted = [label for label in first + second if label not in left]
    return _in_pairs([_Term(x1, first), _Term(x2, second)], wanted)


@placed("a", "b")
def dot(a: Operand, b: Operand, /) -> Array:
    """As `np.dot`: over the last axis of `a` and the last but one of `b`."""
    if not getattr(a, "ndim", 0) or not (ndim := getattr(b, "ndim", 0)):
        return multiply(a, b)
    return matmul(a, b) if ndim <= 2 else tensordot(a, b, (-1, -2))  # type: ignore[arg-type]


@placed("x1", "x2")
def outer(x1: Array, x2: Array, /) -> Array:
    """The matrix of each element of x1 times each of x2."""
    return multiply(reshape(x1, (x1.size, 1)), ravel(x2))


@placed("x1", "x2")
def vecdot(x1: Array, x2: Array, /, *, axis: int = -1) -> Array:
    """Dot products along an axis, with x1 conjugated. The other axes broadcast."""
    a, b = (moveaxis(x, axis, -1) for x in (x1, x2))
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"vecdot: the shapes {x1.shape} and {x2.shape} differ along axis {axis}")
    dtype = arrays.device_of(a).narrowed(result_type(a, b))
    a = astype(a, promotion.working(dtype)) if dtype.kind == "f" else a
    terms = multiply(catalogue.conj(a) if a.dtype.kind == "c" else a, b)
    return astype(reductions.sum(terms, -1), dtype)
