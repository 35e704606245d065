"""Each operation in plain PyTorch: the reference, the fallback, and what `torch.export` traces."""
