extends: data.yaml
data:
  features: {context: null}
model:
  towers: {dim: 4, recall_at: [5]}
  mlp: {hidden: [8]}
train: {table_optimizer: sgd}
