"""Exports, and scoring raw requests with them."""
