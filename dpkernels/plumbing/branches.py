"""The kinds of branch that a tree has. `flatten` opens one, and nothing else knows them apart."""

import dataclasses
import functools
import operator
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

Branch = Any
Builder = Callable[[list], Branch]
T = TypeVar("T")
A = TypeVar("A")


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


class _Registration(NamedTuple):
    flatten: Callable[[Branch], tuple[Iterable[object], object]]
    unflatten: Callable[[Branch, tuple], object]


registered: dict[type, _Registration] = {}
on_registration: list[Callable[[], object]] = []  # each forgets what it knew of types


def register_tree(
    cls: type[T],
    flatten: Callable[[T], tuple[Iterable[object], A]],
    unflatten: Callable[[A, tuple], T],
) -> None:
    """Let trees hold instances of a class, as `jax.tree_util.register_pytree_node` does.

    `flatten(x)` returns `(members, static)`, and `unflatten(static, members)` builds the object
    again. The members that `unflatten` gets may be gradients, traced arrays or anything else.
    """
    if not isinstance(cls, type) or not callable(flatten) or not callable(unflatten):
        raise TypeError("register_tree: expected a class and two functions")
    if cls.__module__.partition(".")[0] in (
        "builtins",
        "numpy",
        "dpnp",
        "dpctl",
        "cupy",
        "dpkernels",
    ):
        raise ValueError(f"register_tree: {cls.__name__} has a meaning of its own in trees")
    registered[cls] = _Registration(flatten, unflatten)
    for forget in on_registration:
        forget()


def flatten(value: object) -> Iterable | None:
    """A branch's members, or None for a leaf."""
    kind: type = type(value)
    if kind is tuple or kind is list:
        return value  # type: ignore[return-value]
    if kind in registered:
        return list(registered[kind].flatten(value)[0])
    if issubclass(kind, (tuple, list)):
        return value  # type: ignore[return-value]
    if issubclass(kind, dict):
        return value.values()  # type: ignore[attr-defined]
    fields = fields_of(kind)
    return None if fields is None else [getattr(value, name, None) for name in fields.members]


def is_branch(value: object) -> bool:
    return flatten(value) is not None


def members(branch: Branch) -> Iterable:
    return flatten(branch) or ()


def _is_container(branch: Branch) -> bool:
    return isinstance(branch, (dict, tuple, list)) and type(branch) not in registered


def keys(branch: Branch) -> Iterable:
    if type(branch) in registered or isinstance(branch, (tuple, list)):
        return range(len(list(members(branch))))
    return branch if isinstance(branch, dict) else fields_of(type(branch)).members  # type: ignore[union-attr, arg-type]


def _member(number: int, branch: Branch) -> object:
    return list(members(branch))[number]


class Accessor(NamedTuple):
    """Takes a member from a branch, where a subscript would not."""

    take: Callable[[Branch], object]


def accessors(branch: Branch) -> Iterable[object]:
    """For each member, its subscript or an `Accessor`."""
    if _is_container(branch):
        return keys(branch)
    if type(branch) in registered:
        return [Accessor(functools.partial(_member, number)) for number in keys(branch)]
    return [Accessor(operator.attrgetter(name)) for name in keys(branch)]


def attribute_names(value: object) -> list[str]:
    """Those that an object holds itself, in a dict or in slots."""
    kind: type = type(value)
    held = [*(getattr(value, "__dict__", ()) if kind.__dictoffset__ else ()), *_slots_of(kind)]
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
    if kind in (tuple, list, dict) or kind in registered:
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
    if type(branch) in registered:
        return {"static": registered[type(branch)].flatten(branch)[1]}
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


def builder(model: Branch) -> Builder:
    """Puts members in a branch like `model`, of whose own members it keeps none."""
    if type(model) in registered:
        own = registered[type(model)]
        part = own.flatten(model)[1]
        return lambda values: own.unflatten(part, tuple(values))
    if type(model) is dict:
        names = tuple(model)
        return lambda values: dict(zip(names, values))
    if isinstance(model, dict):
        return _mapping_builder(model)
    if not isinstance(model, (tuple, list)):
        return functools.partial(instance, type(model), tuple(keys(model)), structure_of(model))
    make, static = getattr(type(model), "_make", type(model)), structure_of(model)
    return (lambda values: with_attributes(make(values), static)) if static else make


def rebuilt(model: Branch, values: list) -> Branch:
    return builder(model)(values)


def matching(model: Branch, other: Branch) -> Iterable:
    """The members of `other`, in the order of those of `model`."""
    if isinstance(model, dict) and _is_container(model):
        if not isinstance(other, dict) or other.keys() != model.keys():
            raise ValueError(f"expected a dict with the keys {list(model)}")
        return [other[key] for key in model]
    if _is_container(model):
        if not isinstance(other, (tuple, list)) or len(other) != len(model):
            raise ValueError(f"expected a tuple or list of {len(model)} members")
    elif type(other) is not type(model) or static_fields(other) != static_fields(model):
        raise ValueError(f"expected a {type(model).__name__}, with the same static fields")
    elif len(list(members(model))) != len(list(members(other))):
        raise ValueError(f"expected a {type(model).__name__} with as many members")
    return members(other)
