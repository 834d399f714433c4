"""An op's static arguments as they were at its call, whatever the caller does to them later."""

import copy
import types
from collections.abc import Callable, Iterable

import numpy as np

Recall = Callable[[], object]
_HEAP_TYPE = 1 << 9
UNCHANGING = frozenset({int, float, bool, complex, str, slice, type, type(None), type(...)})


def _is_plain_object(value: object) -> bool:
    """Whether it is nothing but its attributes. Our own objects do not change."""
    kind = type(value)
    in_python = all(base.__flags__ & _HEAP_TYPE for base in kind.__mro__[:-1])
    own = kind.__module__.startswith("dpkernels.")
    simple = kind.__new__ is object.__new__ and not hasattr(kind, "__del__") and not callable(value)
    return kind is types.SimpleNamespace or (in_python and simple and not own)


def _members(value: object) -> dict | None:
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, (list, tuple, set)):
        return None if type(value).__module__.startswith("dpkernels.") else dict(enumerate(value))
    return dict(vars(value)) if _is_plain_object(value) and hasattr(value, "__dict__") else None


def _rebuilt(model: object, members: dict[object, object]) -> object:
    if isinstance(model, (list, tuple, set)):
        make: Callable[[Iterable[object]], object] = getattr(type(model), "_make", type(model))
        return make(members.values())
    twin = copy.copy(model)
    holder = twin if isinstance(twin, dict) else vars(twin)
    holder.clear()
    holder.update(members)  # type: ignore[arg-type]
    return twin


def remembered(value: object, depth: int = 4) -> Recall:
    """A function that returns `value`, or if that has changed, a twin of what it was."""
    if isinstance(value, np.ndarray):
        kept = value.copy()
        return lambda: value if np.array_equal(value, kept) else kept
    members = None if type(value) in UNCHANGING or not depth else _members(value)
    if members is None:
        return lambda: value
    recalls = {key: remembered(member, depth - 1) for key, member in members.items()}

    def recall() -> object:
        now, then = _members(value) or {}, {key: each() for key, each in recalls.items()}
        same = list(now) == list(then) and all(now[key] is then[key] for key in then)
        return value if same else _rebuilt(value, then)

    return recall
