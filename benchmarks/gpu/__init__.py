"""Parity tests and a benchmark for a real GPU. They need only PyTorch, Triton and pytest."""
