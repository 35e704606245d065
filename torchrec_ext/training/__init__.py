"""The training loop, its metrics and the run directory."""
