"""Reading who took which item when, from a table with a header."""

import csv
import re
import unicodedata
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

import numpy as np
from dateutil import parser

COLUMNS = {
    "user": ("user", "userid", "customer", "customerid"),
    "item": ("item", "itemid", "movie", "movieid", "product", "productid"),
    "time": ("timestamp", "time", "date", "datetime"),
}
# What a spreadsheet leaves of a missing value, a failed formula or a long number.
_LOST = re.compile(r"|nan|#?n/a|null|#[\w/]+[!?]|[\d.,]+e\+\d+", re.IGNORECASE)


class Ratings(NamedTuple):
    users: list
    items: list
    histories: list  # each user's item numbers, oldest first and each once


def _header(lines):
    """Its line, its separator and the places of our columns. RecBole writes `name:type`."""
    for number, line in enumerate(lines[:100]):
        for separator in "\t,;|":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            names = [re.sub(r":.*|[\W_]", "", cell).casefold() for cell in cells]
            found = [[n for n, name in enumerate(names) if name in x] for x in COLUMNS.values()]
            for kind, places in zip(COLUMNS, found):
                if all(found) and len(places) > 1:
                    both = " and ".join(repr(cells[n]) for n in places)
                    raise ValueError(f"line {number + 1}: {both} could each be the {kind}")
            if all(found):
                return number, separator, len(cells), [places[0] for places in found]
    wanted = "; ".join(" or ".join(names) for names in COLUMNS.values())
    raise ValueError(f"no header names these three columns, between tabs or , ; |: {wanted}")


def _rows(lines):
    """The user, item and time on each line that has any."""
    first, separator, width, places = _header(lines)
    reader = csv.reader(lines[first:], delimiter=separator, skipinitialspace=True)
    header, rows = next(reader), {}
    for cells in reader:
        if cells == header or not "".join(cells).strip():
            continue
        line = first + reader.line_num
        if len(cells) <= max(places) or "".join(cells[width:]).strip():
            raise ValueError(f"line {line} has {len(cells)} fields, and the header {width}")
        rows[line] = [unicodedata.normalize("NFC", " ".join(cells[n].split())) for n in places]
        for kind, text in zip(COLUMNS, rows[line]):
            if _LOST.fullmatch(text):
                raise ValueError(f"line {line}: the {kind} is missing or cut short: {text!r}")
    if not rows:
        raise ValueError("there are no ratings below the header")
    return rows


def _moment(text, day_first):
    """Seconds, or None. dateutil would swap day and month to make a date, or fill in a part."""
    numbers = re.match(r"(\d\d?)[-/. ]+(\d\d?)[-/. ]+\d", text)
    try:
        one, other = (
            parser.parse(
                text, default=datetime(year, part, part), dayfirst=day_first and bool(numbers)
            )
            for year, part in ((2000, 1), (2004, 3))
        )
    except (ValueError, OverflowError):
        return None
    if one != other or (numbers and int(numbers[1]) != (one.day if day_first else one.month)):
        return None
    return one.replace(tzinfo=one.tzinfo or timezone.utc).timestamp()


def _times(texts, dates):
    """`texts` maps lines to plain numbers, or to dates whose order the whole column decides."""
    numeric = {line: re.fullmatch(r"-?\d+([.,]\d+)?", text) for line, text in texts.items()}
    if all(numeric.values()):
        return np.array([float(text.replace(",", ".")) for text in texts.values()])
    readings, failures = [], []
    for day_first in [dates == "day-first"] if dates else [False, True]:
        known = {text: _moment(text, day_first) for text in set(texts.values())}
        if bad := [line for line, text in texts.items() if numeric[line] or known[text] is None]:
            failures.append(bad)
        else:
            readings.append(np.array([known[text] for text in texts.values()]))
    if not readings:
        bad = min(failures, key=len)
        line = next((line for line in bad if not numeric[line]), bad[0])
        raise ValueError(
            f"line {line}: cannot read the time {texts[line]!r}; write every one as a date such "
            "as 2024-12-31, or every one as a number in full"
        )
    if (differs := np.flatnonzero(readings[0] != readings[-1])).size:
        line = list(texts)[differs[0]]
        raise ValueError(
            f"line {line}: {texts[line]!r} has two readings; pass --dates day-first or month-first"
        )
    return readings[0]


def _numbered(kind, names, case):
    """The distinct names in their order of appearance, and each one's number."""
    first = {}
    for name in names:
        known = first.setdefault(name if case == "keep" else name.casefold(), name)
        if known != name and case is None:
            raise ValueError(
                f"the {kind}s {known!r} and {name!r} differ only in case; "
                "pass --case ignore or --case keep"
            )
    numbers = {key: number for number, key in enumerate(first)}
    codes = [numbers[name if case == "keep" else name.casefold()] for name in names]
    return list(first.values()), codes


def read_ratings(path, dates=None, case=None, encoding="utf-8-sig"):
    """Any rating counts as interest. Equal times keep the file's order."""
    with Path(path).open(encoding=encoding, newline="") as file:
        rows = _rows(list(file))
    user_names, item_names, times = zip(*rows.values())
    users, user_of = _numbered("user", user_names, case)
    items, item_of = _numbered("item", item_names, case)
    histories = [{} for _ in users]
    for row in np.argsort(_times(dict(zip(rows, times)), dates), kind="stable"):
        histories[user_of[row]].setdefault(item_of[row])
    return Ratings(users, items, [np.array(list(history)) for history in histories])
