# A two-tower retrieval model, with an AdaF²M² adapter in each tower.
extends: twin.yaml
model:
  interests: null
  towers: true
  adaf2m2: true
