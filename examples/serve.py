"""Recommend items with a model that recommend.py saved, without the ratings or any training.

It prints the best unseen items of the named users, or of someone new whose --history you give.
With neither, it serves every user.
"""

import argparse
import csv
import sys
from pathlib import Path

import dpkernels as dk
from helpers.recommending.serving import KEYS, recommendations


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
