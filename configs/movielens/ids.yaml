# An MLP that relies on IDs: no rates and no history. Counts remain as AdaF²M²'s state signals.
extends: data.yaml
data:
  # The times before which the log has 80% and 90% of its ratings.
  split: {by: time, validation_from: 975768738, test_from: 978133414}
  features:
    user: {user_like_rate: null}
    item: {item_like_rate: null}
    context: null
    outcome: null
  histories: null
model:
  product: null
train:
  epochs: 2
  batch_size: 4096
  lr: 0.005
  table_lr: 0.1
