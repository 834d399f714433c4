"""`custom_op`, and the `ops` namespaces."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dpkernels.core.definition import revisions
from dpkernels.core.op import CompositeOp, Op, registered
from dpkernels.core.schema import read_schema
from dpkernels.plumbing.pickling import Immutable


def _file_of(op: Op) -> str | None:
    code = getattr(inspect.unwrap(op), "__code__", None)
    return code and code.co_filename


def _redefines(new: Op, old: Op) -> bool:
    """A cell that is run again, edited or not, or a module that is reloaded. Two functions of one
    file that claim the same name are a mistake, and so are two modules."""
    if old.built_in or new.__module__ != old.__module__:
        return False
    names = {getattr(each, "__qualname__", None) for each in (new, old)}
    return len(names) == 1 or _file_of(new) != _file_of(old)


def register(op: Op) -> Op:
    if (old := registered.setdefault(op.name, op)) is not op:
        if not _redefines(op, old):
            owner = "dpkernels itself" if old.built_in else old.__module__
            raise ValueError(
                f"an op named {op.name} is already registered, by {owner}; choose another name"
            )
        registered[op.name] = op
        revisions[op.name] += 1
    return op


def custom_op(
    name: str, *, mutates: Sequence[str] = (), prepared: bool = False, composite: bool = False
) -> Callable[[Callable[..., object]], Op]:
    """Register a function as the op "namespace::name". Its annotations give the schema.

    `prepared` promises that what it launches depends on its arguments alone, and not on the values
    in its arrays. It then runs once for each signature, and later calls repeat its launches.

    `composite` is for a function that calls only other ops. It needs no rules, as it has theirs.
    If it is also `prepared`, a plain call launches all of those ops as one.

    The op has `register_reference`, `register_vjp`, `register_jvp`, `register_batch` and
    `register_samples`, each of which takes a function.

    Running the definition again, as in a notebook, replaces the op, which then has no rules yet.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[^\W\d]\w*::[^\W\d]\w*", name):
        raise ValueError(f"custom_op: expected a name like 'namespace::op', got {name!r}")
    written = (mutates,) if isinstance(mutates, str) else mutates
    kind = CompositeOp if composite else Op
    return lambda function: register(
        kind(name, function, read_schema(name, function), written, prepared)
    )


class _Namespace(Immutable):
    """The ops whose names start with a prefix, by attribute or by iteration."""

    def __init__(self, prefix: str = "") -> None:
        self.__prefix = prefix

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return _Namespace, (self.__prefix,)

    def __iter__(self) -> Iterator[Op]:
        return iter([op for name, op in registered.items() if name.startswith(self.__prefix)])

    def __dir__(self) -> list[str]:
        return sorted({op.name.removeprefix(self.__prefix).partition("::")[0] for op in self})

    def __getattr__(self, name: str) -> Any:
        if op := registered.get(self.__prefix + name):
            return op
        if not self.__prefix and any(each.startswith(f"{name}::") for each in registered):
            setattr(self, name, namespace := _Namespace(f"{name}::"))
            return namespace
        known = ", ".join(each for each in dir(self) if not each.startswith("_"))
        raise AttributeError(f"no op or namespace {self.__prefix}{name}; there are: {known}")


ops = _Namespace()
