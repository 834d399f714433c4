"""Which commands must wait for which, so that a GPU can run the others side by side."""

import collections
from collections.abc import Sequence

from dpkernels.runtime.backend import Access, Command

_WINDOW = 24  # a command waits for all that come more than this many before it


def _by_memory(command: Command) -> dict[str | None, set[Access]]:
    found = collections.defaultdict(set)
    for access in command.accesses:
        found[access.memory].add(access)
    return found


def _conflict(first: dict[str | None, set[Access]], second: dict[str | None, set[Access]]) -> bool:
    return any(
        (a.writes or b.writes) and max(a.low, b.low) < min(a.high, b.high)
        for memory in first.keys() & second.keys()
        for a in first[memory]
        for b in second[memory]
    )


def predecessors(commands: Sequence[Command]) -> list[list[int]]:
    """For each, the fewest earlier ones that it must follow."""
    used, found = list(map(_by_memory, commands)), []
    ancestors: list[int] = []  # as sets of bits
    for number, command in enumerate(commands):
        own, direct = 0, []
        for earlier in range(number - 1, max(number - 2 * _WINDOW - 2, -1), -1):
            is_beside = command.company is not None and command.company is commands[earlier].company
            is_far = earlier < number - _WINDOW
            if not own >> earlier & 1 and (
                is_far or (not is_beside and _conflict(used[number], used[earlier]))
            ):
                own |= ancestors[earlier] | 1 << earlier
                direct.append(earlier)
        ancestors.append(own)
        found.append(direct)
    return found
