# An MLP that relies on IDs: no rates and no history. Counts remain as AdaF²M²'s state signals.
extends: data.yaml
data:
  features:
    user: {user_id: {min_count: 1}, user_click_rate: null}
    item: {video_id: {min_count: 1}, author_id: {min_count: 1}, item_click_rate: null}
    context: {user_tab_click_rate: null, user_tag_click_rate: null}
    outcome: null
  histories: null
model:
  product: null
train:
  epochs: 2
  lr: 0.003
  validations_per_epoch: 2
