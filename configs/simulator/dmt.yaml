# Three behaviours, three tasks, and a bias network over how each row was displayed.
extends: data.yaml
data:
  tasks:
    like: like
    share: share
  features:
    item:
      item_id: {dim: 4}
      author_id: {dim: 4}
      style: {}
      music: {}
      promotion: {}
    outcome:
      click: null
      recency: null
  histories:
    history: null
    clicks: {where: click, max_length: 150}
    likes: {where: like, max_length: 10}
    shares: {where: share, max_length: 10}
  bias:
    position: position
    page: page
    neighbours: {feature: category}
model:
  interests:
    clicks: {kind: dmt, history: clicks, length: 150, head_dim: 16, ffn_dim: 64}
    likes: {kind: dmt, history: likes, length: 10, ffn_dim: 64}
    shares: {kind: dmt, history: shares, length: 10, ffn_dim: 64}
  mmoe: {expert_hidden: [64, 32]}
train:
  epochs: 3
  batch_size: 512
  lr: 0.002
  table_lr: 1.0  # Attention distinguishes topics only once their embeddings have grown.
