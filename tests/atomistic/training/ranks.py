"""A run for the tests to compare: `python -m tests.atomistic.training.ranks FOLDER [KILL]`."""

import os
import sys
from pathlib import Path

from tests.atomistic.models import ThreeHops, atomistic, labelled, shaken


def run(checkpoint=None, kill_at=None):
    def rate(step):
        if step == kill_at:
            os._exit(9)
        return 0.02

    data = labelled(shaken(ThreeHops()), offsets={8: 3})
    data.isolated[1] = 0.5
    options = {"batch_size": 5, "learning_rate": rate, "report_every": 4, "progress": False}
    return atomistic.fit(ThreeHops(), data, 16, 0.25, checkpoint=checkpoint, **options)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    run(folder / "run", *map(int, sys.argv[2:])).save(folder / f"{os.environ.get('PMI_RANK')}")
