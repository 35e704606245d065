extends: data.yaml
model:
  autoint: {variant: official, attention_dropout: 0.1, embedding_dropout: 0.05}
train:
  epochs: 30
  lr: 0.005
  weight_decay: 0.02
  table_lr: 0.1
  patience: 30
