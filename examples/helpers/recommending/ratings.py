"""Reading who took which item when, from a table with a header."""

import csv
import functools
import io
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

USUAL_NAMES = {
    "user": ("user", "userid", "customer", "customerid"),
    "item": ("item", "itemid", "movie", "movieid", "product", "productid"),
    "time": ("timestamp", "time", "date", "datetime"),
}
# What a spreadsheet leaves of a missing value, a failed formula or a long number.
_LOST = r"(?i)|nan|#?n/a|null|#[\w/]+[!?]|[\d.,]+e\+\d+"


class Ratings(NamedTuple):
    users: list
    items: list
    histories: list  # each user's item numbers, oldest first and each once


def cleaned(text):
    """An id as it is compared. A spreadsheet may write 12 as 12.0."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", unicodedata.normalize("NFC", " ".join(text.split())))


def _bare(name):
    """RecBole writes a column's name as `name:type`."""
    return re.sub(r":\w*|[\W_]", "", name).casefold()


def _table(text, columns):
    """The user, item and time of each rating as text, by its line."""
    names = {
        kind: [_bare(columns[kind])] if columns.get(kind) else x for kind, x in USUAL_NAMES.items()
    }
    lines = text.split("\n", 100)[:100]
    found = [all(any(x in _bare(line) for x in own) for own in names.values()) for line in lines]
    first = found.index(True) if any(found) else 0
    separator = csv.Sniffer().sniff(lines[first], "\t,;|").delimiter
    options = {
        "dtype": str,
        "na_filter": False,
        "skip_blank_lines": False,
        "skipinitialspace": True,
    }
    cells = pd.read_csv(io.StringIO(text), sep=separator, header=None, skiprows=first, **options)
    header, rows = cells.iloc[0], cells.set_axis(cells.index + first + 1)
    rows = rows[
        (rows != header).any(axis=1) & rows.apply(lambda x: x.str.strip() != "").any(axis=1)
    ]
    table = pd.DataFrame(index=rows.index)
    for kind, own in names.items():
        places = [n for n, name in header.items() if _bare(name) in own]
        if len(places) != 1:
            both = " and ".join(repr(header[n]) for n in places)
            cause = f"{both} could each be" if places else f"none of {header.tolist()} names"
            raise ValueError(f"line {first + 1}: {cause} the {kind}; pass --{kind}-column")
        table[kind] = rows[places[0]].map(cleaned).astype(str)
        for line, lost in table[kind][table[kind].str.fullmatch(_LOST)].items():
            raise ValueError(f"line {line}: the {kind} is missing or cut short: {lost!r}")
    if table.empty:
        raise ValueError("there are no ratings below the header")
    return table


def _times(texts, dates):
    """Plain numbers, or dates whose order of day and month the whole column decides."""
    if (numeric := texts.str.fullmatch(r"-?\d+([.,]\d+)?")).all():
        return texts.str.replace(",", ".").astype(float)
    leading, readings = texts.str.extract(r"^(\d\d?)[-/. ]+(\d\d?)[-/. ]+\d").astype(float), []
    read = functools.partial(pd.to_datetime, format="mixed", errors="coerce", utc=True)
    for day_first in [dates == "day-first"] if dates else [False, True]:
        found = read(texts).where(leading[0].isna(), read(texts, dayfirst=day_first))
        # pandas would swap day and month to make a date, or fill in a missing year.
        readings.append(
            found.mask((leading[int(day_first)] > 12) | (found.dt.year < 1000) | numeric)
        )
    for line, text in texts[min((x.isna() for x in readings), key=sum)].items():
        raise ValueError(
            f"line {line}: cannot read the time {text!r}; write every one as a date such as "
            "2024-12-31, or every one as a number in full"
        )
    readings = [each for each in readings if each.notna().all()]
    for line, text in texts[readings[0] != readings[-1]].items():
        raise ValueError(
            f"line {line}: {text!r} has two readings; pass --dates day-first or month-first"
        )
    return readings[0]


def _numbered(kind, names, case):
    """The distinct names in their order of appearance, and each one's number."""
    codes = pd.factorize(names if case == "keep" else names.str.casefold())[0]
    firsts = names.groupby(codes).first().to_numpy()
    for at in np.flatnonzero((firsts[codes] != names.to_numpy()) & (case is None)):
        raise ValueError(
            f"the {kind}s {firsts[codes[at]]!r} and {names.iloc[at]!r} differ only in case; "
            "pass --case ignore or --case keep"
        )
    return firsts.tolist(), codes


def read_ratings(path, dates=None, case=None, encoding="utf-8-sig", columns=None):
    """Any rating counts as interest. Equal times keep the file's order. `columns` may name the
    column of the "user", the "item" or the "time"."""
    try:
        table = _table(Path(path).read_text(encoding), columns or {})
    except csv.Error:
        raise ValueError(
            "no header names a user, an item and a time, between tabs or , ; |"
        ) from None
    users, table["user"] = _numbered("user", table["user"], case)
    items, table["item"] = _numbered("item", table["item"], case)
    table["time"] = _times(table["time"], dates)
    ordered = table.sort_values("time", kind="stable").drop_duplicates(["user", "item"])
    return Ratings(users, items, [own.to_numpy() for _, own in ordered.groupby("user")["item"]])
