"""A potential as the pair style of a stock LAMMPS, through its ML-IAP package, on any ranks."""

from dpkernels.atomistic.lammps.coupling import attach, run_input

__all__ = ["attach", "run_input"]
