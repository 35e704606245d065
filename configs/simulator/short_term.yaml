# A baseline of the TWIN paper: the last 50 events alone.
extends: twin.yaml
model:
  interests:
    twin: null
