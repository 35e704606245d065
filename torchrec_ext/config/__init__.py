"""Typed settings, read from YAML."""
