"""How long the fuzzers run in one process: FUZZ_ROUNDS rounds, from round FUZZ_SEED on."""

import os

import pytest

_FIRST = int(os.environ.get("FUZZ_SEED", 0))
_ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 1))


def seeds(per_round):
    """Runs a test once for each seed. A failing test's name holds the seed that repeats it."""
    return pytest.mark.parametrize(
        "seed", range(_FIRST * per_round, (_FIRST + _ROUNDS) * per_round)
    )
