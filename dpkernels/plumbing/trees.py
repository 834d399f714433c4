"""Nested tuples, lists and dicts of arrays."""

import functools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

Branch = dict | tuple | list


def is_branch(value: object) -> bool:
    return isinstance(value, (dict, tuple, list))


def members(branch: Branch) -> Iterable[Any]:
    return branch.values() if isinstance(branch, dict) else branch


def keys(branch: Branch) -> Iterable[Any]:
    return branch if isinstance(branch, dict) else range(len(branch))


def builder(model: Branch) -> Callable[[list[Any]], Any]:
    """Puts members in a branch like `model`, of whose own members it keeps none."""
    if not isinstance(model, dict):
        return getattr(type(model), "_make", type(model))
    names = tuple(model)
    kind: Callable[..., dict] = OrderedDict if type(model) is OrderedDict else dict
    if type(model) is defaultdict:
        kind = functools.partial(defaultdict, model.default_factory)
    return lambda values: kind(zip(names, values))


def rebuilt(model: Branch, values: list[Any]) -> Any:
    return builder(model)(values)


def tree_map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply `function` to the leaves of trees with one structure. None stays None."""
    if isinstance(tree, dict):
        if not all(isinstance(other, dict) and other.keys() == tree.keys() for other in others):
            raise ValueError(f"expected a dict with the keys {list(tree)}")
        return rebuilt(tree, [tree_map(function, tree[k], *(o[k] for o in others)) for k in tree])
    if isinstance(tree, (tuple, list)):
        if not all(
            isinstance(other, (tuple, list)) and len(other) == len(tree) for other in others
        ):
            raise ValueError(f"expected a tuple or list of {len(tree)} members")
        return rebuilt(tree, [tree_map(function, *each) for each in zip(tree, *others)])
    return None if tree is None else function(tree, *others)


def leaves(tree: object) -> Iterator[Any]:
    if isinstance(tree, (dict, tuple, list)):
        for member in members(tree):
            yield from leaves(member)
    elif tree is not None:
        yield tree
