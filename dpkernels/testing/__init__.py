"""`opcheck`."""
