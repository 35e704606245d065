"""Tensor functions: one entry point each, with a PyTorch reference and a kernel per device."""
