"""Checks on platforms that we do not have: `make platforms`."""
