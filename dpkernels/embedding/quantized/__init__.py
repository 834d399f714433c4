"""Tables whose rows take 8, 4 or 2 bits a value."""
