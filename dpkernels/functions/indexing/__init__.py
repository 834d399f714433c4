"""Reading and summing rows by number."""
