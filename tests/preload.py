"""What the fork server loads once, so that the ranks of every test start with it."""

import gc

import hypothesis  # noqa: F401
import pytest  # noqa: F401
import torch._dynamo  # noqa: F401
from numba.core.registry import cpu_target

import torchrec_ext.training.run  # noqa: F401

# Numba registers its implementations when the first kernel is loaded.
cpu_target.target_context.refresh()
gc.freeze()
