"""Finding each atom's neighbours on the device."""
