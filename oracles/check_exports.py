"""Has mace-torch and sevenn open exported files, and compares their results with ours:

python -m oracles.check_exports THEIR_PYTHON PATTERN

The pattern selects models by name. A MACE file opens only beside the release of e3nn that wrote its
original: 0.4.4 for the tests' models, and the benchmark's own for "wide".
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import ase.io
import numpy as np


def theirs(path, output):
    if path.endswith(".pth"):
        from sevenn.calculator import SevenNetCalculator

        return SevenNetCalculator(path, device="cpu", modal=output)
    from mace.calculators import MACECalculator

    return MACECalculator(path, default_dtype="float64", **({"head": output} if output else {}))


def results(calculator, atoms):
    atoms.calc = calculator
    return [float(atoms.get_potential_energy()), *atoms.get_forces().ravel().tolist()]


def models():
    from tests.atomistic.models import unpacked

    for name in ("mp", "mpa", "l2", "unscaled", "mh", "mixed"):
        head = "scan" if name in ("mpa", "mh") else None
        yield f"{name}.model", unpacked(f"mace-{name}.model"), head
    yield "wide.model", "build/mace/mpa.model", None
    yield "base.pth", unpacked("sevennet-base.pth"), None
    yield "parity.pth", unpacked("sevennet-parity.pth"), "pbe"
    for name, modal in (("0", None), ("0-22may", None), ("l3i5", None), ("mf-0", "PBE")):
        yield f"{name}.pth", f"build/sevennet/sevennet-{name}.pth", modal


def main(python, pattern):
    from tests.atomistic.models import atomistic, crystal, shaken

    with tempfile.TemporaryDirectory() as folder:
        ase.io.write(Path(folder, "atoms.traj"), crystal())
        cases, wanted = [], []
        for name, original, output in (each for each in models() if re.search(pattern, each[0])):
            model = shaken(atomistic.load_potential(original, None, "float64", output), 0.05)
            model.export(path := str(Path(folder, name)))
            cases.append((path, output))
            wanted.append(results(atomistic.PotentialCalculator(model), crystal()))
        command = [python, "-W", "ignore", __file__, folder, json.dumps(cases)]
        found = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
    for (path, _), ours, other in zip(cases, wanted, found, strict=True):
        error = np.abs(np.subtract(ours, other) / (1 + np.abs(ours))).max()
        print(f"{Path(path).name}: {error:.1e}")
        assert error < (2e-4 if path.endswith(".pth") else 1e-9)


if __name__ == "__main__":
    if __spec__:
        main(*sys.argv[1:])
    else:
        atoms = ase.io.read(Path(sys.argv[1], "atoms.traj"))
        print(json.dumps([results(theirs(*each), atoms) for each in json.loads(sys.argv[2])]))
