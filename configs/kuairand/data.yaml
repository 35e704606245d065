# KuaiRand-Pure. Training runs to 2 May 2022, validation to 5 May, and the test is the rest.
data:
  dataset: kuairand-pure
  events: log_standard_*.csv
  users: user_features_*.csv
  items: video_features_basic_*.csv
  user: user_id
  item: video_id
  time: time_ms
  tasks:
    is_click: is_click
  split: {by: time, column: date, validation_from: 20220503, test_from: 20220506}
  features:
    dim: 16
    user:
      user_id: {min_count: 5}
      user_active_degree: {}
      follow_user_num_range: {}
      register_days_range: {}
      user_events: {kind: count}
      user_click_rate: {kind: mean, task: is_click}
      active_days_7: {kind: active_days, days: 7}
      active_days_30: {kind: active_days, days: 30}
    item:
      video_id: {min_count: 5}
      author_id: {min_count: 5}
      tag: {separator: ","}
      video_duration: {kind: numeric, buckets: 32}
      item_events: {kind: count}
      item_click_rate: {kind: mean, task: is_click}
    context:
      tab: {}
      user_tab_click_rate: {kind: mean, task: is_click, by: [user, tab]}
      user_tag_click_rate: {kind: mean, task: is_click, by: [user, tag]}
    outcome:
      is_click: {dim: 8}
      long_view: {dim: 8}
      play_time_ms: {kind: numeric, dim: 8}
      recency: {kind: recency, dim: 8}
  histories:
    history: {}
