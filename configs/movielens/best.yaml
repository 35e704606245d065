# TWIN with more running rates, and a fourth epoch under stronger regularization.
extends: twin.yaml
data:
  features:
    item:
      item_fair_rate: {kind: mean, task: fair}
    context:
      user_genres_events: {kind: count, by: [user, genres]}
      user_genres_love_rate: {kind: mean, task: love, by: [user, genres]}
    outcome:
      rating: {dim: 16}
model:
  mlp: {dropout: 0.25}
  product: {l2: 0.07}
train:
  epochs: 4
  weight_decay: 0.3
