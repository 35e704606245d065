# A baseline of the TWIN paper: a search by the inner product of embeddings.
extends: short_term.yaml
model:
  interests:
    sim: {kind: sim_soft}
