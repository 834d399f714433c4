"""Time to a first result in a new process, beside dpnp alone: `python -m benchmarks.start_up`."""

import subprocess
import sys
import time

PROGRAMS = {
    "dpnp": "import dpnp; x = dpnp.asarray([1.0], dtype='f4'); dpnp.asnumpy(x * x + 1)",
    "dpkernels": (
        "import dpkernels as dk; x = dk.asarray([1.0], 'f4'); dk.asnumpy(dk.muladd(x, x, 1.0))"
    ),
}


def seconds(program: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", program], check=True)
    return time.perf_counter() - start


if __name__ == "__main__":
    rounds = [[seconds(program) for program in PROGRAMS.values()] for _ in range(4)]
    theirs, ours = map(min, zip(*rounds))
    print(
        f"first result in a new process: {ours:.2f} s, dpnp alone {theirs:.2f} s, "
        f"ratio {ours / theirs:.2f}"
    )
