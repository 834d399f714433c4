"""Telling the user's code from ours, where a stand-in must answer each differently."""

import sys


def asked_by_user() -> bool:
    """Whether the caller's own caller lies outside this library."""
    return not str(sys._getframe(2).f_globals.get("__name__")).startswith("dpkernels.")
