"""Writes a store: a scan of the log, then its order, its splits and its features."""
