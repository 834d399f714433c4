"""The `dpkernels` command. It prints plain text, as it must run where nothing else is installed."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Sequence

from dpkernels import settings
from dpkernels.cli import bundling, doctor
from dpkernels.compiler.service import install
from dpkernels.kernels.store import cache
from dpkernels.runtime import devices
from dpkernels.version import __version__

_FIELDS = ("name", "driver_version", "vendor", "filter_string")


def _devices(options: argparse.Namespace) -> int:
    found = devices.devices(options.filter)
    if not found:
        devices.device(options.filter)  # raises, and lists what there is
    listed = [{field: getattr(each, field) for field in _FIELDS} for each in found]
    idle = devices.cards_without_cupy() if options.filter is None else []
    if options.json:
        for card in idle:
            print(f"dpkernels: {card.name} is not in use: {card.cure}", file=sys.stderr)
        print(
            json.dumps(
                [{**facts, "tuning": each.tuning} for facts, each in zip(listed, found)], indent=2
            )
        )
        return 0
    for card in idle:
        facts = (card.name, card.driver_version, "NVIDIA Corporation", f"none: {card.cure}")
        listed.append(dict(zip(_FIELDS, facts)))
    blocks = (
        [f"{field.replace('_', ' ').capitalize():16}{facts[field]}" for field in _FIELDS]
        for facts in listed
    )
    print("\n\n".join(map("\n".join, blocks)))
    return 0


def _cache(options: argparse.Namespace) -> int:
    files = cache.files()
    kernels = sum(path.suffix == ".kernel" for path in files)
    summary = f"{kernels} kernels, {sum(path.stat().st_size for path in files) / 1e6:.1f} MB"
    if options.action == "clear":
        for path in files:
            path.unlink(missing_ok=True)
    print(f"{settings.cache_folder()}: {'removed ' if options.action else ''}{summary}")
    return 0


def _compiler(options: argparse.Namespace) -> int:
    from dpkernels.compiler.service import client

    if client.in_process():
        print("This environment has numba-dpex, so there is nothing to install.")
    else:
        install.install(options.python, lambda message: print(message, flush=True))
    return 0


def _lammps(options: argparse.Namespace) -> int:
    try:
        from dpkernels.atomistic import lammps
    except ModuleNotFoundError as error:
        raise RuntimeError(str(error)) from None

    chosen = {name: getattr(options, name) for name in ("head", "device", "dtype", "chunk")}
    lammps.run_input(options.input, options.model, options.rest, **chosen)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dpkernels", description="Array kernels for CPUs and GPUs."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("devices", help="list the devices")
    command.add_argument("filter", nargs="?", help="a filter string, such as opencl:cpu or gpu")
    command.add_argument("--json", action="store_true")
    command.set_defaults(run=_devices)

    command = commands.add_parser(
        "doctor", help="say what is missing, and run a kernel on each device"
    )
    command.set_defaults(run=lambda options: doctor.examine())

    command = commands.add_parser("cache", help="show or clear the kernel cache")
    command.add_argument("action", nargs="?", choices=["clear"])
    command.set_defaults(run=_cache)

    command = commands.add_parser(
        "compiler", help="install the compiler in an environment of its own"
    )
    command.add_argument("action", choices=["install"])
    command.add_argument(
        "--python",
        type=os.path.expanduser,
        help="a Python 3.11 to build it from; by default uv or conda finds one",
    )
    command.set_defaults(run=_compiler)

    command = commands.add_parser("bundle", help="run a script, and save every kernel that it uses")
    command.add_argument("--target", required=True, type=str.lower, choices=["ptx", "spirv"])
    command.add_argument("--output", required=True, metavar="FOLDER")
    command.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="MODULE [ARGS...], in place of a script"
    )
    command.add_argument("script", nargs=argparse.REMAINDER, help="SCRIPT [ARGS...]")
    command.set_defaults(run=bundling.run)

    command = commands.add_parser(
        "lammps",
        help="run a LAMMPS input file with a potential, under mpirun too",
        epilog="The input names the model by `pair_style dpkernels`, and each atom "
        "type's element by a line such as `pair_coeff * * Na Cl`.",
    )
    command.add_argument("--head", help="MACE's head or SevenNet's modality")
    command.add_argument("--device", help="by default, the ranks of a host take its GPUs in turn")
    command.add_argument("--dtype", choices=["float32", "float64"])
    command.add_argument("--chunk", type=int, help="the most atoms to compute at once")
    command.add_argument("model", help="a file of MACE or SevenNet, or a name such as 7net-0")
    command.add_argument("input", type=os.path.expanduser, help="the input file")
    command.add_argument("rest", nargs=argparse.REMAINDER, help="LAMMPS's options, such as -var")
    command.set_defaults(run=_lammps)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return options.run(options)
    except (ValueError, RuntimeError, OSError, subprocess.CalledProcessError) as error:
        print(f"dpkernels: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
