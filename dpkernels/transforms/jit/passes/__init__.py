"""Each pass takes a schedule and returns one with the same results and effects."""
