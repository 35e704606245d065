# The default head, with the interest options that ranker.yaml leaves out.
extends: data.yaml
model:
  interests:
    twin: {kind: twin, history: all, heads: 1, head_dim: 4, top_k: 6, keys: fresh}
    dmt: {kind: dmt, history: clicks, heads: 1, head_dim: 4, ffn_dim: 4, positions: sinusoidal}
  mlp: {hidden: [8], dropout: 0.1}
train: {table_optimizer: rowwise_adagrad}
