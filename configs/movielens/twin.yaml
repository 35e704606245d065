# Two more thresholds of the rating serve as tasks and as running rates.
extends: data.yaml
data:
  tasks:
    love: {column: rating, at_least: 5}
    fair: {column: rating, at_least: 3}
  features:
    user:
      user_id: {dim: 32}
      user_love_rate: {kind: mean, task: love}
      user_fair_rate: {kind: mean, task: fair}
    item:
      movie_id: {dim: 64}
      item_love_rate: {kind: mean, task: love}
model:
  interests:
    twin: {kind: twin}
    recent: {kind: recent}
  mlp: {dropout: 0.2}
  product: {l2: 0.06}
train:
  epochs: 3
  batch_size: 2048
  lr: 0.004
  weight_decay: 0.2
  table_lr: 0.3
