"""Nested tuples, lists and dicts of arrays."""

from collections.abc import Callable
from typing import Any


def tree_map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply `function` to the leaves of trees with one structure. None stays None."""
    if isinstance(tree, dict):
        if not all(isinstance(other, dict) and other.keys() == tree.keys() for other in others):
            raise ValueError(f"expected a dict with the keys {list(tree)}")
        return {key: tree_map(function, tree[key], *(o[key] for o in others)) for key in tree}
    if isinstance(tree, (tuple, list)):
        if not all(
            isinstance(other, (tuple, list)) and len(other) == len(tree) for other in others
        ):
            raise ValueError(f"expected a tuple or list of {len(tree)} members")
        members = [tree_map(function, *each) for each in zip(tree, *others)]
        return getattr(type(tree), "_make", type(tree))(members)
    return None if tree is None else function(tree, *others)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    tree_map(found.append, tree)
    return found
