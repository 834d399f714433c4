"""The op registry, differentiation and `opcheck`."""
