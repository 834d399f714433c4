"""How a kernel spreads rows over work-items.

On a CPU one work-item takes a row, in wide vectors. On a GPU a work-group shares a long row, and
a short one still goes to a single work-item. The team's size is a run-time argument.
"""

from dpkernels.kernels.kernel import Kernel
from dpkernels.kernels.launch import launch

LANES = {"cpu": 32, "gpu": 4}
_SHORT_ROW = 32
ELEMENTS_PER_MEMBER = 16
_SOLO_GROUP = 64
LARGEST_TEAM = 256


def team_size(length: int, tuning: str) -> int:
    if tuning == "cpu" or length <= _SHORT_ROW:
        return 1
    return min(max(1 << ((length - 1) // ELEMENTS_PER_MEMBER).bit_length(), 32), LARGEST_TEAM)


def launch_teams(kernel: Kernel, rows: int, team: int, tuning: str, *arguments: object) -> None:
    """Run `kernel(item, rows, team, *arguments)`. Only a team of one may get a row past the end."""
    if tuning == "cpu":
        launch(kernel, rows, rows, team, *arguments)
        return
    group = _SOLO_GROUP if team == 1 else team
    launch(kernel, -(-rows * team // group) * group, rows, team, *arguments, local_size=group)
