"""``init``: generates a config from an event log. It doesn't import PyTorch."""
