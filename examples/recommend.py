"""Train a next-item model on ratings, score it beside popularity, and save it for serve.py.

With no file it reads MovieLens-100k, which `make ratings` fetches. That data is GroupLens
Research's (Harper and Konstan, 2015, doi:10.1145/2827872), and their terms of use apply.
"""

import argparse
import csv
import functools
from pathlib import Path

import numpy as np
from rich.progress import track

import dpkernels as dk
from helpers.recommending import sasrec, serving
from helpers.recommending.ratings import read_ratings

MOVIELENS = Path(__file__).parents[1] / "build" / "movielens" / "ml-100k.inter"
RATE = 2e-3


def train(histories, item_count, steps):
    first, key = dk.random.split(dk.random.key(0))
    tables, params = sasrec.new_model(first, item_count, RATE)
    optimizer, rng = dk.optim.adam(RATE), np.random.default_rng(0)
    step = dk.jit(functools.partial(sasrec.training_step, tables, optimizer))
    state = optimizer.init(params)
    for _ in track(range(steps), "Training"):
        batch = sasrec.training_batch(rng, histories, item_count)
        params, state, key, _ = step(params, state, key, *batch)
    return tables, params


def quality(best, wanted):
    """The hit rate and NDCG, for one wanted item a user."""
    hits = best == np.array(wanted)[:, None]
    return hits.sum(1).mean(), (hits / np.log2(np.arange(best.shape[1]) + 2)).sum(1).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "ratings", nargs="?", type=Path, default=MOVIELENS, help="with a user, an item and a time"
    )
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--output", type=Path, default=Path("recommendations.csv"))
    parser.add_argument("--save", type=Path, default=Path("recommender.safetensors"))
    for kind in ("user", "item", "time"):
        parser.add_argument(f"--{kind}-column", metavar="NAME", help="if it has no usual name")
    parser.add_argument("--dates", choices=["day-first", "month-first"])
    parser.add_argument("--case", choices=["ignore", "keep"], help="of users' and items' names")
    parser.add_argument("--encoding", default="utf-8-sig")
    options = parser.parse_args()
    path, output = options.ratings, options.output
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if path == MOVIELENS and not path.exists():
        parser.error("name a ratings file, or fetch MovieLens with `make ratings`")
    for flag, file, other in (("--output", output, options.save), ("--save", options.save, output)):
        taken = file.resolve() in (path.resolve(), other.resolve())
        if taken or file.is_dir() or not file.parent.is_dir():
            parser.error(f"{flag} must be a file of its own in a folder that exists, got {file}")
    columns = {kind: getattr(options, f"{kind}_column") for kind in ("user", "item", "time")}
    try:
        ratings = read_ratings(path, options.dates, options.case, options.encoding, columns)
    except UnicodeError:
        parser.error(f"{path} is not in {options.encoding}; name its --encoding")
    except (OSError, ValueError, LookupError) as error:
        parser.error(f"{path}: {error}")
    users, items, histories = ratings
    if not (tested := [history for history in histories if len(history) > 2]):
        parser.error(f"{path}: no user has three items, two to learn from and one to test")
    known = [history[:-1] for history in tested]
    print(f"{len(users):,} users, {len(items):,} items, {sum(map(len, histories)):,} ratings")
    tables, params = train(known + [x for x in histories if len(x) == 2], len(items), options.steps)

    small = tables.quantize(8)
    counts = dk.asarray(np.bincount(np.concatenate(known), minlength=len(items)), "float32")
    scorers = {
        "popularity": lambda *_: counts,
        "SASRec": functools.partial(sasrec.scores, tables, params, tables.weights[0]),
        "SASRec, 8 bits": functools.partial(sasrec.scores, small, params, small.dequantize()[0]),
    }
    print(f"The held-out last items of {len(tested):,} users, ranked among all unseen items:")
    for name, score in scorers.items():
        rate, gain = quality(sasrec.best_unseen(score, known, len(items)), [x[-1] for x in tested])
        print(f"{name:>15}: hit rate {rate:.3f}, NDCG {gain:.3f} at {sasrec.BEST}")

    dk.save(
        options.save, model := serving.for_serving(small, params, ratings, options.case == "keep")
    )
    with output.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(serving.recommendations(model))
    print(f"wrote the model to {options.save}, and each user's best unseen items to {output}")


if __name__ == "__main__":
    main()
