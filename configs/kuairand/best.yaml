# TWIN with AdaF²M², a second task and more running signals. Rare IDs overfit, so they are dropped.
extends: twin.yaml
data:
  tasks:
    long_view: long_view
  features:
    dim: 8
    user:
      user_id: null
      user_long_view_rate: {kind: mean, task: long_view}
      fans_user_num_range: {dim: 4}
      onehot_feat0: {dim: 4}
      onehot_feat1: {dim: 4}
      onehot_feat2: {dim: 4}
    item:
      video_id: {min_count: 30}
      author_id: null
      item_long_view_rate: {kind: mean, task: long_view}
      author_click_rate: {kind: mean, task: is_click, by: author_id}
      upload_type: {dim: 4}
    context:
      hourmin: {kind: numeric, buckets: 12, dim: 4}
      user_tab_events: {kind: count, by: [user, tab]}
      user_tab_long_view_rate: {kind: mean, task: long_view, by: [user, tab]}
      user_tag_events: {kind: count, by: [user, tag]}
      user_author_events: {kind: count, by: [user, author_id]}
      user_author_clicks: {kind: sum, task: is_click, by: [user, author_id]}
      user_item_events: {kind: count, by: [user, item]}
    outcome:
      past_tab: {column: tab, dim: 8}
model:
  mlp: {dropout: 0.2}
  adaf2m2: true
train:
  epochs: 3
