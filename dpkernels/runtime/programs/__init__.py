"""Device work as data: steps, their recording over virtual arrays, and their replay."""
