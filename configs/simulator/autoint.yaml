extends: twin.yaml
model:
  interests: null
  autoint: {dim: 8, layers: 2, head_dim: 16}
