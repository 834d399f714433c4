"""The file of a potential whose class is the user's: a saved tree, which runs no code when read."""

import os
from typing import NamedTuple

import numpy as np

import dpkernels as dk
from dpkernels.extending import Device

Arguments = tuple[tuple, dict[str, object]]
_FORMAT, _VERSION = "dpkernels.potential", 1


def _stored(value: object) -> object:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (list, tuple, range):
        return (tuple if type(value) is tuple else list)(map(_stored, value))  # type: ignore[call-overload]
    if type(value) is dict:
        return {_stored(key): _stored(each) for key, each in value.items()}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return value
    if isinstance(value, Device):
        return None
    if hasattr(value, "__dlpack__"):
        return dk.asnumpy(value)  # type: ignore[arg-type]
    raise TypeError(type(value).__name__)


def storable(arguments: tuple, keywords: dict[str, object]) -> Arguments | None:
    """A model's device and precision are chosen when it is loaded."""
    named = {name: x for name, x in keywords.items() if name not in ("device", "dtype")}
    try:
        return _stored((arguments, named))  # type: ignore[return-value]
    except TypeError:
        return None


class Saved(NamedTuple):
    kind: str
    arguments: Arguments | None
    params: dict[str, np.ndarray]
    references: list[float] | None
    identity: tuple[list[int], float]  # the elements, and the cutoff
    signature: list[float]

    def write(self, path: str | os.PathLike) -> None:
        dk.save(path, {"format": _FORMAT, "version": _VERSION, **self._asdict()})

    @staticmethod
    def read(path: str | os.PathLike, kind: str, device: Device) -> "Saved":
        tree = dk.load(path, device)
        if not isinstance(tree, dict) or tree.get("format") != _FORMAT:
            raise ValueError(f"{path} is not a saved {kind}")
        if tree["version"] > _VERSION:
            raise ValueError(f"{path} has format version {tree['version']}; upgrade dpkernels")
        if tree["kind"] != kind:
            raise ValueError(
                f"{path} holds a {tree['kind']}, and not a {kind}; open it with that class's load"
            )
        return Saved(*(_stored(tree[name]) for name in Saved._fields))  # type: ignore[arg-type]
