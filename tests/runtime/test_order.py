import itertools

from dpkernels.runtime.backend import Access, Command
from dpkernels.runtime.order import predecessors


def test_commands_wait_for_all_that_they_conflict_with(rng):
    def access():
        low = int(rng.integers(200))
        return Access([None, "arena", "result"][rng.integers(3)], low, low + 3, rng.random() < 0.3)

    commands, reached = [Command(None, (), (), [access(), access()]) for _ in range(300)], []
    for direct in (order := predecessors(commands)):
        reached.append(set(direct).union(*(reached[n] for n in direct)))
    for (first, a), (second, b) in itertools.combinations(enumerate(commands), 2):
        for x, y in itertools.product(a.accesses, b.accesses):
            if x.memory == y.memory and abs(x.low - y.low) < 3 and (x.writes or y.writes):
                assert first in reached[second]
    assert sum(number - 1 not in direct for number, direct in enumerate(order)) > 200
