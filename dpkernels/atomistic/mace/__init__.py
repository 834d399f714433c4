"""MACE: its architecture, its model and its authors' files."""
