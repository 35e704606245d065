# Little training: one epoch of TWIN's attention over the last 100 events.
extends: data.yaml
data:
  features:
    user:
      user_id: null
    item:
      movie_id: {dim: 32}
  histories:
    history: {max_length: 100}
model:
  interests:
    twin: {kind: twin}
  mlp: {hidden: [128, 64]}
train:
  epochs: 1
  batch_size: 2048
  lr: 0.01
  table_lr: 0.1
