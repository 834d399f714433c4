"""From a structure's edges to its atoms' energies, forces and virials, quickly and again."""
