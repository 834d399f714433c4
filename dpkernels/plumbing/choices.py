"""Options that people type."""

from collections.abc import Collection


def choice(caller: str, name: str, given: object, allowed: Collection[str]) -> str:
    """One of `allowed`, whatever its letter case and the spaces around it."""
    found = given.strip().lower() if isinstance(given, str) else None
    if found is None or found not in allowed:
        raise ValueError(f"{caller}: {name} must be one of {tuple(allowed)}, got {given!r}")
    return found
