extends: data.yaml
model:
  interests:
    twin: {kind: twin}
    recent: {kind: recent}
train:
  epochs: 1
  batch_size: 512
  lr: 0.002
