"""Numba kernels for CPU. Importing this package doesn't load Numba; its modules do."""
