"""Models that map field vectors to logits. Each file here defines a key of ``model``."""
