"""Nested tuples, lists and dicts of arrays."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Any


def rebuilt(model: tuple | list, members: list[Any]) -> Any:
    """The members in a tuple, list or NamedTuple like `model`."""
    return getattr(type(model), "_make", type(model))(members)


def tree_map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply `function` to the leaves of trees with one structure. None stays None."""
    if isinstance(tree, dict):
        if not all(isinstance(other, dict) and other.keys() == tree.keys() for other in others):
            raise ValueError(f"expected a dict with the keys {list(tree)}")
        mapped = {key: tree_map(function, tree[key], *(o[key] for o in others)) for key in tree}
        if type(tree) is defaultdict:
            return defaultdict(tree.default_factory, mapped)
        return OrderedDict(mapped) if type(tree) is OrderedDict else mapped
    if isinstance(tree, (tuple, list)):
        if not all(
            isinstance(other, (tuple, list)) and len(other) == len(tree) for other in others
        ):
            raise ValueError(f"expected a tuple or list of {len(tree)} members")
        return rebuilt(tree, [tree_map(function, *each) for each in zip(tree, *others)])
    return None if tree is None else function(tree, *others)


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, (dict, tuple, list)):
        for member in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(member)
    elif tree is not None:
        yield tree
