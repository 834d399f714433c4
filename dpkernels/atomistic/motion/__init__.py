"""Moving atoms on the device: dynamics, and relaxation."""
