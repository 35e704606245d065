# A simulated short-video log, whose long-term interests the last 50 events don't reveal.
data:
  dataset: simulator
  events: events.parquet
  users: users.parquet
  items: items.parquet
  user: user_id
  item: item_id
  time: timestamp
  request: request_id
  tasks:
    click: click
  features:
    dim: 8
    user:
      user_id: {}
      age_group: {}
      region: {}
      user_events: {kind: count}
      user_clicks: {kind: sum, task: click}
      active_days_7: {kind: active_days, days: 7}
      active_days_30: {kind: active_days, days: 30}
    item:
      item_id: {}
      topic: {dim: 16}
      category: {}
      item_events: {kind: count}
      item_clicks: {kind: sum, task: click}
    outcome:
      click: {}
      watch_time: {kind: numeric}
      recency: {kind: recency}
  histories:
    history: {}
model:
  product: null  # Only the interests relate a user to an item, so that they can be compared.
