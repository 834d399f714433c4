"""Putting our parameters back into the authors' file, by running its conversion backwards.

A conversion reorders and scales: each of our numbers is a multiple of one of the file's. Converting
a file of ones shows the multiples, and one of counting numbers shows where each came from.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence

import numpy as np

from dpkernels.plumbing.torch_files import Parameter

Slot = tuple[MutableMapping[str, np.ndarray], str]  # a dict of tensors, and one of its keys
Arrays = Mapping[str, np.ndarray]


def replace_tensor(slot: Slot, values: np.ndarray, dtype: np.dtype | None = None) -> None:
    """By default in the type that it has."""
    holder, key = slot
    new = np.array(values, dtype or holder[key].dtype)
    if isinstance(old := holder[key], Parameter):
        new = new.view(Parameter)
        new.requires_grad = old.requires_grad  # type: ignore[attr-defined]
    holder[key] = new


def _fill(slots: Sequence[Slot], flat: np.ndarray, dtypes: Sequence[np.dtype]) -> None:
    ends = np.cumsum([holder[key].size for holder, key in slots])
    for (holder, key), values, dtype in zip(slots, np.split(flat, ends), dtypes):
        replace_tensor((holder, key), values.reshape(holder[key].shape), dtype)


def put_back(slots: Sequence[Slot], convert: Callable[[], Arrays], wanted: Arrays) -> None:
    """`convert` reads the slots. It is checked that it then gives what is wanted."""
    dtypes, doubles = [holder[key].dtype for holder, key in slots], [np.dtype(float)] * len(slots)
    flat = np.concatenate([np.asarray(holder[key], float).ravel() for holder, key in slots])
    _fill(slots, np.ones(flat.size), doubles)
    multiples = convert()
    _fill(slots, np.arange(flat.size), doubles)
    counted = convert()
    for name, values in wanted.items():
        used = multiples[name] != 0
        sources = np.rint(counted[name][used] / multiples[name][used]).astype(np.int64)
        flat[sources] = values[used] / multiples[name][used]
    _fill(slots, flat, dtypes)
    found, rounding = convert(), 4 * max(float(np.finfo(each).eps) for each in dtypes)
    for name, values in wanted.items():
        if not np.allclose(found[name], values, rtol=max(rounding, 1e-12), atol=1e-30):
            raise ValueError(f"it has no place for the values of {name}")


def _plain(value: object, free: Collection[str]) -> object:
    """Without what may differ, or is false where an older file had nothing."""
    if isinstance(value, Mapping):
        return {key: _plain(x, free) for key, x in value.items() if key not in free and x}
    if isinstance(value, list | tuple):
        return [_plain(each, free) for each in value]
    return float(np.float32(value)) if isinstance(value, float) else value


def expect_alike(ours: object, theirs: object, free: Collection[str]) -> None:
    first, second = (dataclasses.asdict(each) for each in (ours, theirs))  # type: ignore[call-overload]
    for name in first.keys() - set(free):
        if _plain(first[name], free) != _plain(second[name], free):
            raise ValueError(f"its {name} is {second[name]}, where the model's is {first[name]}")
