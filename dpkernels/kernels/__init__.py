"""`@kernel` and `launch`, and where their binaries are kept."""
