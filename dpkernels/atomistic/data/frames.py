"""A file's frames, by ASE's readers, without the mistakes that those make in silence."""

import contextlib
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import ase.io
from ase import Atoms
from ase.io.extxyz import key_val_str_to_dict, read_xyz
from ase.io.formats import filetype, get_compression, ioformats, open_with_compression

_PLAIN_COLUMNS = "species:S:1:pos:R:3"


def _is_cut_short(rows: Sequence[str]) -> bool:
    """Whether a last line without its end has lost digits, where its column's are all alike."""
    *others, last = ([len(x.partition(".")[2]) for x in row.split()] for row in rows)
    usual = {row[-1] for row in others} or set(last[1:-1])
    return not rows[-1].endswith("\n") and len(usual) == 1 and last[-1] < min(usual)


def _parsed(first: str, lines: Iterator[str]) -> Atoms:
    if not first.strip().isdecimal():
        raise ValueError(f"it must start with its number of atoms, and starts with {first[:60]!r}")
    comment, *rows = [*itertools.islice(lines, int(first) + 1)] or [""]
    if len(rows) < int(first):
        raise ValueError(f"the file is cut off after {len(rows)} of its {int(first)} atoms")
    listed = str(key_val_str_to_dict(comment.strip()).get("Properties", _PLAIN_COLUMNS))
    columns = sum(map(int, listed.split(":")[2::3]))
    for atom, row in enumerate(rows):
        if (found := len(row.split())) != columns:
            cause = "its line has" if row.endswith("\n") else "the file is cut off at"
            raise ValueError(f"atom {atom}: {cause} {found} values, and {listed} needs {columns}")
    if rows and _is_cut_short(rows):
        raise ValueError("the file is cut off within its last number; if it is not, end that line")
    return next(read_xyz(io.StringIO("".join([first, comment, *rows])), 0))


def _text_frames(path: Path) -> Iterator[Atoms]:
    """ASE's own loop ends at a blank line."""
    with open_with_compression(str(path), "rb") as file:
        lines = iter(io.TextIOWrapper(file, "utf-8-sig", "replace"))
        for first in lines:
            if not re.fullmatch(r"\s*(#.*\s*)?", first):
                yield _parsed(first, lines)


def _stored_frames(path: Path) -> Iterator[Atoms]:
    is_named = get_compression(path.name.lower())[0].endswith("xyz")
    if is_named or filetype(str(path)) not in ioformats.keys() - {"extxyz"}:
        yield from _text_frames(path)
        return
    for atoms in ase.io.iread(path, ":", do_not_split_by_at_sign=True):
        for nested in ("data", "key_value_pairs"):  # of a database
            if isinstance(atoms.info.get(nested), dict):
                atoms.info.update(atoms.info.pop(nested))
        yield atoms


@contextlib.contextmanager
def naming(origin: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each of ASE's readers fails in its own way
        cause = error if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise ValueError(f"{origin}: {cause}") from None


def frames_of(path: Path) -> Iterator[tuple[str, Atoms]]:
    """Each with the words that say where it is."""
    path.open("rb").close()  # for an OSError that names it
    frames = _stored_frames(path)
    for number in itertools.count():
        with naming(origin := f"{path}, frame {number}"):
            atoms = next(frames, None)
        if atoms is None:
            return
        yield origin, atoms
