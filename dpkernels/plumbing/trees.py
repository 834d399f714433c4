"""Walking nested tuples, lists, dicts, dataclasses and registered classes of arrays."""

import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from dpkernels.plumbing.branches import (
    Branch,
    flatten,
    is_branch,
    keys,
    matching,
    members,
    rebuilt,
    registered,
)

Tree = Any  # no type says what a tree of arrays is
T = TypeVar("T")


def tree_map(function: Callable[..., object], tree: T, *others: object) -> T:
    """Apply `function` to the leaves of trees with one structure. None stays None."""
    if (found := flatten(tree)) is None:
        return tree if tree is None else function(tree, *others)  # type: ignore[return-value]
    columns = zip(found, *[matching(tree, other) for other in others])
    return rebuilt(tree, [tree_map(function, *each) for each in columns])


def substituted(value: Tree, replace: Callable[[Tree], object]) -> Tree:
    """A tree with its leaves replaced. Branches in which nothing changes stay the same objects."""
    if (old := flatten(value)) is None:
        return replace(value)
    found = [substituted(member, replace) for member in old]
    return rebuilt(value, found) if any(map(operator.is_not, found, old)) else value


def leaves(tree: object, sorts_keys: bool = False) -> Iterator[Tree]:
    """By default in the order in which `tree_map` meets them."""
    if (found := flatten(tree)) is None:
        if tree is not None:
            yield tree
        return
    if (
        sorts_keys
        and isinstance(tree, dict)
        and not isinstance(tree, OrderedDict)
        and type(tree) not in registered
    ):
        found = [tree[key] for key in sorted(tree, key=lambda key: (isinstance(key, str), key))]
    for member in found:
        yield from leaves(member, sorts_keys)


def tree_leaves(tree: object) -> list:
    """List a tree's leaves. A dict's come in the order of its sorted keys."""
    return list(leaves(tree, True))


def spread(prefix: Tree, tree: Tree) -> list:
    """For each of the `leaves` of `tree`, the leaf or the None of `prefix` that stands above it."""
    if not is_branch(prefix):
        return [prefix for _ in leaves(tree)]
    if not is_branch(tree):
        raise ValueError(f"a {type(prefix).__name__} stands where there is a {type(tree).__name__}")
    pairs = zip(matching(tree, prefix), members(tree))
    return [each for pair in pairs for each in spread(*pair)]


def branches(tree: object) -> Iterator[Branch]:
    if is_branch(tree):
        yield tree
        for member in members(tree):
            yield from branches(member)


def with_leaves(tree: Tree, values: Iterable[object]) -> Tree:
    remaining = iter(values)
    return tree_map(lambda leaf: next(remaining), tree)


def paths(tree: object) -> Iterator[str]:
    """For each of the `leaves`, the subscripts and attributes that lead to it."""
    if is_branch(tree):
        for key, member in zip(keys(tree), members(tree)):
            yield from (_spelled(tree, key) + rest for rest in paths(member))
    elif tree is not None:
        yield ""


def _spelled(branch: Branch, key: object) -> str:
    if hasattr(branch, "_fields"):
        return f".{branch._fields[key]}"
    return f"[{key!r}]" if isinstance(branch, dict) or type(key) is int else f".{key}"


def _outline(value: object) -> str:
    if not is_branch(value):
        return "None" if value is None else "a leaf"
    contents = list(value) if isinstance(value, dict) else len(list(members(value)))
    return f"a {type(value).__name__} of {contents}"


def difference(model: object, tree: object) -> str | None:
    """The path to the first place where two trees differ in their structure, and how they do."""
    problem = f" is {_outline(model)} and then {_outline(tree)}"
    if not is_branch(model) or not is_branch(tree):
        return None if _outline(model) == _outline(tree) else problem
    try:
        pairs = zip(keys(model), members(model), matching(model, tree))
    except ValueError:
        return problem
    found = ((key, difference(first, second)) for key, first, second in pairs)
    return next((_spelled(model, key) + rest for key, rest in found if rest is not None), None)
