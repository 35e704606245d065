"""The configurable ranker, and one file per model with its settings and its construction.

Loading a config imports `interests` and `networks`, so their files import PyTorch and TorchRec
only inside ``build``.
"""
