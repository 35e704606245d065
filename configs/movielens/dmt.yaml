# Three behaviours, distinguished by the rating. Narrow Transformers keep four epochs cheap.
extends: best.yaml
data:
  histories:
    history: {max_length: 20}
    loved: {where: {column: rating, at_least: 5}, max_length: 20}
    disliked: {where: {column: rating, at_most: 2}, max_length: 10}
model:
  interests:
    twin: null
    recent: null
    rated: {kind: dmt, history: history, length: 20, heads: 2, head_dim: 16, ffn_dim: 16}
    loved: {kind: dmt, history: loved, length: 20, heads: 2, head_dim: 16, ffn_dim: 16}
    disliked: {kind: dmt, history: disliked, length: 10, heads: 2, head_dim: 16, ffn_dim: 16}
  mmoe: {experts: 2, expert_hidden: [128, 64], dropout: 0.2}
