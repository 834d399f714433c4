"""What any program needs: files, signals, pickling and typed options."""
