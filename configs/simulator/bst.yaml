extends: twin.yaml
model:
  interests:
    twin: null
    recent: null
    bst: {kind: bst, length: 50}
  mlp: {activation: leaky_relu}
