# Parts of three papers in one ranker.
extends: twin.yaml
data:
  tasks:
    like: like
model:
  autoint: {layers: 2, head_dim: 16, mlp: [64]}
  mmoe: {expert_hidden: [64, 32]}
