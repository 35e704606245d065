# The user's labels reach the model 60 hours late, which lowers AUC a little and raises GAUC more.
# Features and a short BST that don't depend on those labels recover some of the AUC.
extends: best.yaml
data:
  features:
    user:
      user_click_rate: {delay: 216000}
      user_long_view_rate: {delay: 216000}
      is_live_streamer: {dim: 4, min_count: 200}
      is_video_author: {dim: 4, min_count: 200}
      friend_user_num_range: {dim: 4, min_count: 200}
      onehot_feat4: {dim: 4, min_count: 200}
      onehot_feat6: {dim: 4, min_count: 200}
      onehot_feat9: {dim: 4, min_count: 200}
      onehot_feat10: {dim: 4, min_count: 200}
      onehot_feat11: {dim: 4, min_count: 200}
      onehot_feat12: {dim: 4, min_count: 200}
      onehot_feat13: {dim: 4, min_count: 200}
    item:
      author_long_view_rate: {kind: mean, task: long_view, by: author_id}
      music_type: {dim: 4}
      video_type: {dim: 4}
    context:
      user_tab_click_rate: {delay: 216000}
      user_tab_long_view_rate: {delay: 216000}
      user_tag_click_rate: {delay: 216000}
      user_author_clicks: {delay: 216000}
      tab_rate: {kind: mean, task: is_click, by: tab}
      tag_rate: {kind: mean, task: is_click, by: tag}
    outcome: {is_click: null, long_view: null, play_time_ms: null}
model:
  interests:
    twin: null
    bst: {kind: bst, length: 10, heads: 4, dropout: 0.1}
  adaf2m2: null
