# TWIN for one epoch, as an end-to-end check.
extends: twin.yaml
train:
  epochs: 1
  validations_per_epoch: 2
