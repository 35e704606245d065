"""Sharding, plan files and checkpoints."""
