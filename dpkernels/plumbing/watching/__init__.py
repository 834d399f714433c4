"""What a function reads besides its arguments, and whether that is still the same."""
