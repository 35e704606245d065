# Impressions, clicks and long views, with a task for each of the last two.
extends: twin.yaml
data:
  tasks:
    long_view: long_view
  histories:
    history: {max_length: 50, within: 604800}
    clicks: {where: is_click, max_length: 10}
    long_views: {where: long_view, max_length: 10}
model:
  interests:
    twin: null
    recent: null
    impressions: {kind: dmt, history: history, length: 50}
    clicks: {kind: dmt, history: clicks, length: 10}
    long_views: {kind: dmt, history: long_views, length: 10}
  mmoe: {expert_hidden: [128, 64]}
