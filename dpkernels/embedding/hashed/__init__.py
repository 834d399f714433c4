"""Tables in which every 64-bit id has a row of its own."""
