# MovieLens-1M as implicit feedback: every rating is a positive, and its value is never read.
extends: data.yaml
data:
  tasks: null
  # A user rates a movie once, so neither the model nor popularity ranks a rated one again.
  implicit: {negatives: 4, exclude_seen: true, max_scores: 4000000}
  features:
    user: {user_id: null, user_like_rate: null}
    item: {movie_id: {dim: 32}, item_like_rate: null}
    context: null
    outcome: {rating: null}
  histories:
    history: {max_length: 20}
model:
  interests:
    recent: {kind: recent, length: 20}
  mlp: {hidden: [128, 64]}
train:
  epochs: 1
  batch_size: 4096
  lr: 0.005
  table_lr: 0.1
