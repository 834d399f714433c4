"""Recommend items with a model that recommend.py saved, without the ratings or any training.

It prints the best unseen items of the named users, or of someone new whose --history you give.
With neither, it serves every user.
"""

import argparse
import csv
import functools
import sys
from pathlib import Path

import numpy as np

import dpkernels as dk

if __package__:
    from examples import sasrec
    from examples.ratings import cleaned
else:
    import sasrec
    from ratings import cleaned

KEYS = {"table", "params", "users", "items", "seen", "ends", "keeps_case"}


def for_serving(table, params, ratings, keeps_case):
    """The tree that is saved. Names are one text, as there may be millions."""
    users, items = (np.frombuffer("\n".join(x).encode(), np.uint8) for x in ratings[:2])
    seen, ends = np.concatenate(ratings.histories), np.cumsum(list(map(len, ratings.histories)))
    rest = {"users": users, "items": items, "seen": seen, "ends": ends, "keeps_case": keeps_case}
    return {"table": table, "params": params, **rest}


def _names(model, kind):
    return dk.asnumpy(model[kind]).tobytes().decode().split("\n")


def _numbers(model, kind, wanted):
    fold = str if model["keeps_case"] else str.casefold
    known = {fold(name): number for number, name in enumerate(_names(model, kind))}
    if unknown := [name for name in wanted if fold(cleaned(name)) not in known]:
        raise LookupError(f"the model does not know these {kind}: {', '.join(unknown)}")
    return [known[fold(cleaned(name))] for name in wanted]


def recommendations(model, users=(), history=()):
    """Rows of a user, a rank and an item."""
    names, items, table = _names(model, "users"), _names(model, "items"), model["table"]
    histories = np.split(dk.asnumpy(model["seen"]), dk.asnumpy(model["ends"])[:-1])
    if users:
        chosen = _numbers(model, "users", users)
        names, histories = [names[n] for n in chosen], [histories[n] for n in chosen]
    if history:
        names, histories = (
            ["new"],
            [np.array(list(dict.fromkeys(_numbers(model, "items", history))))],
        )
    score = functools.partial(sasrec.scores, table, model["params"], table.dequantize()[0])
    rows = [["user", "rank", "item"]]
    for name, best in zip(names, sasrec.best_unseen(score, histories, len(items))):
        rows += [[name, rank, items[n]] for rank, n in enumerate(best[best >= 0], 1)]
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, default=Path("recommender.safetensors"))
    who = parser.add_mutually_exclusive_group()
    who.add_argument("--users", nargs="+", default=(), metavar="USER")
    who.add_argument("--history", nargs="+", default=(), metavar="ITEM", help="oldest first")
    options = parser.parse_args()
    try:
        model = dk.load(options.model)
        if not isinstance(model, dict) or set(model) != KEYS:
            parser.error(f"{options.model} is no model that recommend.py saved")
        rows = recommendations(model, options.users, options.history)
    except (OSError, ValueError, LookupError) as error:
        parser.error(str(error))
    csv.writer(sys.stdout, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    main()
