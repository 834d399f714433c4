"""`jacfwd`, `jacrev` and `hessian`: one derivative for each unit vector, all in one batch."""

import functools
import itertools
from collections.abc import Callable, Sequence

from dpkernels.core.tracer import is_inexact_array
from dpkernels.functions.shapes import basic_index
from dpkernels.functions.views import reshape
from dpkernels.plumbing import trees
from dpkernels.plumbing.trees import Tree
from dpkernels.runtime.geometry import Array
from dpkernels.transforms.batching import moved, over_first_axis
from dpkernels.transforms.boundary import Boundary, Owned, of_chosen, split_aux
from dpkernels.transforms.forward import jvp, unit_vectors
from dpkernels.transforms.reverse import Pullback

Blocks = list[list[Array]]  # by result, and then by argument
Method = Callable[[Callable[..., tuple], tuple, Boundary], tuple[Tree, Blocks, Tree]]


def _along_each(function: Callable[..., object], models: list[Array]) -> list[list[Array]]:
    """For each leaf of the function's result, a piece for each model's unit vectors."""
    bounds = [0, *itertools.accumulate(model.size for model in models)]
    found = over_first_axis(function, bounds[-1], [True] * len(models), unit_vectors(models))
    pieces = [(slice(*pair),) for pair in itertools.pairwise(bounds)]
    return [[basic_index(each, piece) for piece in pieces] for each in trees.leaves(found)]


def _results(boundary: Boundary, output: object) -> list[Array]:
    found = [x if hasattr(x, "shape") else boundary.placed(x) for x in trees.leaves(output)]
    if wrong := [each.dtype for each in found if each.dtype.kind not in "fc"]:
        raise TypeError(
            f"a Jacobian needs floating-point results, got {wrong[0]}; "
            "return others with has_aux=True"
        )
    return [each if is_inexact_array(each) else boundary.placed(each) for each in found]


def _expect_real(name: str, role: str, found: Sequence[Array]) -> None:
    """A complex number has two directions, and a Jacobian one place for it."""
    if any(each.dtype.kind == "c" for each in found):
        raise TypeError(f"{name} needs real {role}; split complex ones into their two parts")


def _by_columns(function: Callable[..., tuple], primals: tuple, boundary: Boundary) -> tuple:
    inputs = [boundary.inexact(leaf) for leaf in trees.leaves(primals)]
    _expect_real("jacfwd", "arguments", inputs)
    kept: list[object] = []

    def push(*tangents: Array) -> Tree:
        output, found, aux = jvp(function, primals, trees.with_leaves(primals, tangents), True)
        kept.extend((output, aux))
        return found

    columns, (output, aux) = _along_each(push, inputs), kept
    blocks = [
        [reshape(moved(x, 0, y.ndim), y.shape + model.shape) for x, model in zip(row, inputs)]
        for row, y in zip(columns, _results(boundary, output))
    ]
    return output, blocks, aux


def _by_rows(function: Callable[..., tuple], primals: tuple, boundary: Boundary) -> tuple:
    run = Pullback(function, primals, boundary, has_aux=True)
    _expect_real("jacrev", "results", results := _results(boundary, run.output))
    rows = _along_each(lambda *x: run.pull(trees.with_leaves(run.output, x), True), results)
    blocks = [
        [reshape(column[n], y.shape + column[n].shape[1:]) for column in rows]
        for n, y in enumerate(results)
    ]
    return run.output, blocks, run.aux()


def _jacobian(
    method: Method, function: Callable[..., object], argnums: int | Sequence[int], has_aux: bool
) -> Callable[..., object]:
    @functools.wraps(function)
    def jacobian(*arguments: object, **keywords: object) -> Tree:
        partial, primals = of_chosen(function, argnums, arguments, keywords)
        boundary, owned = Boundary((primals, arguments)), Owned()
        output, blocks, aux = method(lambda *x: split_aux(partial(*x), has_aux), primals, boundary)
        inner = primals if isinstance(argnums, Sequence) else primals[0]
        rows = ([boundary.returned(owned(boundary.placed(x))) for x in row] for row in blocks)
        found = trees.with_leaves(output, (trees.with_leaves(inner, row) for row in rows))
        return (found, trees.substituted(aux, boundary.returned)) if has_aux else found

    return jacobian


def jacfwd(
    function: Callable[..., object], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable:
    """Make a function that returns the Jacobian, by forward mode. It suits few inputs.

    The Jacobian is a tree like the result, whose leaves are trees like the arguments. Each array in
    it has a result's axes, and then an argument's.
    """
    return _jacobian(_by_columns, function, argnums, has_aux)


def jacrev(
    function: Callable[..., object], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable:
    """Make a function that returns the Jacobian of `jacfwd` by reverse mode. It suits few
    outputs."""
    return _jacobian(_by_rows, function, argnums, has_aux)


def hessian(
    function: Callable[..., object], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable:
    """Make a function that returns the second derivatives. It is `jacfwd(jacrev(function))`."""
    return jacfwd(jacrev(function, argnums, has_aux), argnums, has_aux)
