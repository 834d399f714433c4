"""Nested tuples, lists, dicts and dataclasses of arrays."""

import dataclasses
import functools
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

Branch = Any
Tree = Any
T = TypeVar("T")


class Fields(NamedTuple):
    members: tuple[str, ...]
    static: tuple[str, ...]  # those with `metadata={"static": True}`, which belong to the structure


def _fields_of(kind: type) -> Fields | None:
    """None unless it is a dataclass of the user's."""
    if not dataclasses.is_dataclass(kind) or any(
        base.__module__.startswith("dpkernels.") for base in kind.__mro__
    ):
        return None
    listed = {each.name: bool(each.metadata.get("static")) for each in dataclasses.fields(kind)}
    return Fields(*(tuple(n for n in listed if listed[n] is static) for static in (False, True)))


fields_of: Callable[[type], Fields | None] = functools.lru_cache(maxsize=1024)(_fields_of)


def is_branch(value: object) -> bool:
    kind: type = type(value)
    return isinstance(value, (dict, tuple, list)) or fields_of(kind) is not None


def keys(branch: Branch) -> Iterable[Any]:
    if isinstance(branch, (dict, tuple, list)):
        return branch if isinstance(branch, dict) else range(len(branch))
    return fields_of(branch.__class__).members  # type: ignore[union-attr]


def members(branch: Branch) -> Iterable[Any]:
    if isinstance(branch, (dict, tuple, list)):
        return branch.values() if isinstance(branch, dict) else branch
    return [getattr(branch, name, None) for name in keys(branch)]


def attribute_names(value: object) -> list[str]:
    """Those that an object holds itself, in a dict or in slots."""
    kind: type = type(value)
    held = [*(vars(value) if kind.__dictoffset__ else ()), *_slots_of(kind)]
    return [name for name in dict.fromkeys(held) if isinstance(name, str)]


@functools.lru_cache(maxsize=1024)
def _slots_of(kind: type) -> list[str]:
    described = (each for base in kind.__mro__ for each in vars(base).items())
    return [
        n for n, each in described if type(each) is types.MemberDescriptorType and n[:2] != "__"
    ]


def further_attributes(branch: Branch) -> dict[str, object]:
    """What a branch holds besides members and fields. A cached property is computed anew."""
    kind: type = type(branch)
    if kind in (tuple, list, dict):
        return {}
    fields = fields_of(kind)
    listed = (
        branch if isinstance(branch, dict) else fields.members + fields.static if fields else ()
    )
    return {
        name: getattr(branch, name)
        for name in attribute_names(branch)
        if name not in listed
        and not isinstance(getattr(kind, name, None), functools.cached_property)
        and hasattr(branch, name)
    }


def static_fields(branch: Branch) -> dict[str, object]:
    fields = fields_of(branch.__class__)
    return {name: getattr(branch, name) for name in fields.static} if fields else {}


def structure_of(branch: Branch) -> dict[str, object]:
    """All that passes unchanged to a branch that is rebuilt."""
    return {**static_fields(branch), **further_attributes(branch)}


def with_attributes(made: T, attributes: dict[str, object]) -> T:
    for name, value in attributes.items():
        object.__setattr__(made, name, value)
    return made


def instance(kind: type, names: Sequence[str], static: dict[str, object], values: list) -> object:
    """Without __init__, which may check or convert what are now gradients, axes or shapes."""
    return with_attributes(object.__new__(kind), {**dict(zip(names, values)), **static})


def _mapping_builder(model: dict) -> Callable[[list], dict]:
    """Some subclasses show their entries as attributes too."""
    kind, names, static = type(model), tuple(model), structure_of(model)
    base = OrderedDict if isinstance(model, OrderedDict) else dict
    is_own_dict = getattr(model, "__dict__", None) is model
    mirrored = [name for name in attribute_names(model) if name in model]

    def build(values: list) -> dict:
        made, entries = base.__new__(kind), dict(zip(names, values))  # type: ignore[type-var, arg-type]
        for name, value in entries.items():
            base.__setitem__(made, name, value)  # type: ignore[arg-type]
        shown = {"__dict__": made} if is_own_dict else {name: entries[name] for name in mirrored}
        return with_attributes(made, {**shown, **static})

    return build


def builder(model: Branch) -> Callable[[list[Any]], Any]:
    """Puts members in a branch like `model`, of whose own members it keeps none."""
    if type(model) is dict:
        names = tuple(model)
        return lambda values: dict(zip(names, values))
    if isinstance(model, dict):
        return _mapping_builder(model)
    if not isinstance(model, (tuple, list)):
        return functools.partial(instance, type(model), tuple(keys(model)), structure_of(model))
    make, static = getattr(type(model), "_make", type(model)), structure_of(model)
    return (lambda values: with_attributes(make(values), static)) if static else make


def rebuilt(model: Branch, values: list[Any]) -> Any:
    return builder(model)(values)


def _matching(model: Branch, other: Any) -> Iterable[Any]:
    """The members of `other`, in the order of those of `model`."""
    if isinstance(model, dict):
        if not isinstance(other, dict) or other.keys() != model.keys():
            raise ValueError(f"expected a dict with the keys {list(model)}")
        return [other[key] for key in model]
    if isinstance(model, (tuple, list)):
        if not isinstance(other, (tuple, list)) or len(other) != len(model):
            raise ValueError(f"expected a tuple or list of {len(model)} members")
    elif type(other) is not type(model) or static_fields(other) != static_fields(model):
        raise ValueError(f"expected a {type(model).__name__}, with the same static fields")
    return members(other)


def tree_map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply `function` to the leaves of trees with one structure. None stays None."""
    if not is_branch(tree):
        return None if tree is None else function(tree, *others)
    columns = zip(members(tree), *[_matching(tree, other) for other in others])
    return rebuilt(tree, [tree_map(function, *each) for each in columns])


def substituted(value: Any, replace: Callable[[Any], Any]) -> Any:
    """A tree with its leaves replaced. Branches in which nothing changes stay the same objects."""
    if not is_branch(value):
        return replace(value)
    found = [substituted(member, replace) for member in members(value)]
    changed = any(new is not old for new, old in zip(found, members(value)))
    return rebuilt(value, found) if changed else value


def spread(prefix: Any, tree: Any) -> list[Any]:
    """For each of the `leaves` of `tree`, the leaf or the None of `prefix` that stands above it."""
    if not is_branch(prefix):
        return [prefix for _ in leaves(tree)]
    if not is_branch(tree):
        raise ValueError(f"a {type(prefix).__name__} stands where there is a {type(tree).__name__}")
    pairs = zip(_matching(tree, prefix), members(tree))
    return [each for pair in pairs for each in spread(*pair)]


def leaves(tree: object) -> Iterator[Any]:
    """In the order in which `tree_map` meets them."""
    if is_branch(tree):
        for member in members(tree):
            yield from leaves(member)
    elif tree is not None:
        yield tree


def branches(tree: object) -> Iterator[Branch]:
    if is_branch(tree):
        yield tree
        for member in members(tree):
            yield from branches(member)


def with_leaves(tree: Any, values: Iterable[Any]) -> Any:
    remaining = iter(values)
    return tree_map(lambda leaf: next(remaining), tree)


def tree_leaves(tree: Any) -> list[Any]:
    """The leaves as a list. A dict's go by their sorted keys, so equal trees give equal lists."""
    if not is_branch(tree):
        return [] if tree is None else [tree]
    found = members(tree)
    if isinstance(tree, dict) and not isinstance(tree, OrderedDict):
        found = [tree[key] for key in sorted(tree, key=lambda key: (isinstance(key, str), key))]
    return [leaf for member in found for leaf in tree_leaves(member)]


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
    return f"[{key!r}]" if isinstance(branch, (dict, tuple, list)) else f".{key}"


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
        pairs = zip(keys(model), members(model), _matching(model, tree))
    except ValueError:
        return problem
    found = ((key, difference(first, second)) for key, first, second in pairs)
    return next((_spelled(model, key) + rest for key, rest in found if rest is not None), None)
