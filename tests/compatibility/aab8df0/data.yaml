# A simulated log, with every kind of feature.
data:
  root: .
  events: events.csv
  users: users.csv
  items: {path: items.csv, key: id, separator: ";"}
  user: user
  item: item
  time: time
  request: request
  keep: {column: source, not_one_of: [bot]}
  tasks:
    click: click
    long_view: {column: seconds, at_least: 30}
  split: {validation: 0.15, test: 0.15}
  features:
    dim: 4
    user:
      user: {}
      city: {}
      age: {kind: numeric, buckets: 3}
      click_rate: {kind: mean, task: click}
      active_days: {kind: active_days, days: 3}
    item:
      item: {min_count: 6, dim: 8}
      topic: {}
      brand: {hash: 16}
      tags: {separator: "|"}
      year: {column: title, extract: '\((\d{4})\)$'}
      price: {kind: numeric, scale: log}
      view_count: {kind: count}
      topic_rate: {kind: mean, task: long_view, by: topic}
    context:
      device: {}
      battery: {kind: numeric, scale: minmax}
      zoom: {}
      topic_clicks: {kind: sum, task: click, by: [user, topic]}
    outcome:
      click: {}
      seconds: {kind: numeric, boundaries: [10, 30]}
      recency: {kind: recency}
  histories:
    all: {max_length: 30}
    clicks: {where: click, within: 259200}
train: {epochs: 2, batch_size: 64, lr: 0.01, device: cpu, keep_checkpoints: 1}
