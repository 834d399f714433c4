"""What a saved recommender holds, and recommending from that alone."""

import functools

import numpy as np

import dpkernels as dk
from helpers.recommending import sasrec
from helpers.recommending.ratings import cleaned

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
