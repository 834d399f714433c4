"""Training sets, read as people save them."""
