extends: autoint.yaml
model:
  autoint: {mlp: [400, 400], mlp_dropout: 0.1}
