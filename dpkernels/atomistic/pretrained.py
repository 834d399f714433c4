"""What SevenNet and MACE share beyond a potential: fixed shapes, files, and a choice of output."""

from __future__ import annotations

import abc
import copy
import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, TypeVar

import numpy as np

import dpkernels as dk
from dpkernels.atomistic.potential import Params, Potential, expect_finite
from dpkernels.extending import Shape
from dpkernels.plumbing.files import user_path
from dpkernels.plumbing.tensor_files import open_tensors, refusing_damage, save_tensors
from dpkernels.plumbing.torch_files import is_torch_file
from dpkernels.plumbing.torch_writing import write_torch_file

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

S = TypeVar("S")
P = TypeVar("P", bound="Pretrained")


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
    _CONSTANTS, _NOTES_ARGUMENTS = ("frequencies", "scale"), False
    _original: Path | None = None  # its authors' file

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
            expect_finite(params)
        return settings, params, chosen

    def _from(self: P, path: Path) -> P:
        self._original = path.absolute() if is_torch_file(path) else None
        return self

    def _shifted(self: P, rows: int | slice, shifts: np.ndarray) -> P:
        shift = self._unrounded()["shift"].astype(float)
        shift[rows] += shifts
        model = self._with({**self.params, "shift": dk.asarray(shift, self.dtype, self.device)})
        model._doubles = {**self._doubles, "shift": shift}
        return model

    def save(self, path: str | os.PathLike) -> None:
        """Write the settings and `params` to one safetensors file, atomically."""
        self._check(self.params)
        tensors = self._to_save(path)
        description = {**dataclasses.asdict(self._settings), self._CHOICE: self._chosen}
        save_tensors(user_path(path), *self._FORMAT, tensors, description)

    @abc.abstractmethod
    def _as_theirs(self, params: dict[str, np.ndarray], like: Path) -> object: ...

    def export(self, path: str | os.PathLike, like: str | os.PathLike | None = None) -> None:
        """Write a file that the authors' own code opens: a copy of `like` with this model's
        weights. That is a file of theirs with this architecture, by default its original."""
        self._check(self.params)
        expect_finite(params := self._unrounded(), f", so nothing is exported to {path}")
        if (original := self._original if like is None else user_path(like)) is None:
            raise ValueError(
                "export needs like=, a file of the model's authors with its architecture"
            )
        if original.is_file() and not is_torch_file(original):
            raise ValueError(f"export: like= must be a file of the model's authors, not {original}")
        try:
            saved = self._as_theirs(params, original)
        except ValueError as error:
            raise ValueError(f"export cannot write this model like {original}: {error}") from None
        write_torch_file(user_path(path), saved)
