"""Default hyperparameters, shared by the layers' constructors and the config's sections.

This module must not import PyTorch, because loading a config imports it.
"""

from typing import Final


class TargetAttentionDefaults:
    heads: Final = 4
    recent_length: Final = 50


class TWINDefaults:
    top_k: Final = 100
    keys: Final = "cached"
    key_dtype: Final = "float16"
    refresh_every: Final = 64


class BSTDefaults:
    heads: Final = 8
    length: Final = 20
    blocks: Final = 1
    readout: Final = "target"
    position_dim: Final = 8
    dropout: Final = 0.2


class DMTDefaults:
    heads: Final = 4
    length: Final = 50
    positions: Final = "learned"
    dropout: Final = 0.0


class AutoIntDefaults:
    dim: Final = 16
    layers: Final = 3
    heads: Final = 2
    head_dim: Final = 32
    variant: Final = "paper"


class MMoEDefaults:
    experts: Final = 4
    expert_hidden: Final = (512, 256, 128)
    tower_hidden: Final = (32,)
    bias_hidden: Final = (32, 16)


class AdaF2M2Defaults:
    k: Final = 1
    alpha: Final = 0.2
    mask_rates: Final = (0.1, 0.5)
    adapter: Final = True
    adapter_hidden: Final = (64,)
