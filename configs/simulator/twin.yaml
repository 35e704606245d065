extends: data.yaml
model:
  interests:
    twin: {kind: twin}
    recent: {kind: recent}
  mlp: {hidden: [128, 64]}
train:
  epochs: 2
  batch_size: 512
  lr: 0.003
