"""``evaluate --input`` and ``compare``: metrics on raw rows that no model was trained on."""
