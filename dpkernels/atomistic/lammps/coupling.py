"""Giving a LAMMPS instance a potential, from Python or for an input file."""

import importlib
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from ase.data import atomic_numbers, chemical_symbols

from dpkernels.atomistic.calculator import PotentialCalculator
from dpkernels.atomistic.lammps.pair_style import PairStyle, expect_settings, unknown_element
from dpkernels.atomistic.loading import load_potential
from dpkernels.atomistic.potential import Potential
from dpkernels.atomistic.pretrained import Pretrained
from dpkernels.atomistic.ranks import ending_all, ending_together, take_share_of_host
from dpkernels.extending import device_in_turn

if TYPE_CHECKING:
    from lammps import lammps
    from mpi4py.MPI import Intracomm

_CURE = "install conda-forge's build here: conda install -c conda-forge lammps mpi4py"
_STYLE = re.compile(r"(?m)^[ \t]*pair_style\s+dpkernels[ \t]*(?:#.*)?$")
_COEFFICIENTS = re.compile(r"(?m)^[ \t]*pair_coeff\s+\*\s+\*(?=\s)")


def _imported(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise RuntimeError(f"cannot import {name} ({error}); {_CURE}") from None


def _communicator(lmp: "lammps") -> "Intracomm | None":
    if lmp.extract_setting("world_size") == 1:
        return None
    _imported("mpi4py.MPI")
    if (comm := lmp.get_mpi_comm()) is None:
        raise RuntimeError(f"LAMMPS and mpi4py do not share an MPI library; {_CURE}")
    return comm


def _calculator(
    model: Potential | str | os.PathLike, place: int, options: dict[str, object]
) -> PotentialCalculator:
    output = options.pop("head", None) or options.pop("modal", None)
    if options.get("device") is None:
        options["device"] = device_in_turn(place, getattr(model, "device", None))
    if not isinstance(model, Potential):
        model = load_potential(model, options["device"], options.get("dtype") or "float32")  # type: ignore[arg-type]
    if isinstance(model, Pretrained):
        model = model._choosing(output)  # type: ignore[arg-type]
    elif output is not None:
        raise TypeError(f"{type(model).__name__} has no head or modality {output!r}")
    return PotentialCalculator(model, **options)  # type: ignore[arg-type]


def _offered(lmp: "lammps", model: Potential | str | os.PathLike, options: dict) -> PairStyle:
    """To the next `pair_style mliap unified EXISTS`."""
    if not {"ML-IAP", "PYTHON"} <= set(lmp.installed_packages):
        raise RuntimeError(f"this LAMMPS lacks the package ML-IAP or PYTHON; {_CURE}")
    coupling, comm = _imported("lammps.mliap"), _communicator(lmp)
    try:
        coupling.activate_mliappy(lmp)
    except ImportError as error:
        raise RuntimeError(
            f"this LAMMPS was built without MLIAP_ENABLE_PYTHON ({error}); {_CURE}"
        ) from None
    place = take_share_of_host(comm)
    with ending_together(comm):
        calculator = _calculator(model, place, options)
    coupling.load_unified(style := PairStyle(lmp, calculator, comm))
    return style


def attach(
    lmp: "lammps",
    model_or_path: Potential | str | os.PathLike,
    elements: Sequence[str | int] | str,
    **calculator_options: object,
) -> PairStyle:
    """Make a potential the pair style, once the box exists. Every rank must call it.

    `elements` has a symbol or an atomic number for each atom type. The options are those of
    `PotentialCalculator`, and `head` or `modal`.
    """
    expect_settings(lmp)
    if lmp.extract_setting("box_exist") != 1:
        raise ValueError("attach needs the box, so call it after `read_data` or `create_box`")
    listed = elements.split() if isinstance(elements, str) else elements
    symbols = [
        x if isinstance(x, str) else dict(enumerate(chemical_symbols)).get(x, str(x))
        for x in listed
    ]
    if len(symbols) != (types := lmp.extract_global("ntypes")):
        raise ValueError(f"attach needs an element for each of {types} atom types, got {symbols}")
    style = _offered(lmp, model_or_path, calculator_options)
    rows = style.calculator.model.element_rows
    for symbol in symbols:
        if atomic_numbers.get(symbol) not in rows:
            raise unknown_element(symbol, rows)
    lmp.commands_list(style.commands(" ".join(symbols)))
    return style


def _rewritten(text: str, style: PairStyle) -> str:
    """Each `pair_style dpkernels`, and the `pair_coeff` after it, in LAMMPS's own words."""
    before, *parts = _STYLE.split(text)
    first, *others = style.commands("")
    return first.join([before, *(_COEFFICIENTS.sub("\n".join(others), x, 1) for x in parts)])


def run_input(
    path: str | os.PathLike,
    model_or_path: Potential | str | os.PathLike,
    arguments: Sequence[str] = (),
    **calculator_options: object,
) -> None:
    """Run an input file, with `pair_style dpkernels` and then `pair_coeff * *` and the elements.
    `arguments` are those of LAMMPS's command line, such as `-var`."""
    text = Path(path).read_text("utf-8-sig", "surrogateescape")
    parts = _STYLE.split(text)[1:]
    if not parts or not all(map(_COEFFICIENTS.search, parts)):
        raise ValueError(
            f"{path} does not use the model. The file itself, and not one that it includes, needs "
            "`pair_style dpkernels`, and then `pair_coeff * *` with an element for each atom type"
        )
    lmp = _imported("lammps").lammps(cmdargs=list(arguments))
    style = _offered(lmp, model_or_path, calculator_options)
    with ending_all(_communicator(lmp)), tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, Path(path).name)
        copy.write_text(_rewritten(text, style), "utf-8", "surrogateescape")
        try:
            lmp.file(str(copy))
        except Exception as error:  # LAMMPS raises plain ones
            raise style.failure or RuntimeError(f"LAMMPS: {error}") from None
    lmp.close()
