# Every interest kind, AutoInt, MMoE, AdaF²M² and the bias network. Training depends on no random
# number, so a resumed run has one correct result, whatever the world size and the release.
extends: data.yaml
data:
  bias: {position: slot, page: page, neighbours: {feature: topic, count: 2}, dim: 4}
model:
  interests:
    twin: {kind: twin, history: all, heads: 2, head_dim: 4, top_k: 6}
    soft: {kind: sim_soft, history: all, heads: 1, head_dim: 4, top_k: 6}
    hard: {kind: sim_hard, history: all, heads: 1, head_dim: 4, top_k: 6, category: topic}
    recent: {kind: recent, history: clicks, heads: 1, head_dim: 4, length: 3}
    bst: {kind: bst, history: all, heads: 1, head_dim: 4, length: 5, ffn_dim: 4, position_dim: 4, dropout: 0}
    dmt: {kind: dmt, history: clicks, heads: 1, head_dim: 4, length: 5, ffn_dim: 4}
  autoint: {dim: 4, layers: 1, heads: 2, head_dim: 2, mlp: [4]}
  mmoe: {experts: 2, expert_hidden: [8], tower_hidden: [8]}
  adaf2m2: {mask_rates: [1, 1], adapter_hidden: [8], id_fields: [topic]}
  bias_hidden: [4]
  task_weights: {long_view: 0.5}
  serving_weights: {long_view: 3}
train: {validations_per_epoch: 2, weight_decay: 0.01}
sharding:
  item: {sharding: column_wise, column_width: 4}
  twin_keys: {sharding: row_wise}
  device: {sharding: data_parallel}
