"""Some workloads are the examples' programs, which import their helpers from their own folder."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "examples"))
