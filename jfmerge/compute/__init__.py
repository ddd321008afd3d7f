"""The two devices. Only this package decides between NumPy and CuPy."""
