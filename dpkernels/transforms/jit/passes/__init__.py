"""Each pass takes a graph and returns one with the same results and effects."""
