"""Check what can be checked of Intel's GPUs and of Windows without having them. Needs root."""

import argparse
import os
import sys

from platforms import debian, intel, kernels, windows

_CHECKS = {
    "validate": lambda: kernels.validate(debian.inside("spirv-val")),
    "spills": intel.build_the_benchmark,
    "build": intel.build_the_tests,
    "simulate": intel.simulate,
    "windows": windows.test,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_CHECKS, default=list(_CHECKS))
    chosen = parser.parse_args().only
    if os.geteuid():
        parser.error("it needs root, to run programs in a Debian tree of its own")
    debian.prepare()
    failed = [name for name in chosen if not _CHECKS[name]()]
    print(f"Failed: {', '.join(failed)}" if failed else "All passed")
    return bool(failed)


sys.exit(main())
