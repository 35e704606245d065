# TWIN at the paper's widths, with a billion videos. `sizes` lets it be planned without any data:
#   torchrec-ext plan configs/large/twin.yaml --world-size 64 --device cuda --out plan.json
data:
  events: events/*.parquet
  items: videos.parquet
  user: user_id
  item: video_id
  time: timestamp
  tasks:
    click: click
  features:
    dim: 8
    user:
      user_id: {hash: 500000000, dim: 64}
    item:
      video_id: {hash: 1000000000, dim: 64}
      author_id: {hash: 100000000, dim: 64}
      topic: {}
    outcome:
      click: {}
      watch_time: {kind: numeric, buckets: 32}
      recency: {kind: recency}
  histories:
    history: {max_length: 10000}
model:
  interests:
    twin: {kind: twin, head_dim: 16}
    recent: {kind: recent, head_dim: 16}
  mlp: {hidden: [1024, 512, 256]}
train:
  batch_size: 32768
  table_optimizer: rowwise_adagrad
sizes:
  rows: {topic: 10000, click: 4}
  candidates_per_request: 8
