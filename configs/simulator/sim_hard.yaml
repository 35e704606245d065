# A baseline of the TWIN paper: the latest events of the target's category.
extends: short_term.yaml
model:
  interests:
    sim: {kind: sim_hard, category: category}
