"""A function as equations, and the ops that hold such graphs."""
