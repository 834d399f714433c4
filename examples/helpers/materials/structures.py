"""Reading a structure file with ASE, without the mistakes that its readers make in silence."""

import codecs
import re
import tempfile
from pathlib import Path

import ase.io
import numpy as np
from ase.data import atomic_numbers
from ase.io.cif import CIFBlock, parse_cif
from ase.io.formats import filetype, open_with_compression, string2index

SYMBOLS = {*atomic_numbers, "D"} - {"X"}


def element_of(text, is_label, formula):
    """ASE reads "CL" as carbon. A label such as "CA1" may well be one, so the formula decides."""
    letters = re.search(r"[A-Za-z]{1,2}|$", str(text))[0]
    found = [
        each for each in dict.fromkeys([letters.title(), letters[:1].upper()]) if each in SYMBOLS
    ]
    if len(found) > 1 and is_label and not letters.istitle():
        found = [each for each in found if each.upper() in formula] or found
        if len(found) > 1:
            raise ValueError(
                f"the site {text} may be {' or '.join(found)}; add a column _atom_site_type_symbol"
            )
    if not found:
        raise ValueError(f"the site {text} names no element")
    return found[0]


def column(block, name, default=()):
    values = block.get(name, default)
    return list(values) if isinstance(values, (list, tuple)) else [values]


def refuse_disorder(occupancies):
    for site, share in enumerate(occupancies, 1):
        if not isinstance(share, str) and abs(share - 1) > 0.01:
            raise ValueError(
                f"it is disordered: site {site} has an occupancy of {share:g}, and a simulation "
                "needs whole atoms. Choose an ordered supercell"
            )


def atoms_of(block):
    refuse_disorder(column(block, "_atom_site_occupancy"))
    formula = re.findall("[A-Z]+", str(block.get("_chemical_formula_sum", "")).upper())
    types = column(block, "_atom_site_type_symbol")
    symbols = [
        element_of(each, not types, formula) for each in types or column(block, "_atom_site_label")
    ]
    block = CIFBlock(block.name, {**block, "_atom_site_type_symbol": symbols})
    atoms = block.get_atoms(fractional_occupancies=False)
    sites = block.get_unsymmetrized_structure()
    if missing := set(sites.symbols) - set(atoms.symbols):
        raise ValueError(f"it is disordered: {min(missing)} shares its site with another element")
    return atoms


def selected(structures, index):
    return structures[index] if isinstance(index, slice) else [structures[index]]


def read_structures(name):
    """All the structures in a file, or those that "file@number" or "file@start:stop" selects."""
    path, index = Path(name).expanduser(), slice(None)
    if not path.exists() and "@" in path.name:
        stem, _, number = path.name.rpartition("@")
        path, index = path.with_name(stem), string2index(number)
    try:
        with tempfile.TemporaryDirectory() as folder:
            source = path
            with path.open("rb") as file:
                if file.read(3) == codecs.BOM_UTF8:
                    source = Path(folder, path.name)
                    source.write_bytes(file.read())
            if filetype(str(source)) == "cif":
                with open_with_compression(str(source), "rb") as file:
                    blocks = [
                        each
                        for each in parse_cif(file)
                        if "_atom_site_label" in each or "_atom_site_type_symbol" in each
                    ]
                if not blocks:
                    raise ValueError("it lists no atom sites")
                return [atoms_of(block) for block in selected(blocks, index)]
            structures = ase.io.read(source, index, do_not_split_by_at_sign=True)
        structures = structures if isinstance(index, slice) else [structures]
        for atoms in structures:
            if np.any(shares := atoms.arrays.get("occupancy", 0)):  # in a PDB file, 0 is unset
                refuse_disorder(shares)
        if not structures:
            raise ValueError("it holds no structure")
        return structures
    except Exception as error:  # each of ASE's readers fails in its own way
        cause = error if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise ValueError(f"cannot read {path}: {cause}") from None
