"""Ops: their schemas, their registry, where they run, and how they are traced."""
