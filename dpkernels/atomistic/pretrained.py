"""What SevenNet and MACE share beyond a potential: fixed shapes, files, and a choice of output."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, TypeVar

import numpy as np

from dpkernels.atomistic.potential import Params, Potential
from dpkernels.atomistic.torch_file import is_torch_file
from dpkernels.extending import Shape
from dpkernels.plumbing.files import user_path
from dpkernels.plumbing.tensor_files import open_tensors, refusing_damage, save_tensors

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

S = TypeVar("S")
P = TypeVar("P", bound="Pretrained")


def _expect_finite(params: Mapping[str, np.ndarray], consequence: str = "") -> None:
    for name, values in params.items():
        if not np.isfinite(values).all():
            raise ValueError(f"the parameter {name} holds NaN or infinity{consequence}")


def of_layer(params: Params, number: int) -> Params:
    prefix = f"layer{number}."
    return {name.removeprefix(prefix): x for name, x in params.items() if name.startswith(prefix)}


class Pretrained(Potential):
    """A model that was trained on several data sets has an output for each: a head or modality."""

    _FORMAT: ClassVar[tuple[str, int]]
    _CHOICE: ClassVar[str]  # the argument that names an output
    _settings: DataclassInstance
    _shapes: dict[str, Shape]
    _outputs: Sequence[str]
    _chosen: str | None

    def _check(self, params: Params) -> None:
        wanted, given = self._shapes, {name: value.shape for name, value in params.items()}
        if wrong := sorted(name for name in wanted | given if wanted.get(name) != given.get(name)):
            raise ValueError(
                f"{type(self).__name__}: the parameter {wrong[0]} must have shape "
                f"{wanted.get(wrong[0])}, got {given.get(wrong[0])}"
            )

    def _choosing(self: P, name: str | None) -> P:
        """With this output. It shares the parameters' arrays."""
        if name is None or name == self._chosen:
            return self
        if name not in self._outputs:
            known = (
                f"it has {', '.join(map(repr, self._outputs))}" if self._outputs else "it has none"
            )
            raise ValueError(f"the model has no {self._CHOICE} {name!r}; {known}")
        other = copy.copy(self)
        other._chosen = name
        return other

    @property
    def _output(self) -> int:
        if self._chosen is None and len(self._outputs) > 1:
            names = ", ".join(map(repr, self._outputs))
            raise ValueError(f"the model has several outputs; choose {self._CHOICE}= among {names}")
        return 0 if self._chosen is None else self._outputs.index(self._chosen)

    @classmethod
    def _read(
        cls,
        path: Path,
        theirs: Callable[[Path], tuple[S, dict[str, np.ndarray]]],
        ours: Callable[..., S],
    ) -> tuple[S, dict[str, np.ndarray], str | None]:
        """The settings, the parameters, and the output that was chosen when they were saved."""
        if is_torch_file(path):
            (settings, params), chosen = theirs(path), None
        else:
            with open_tensors(path, *cls._FORMAT) as file:
                chosen = file.description.pop(cls._CHOICE, None)
                settings = ours(**file.description)
                params = {name: file.read(name) for name in file.names}
        with refusing_damage(path):
            _expect_finite(params)
        return settings, params, chosen

    def save(self, path: str | os.PathLike) -> None:
        """Write the settings and `params` to one safetensors file, atomically."""
        self._check(self.params)
        tensors = {name: value.copy() for name, value in self._unrounded().items()}
        _expect_finite(tensors, f", so nothing is saved to {path}")
        description = {**dataclasses.asdict(self._settings), self._CHOICE: self._chosen}
        save_tensors(user_path(path), *self._FORMAT, tensors, description)
