"""Tables of 8-bit or 4-bit rows."""
