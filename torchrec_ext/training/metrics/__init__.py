"""Metrics of predictions, their confidence intervals, and the baselines to compare with."""
