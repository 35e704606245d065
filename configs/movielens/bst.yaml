extends: twin.yaml
model:
  interests:
    twin: null
    recent: null
    bst: {kind: bst, length: 100, dropout: 0.1}
  mlp: {activation: leaky_relu}
