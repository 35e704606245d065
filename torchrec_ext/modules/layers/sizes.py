"""Validation of layer sizes."""


def check_positive(**sizes: float | None) -> None:
    """Raises a `ValueError` that names any size that is neither None nor positive."""
    for name, size in sizes.items():
        if size is not None and not size > 0:
            raise ValueError(f"{name} must be positive, not {size}.")
