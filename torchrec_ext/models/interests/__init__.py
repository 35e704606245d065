"""Models that encode a history. Each file here adds values of ``model.interests.NAME.kind``."""

import importlib
import pkgutil

from torchrec_ext.models.interests.base import InterestConfig


def find_interest_configs() -> list[type[InterestConfig]]:
    """Returns each subclass of `InterestConfig` in this package that declares a ``kind``."""
    modules = [
        importlib.import_module(f"{__name__}.{entry.name}")
        for entry in pkgutil.iter_modules(__path__)
    ]
    return [
        value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, type)
        and value.__module__ == module.__name__
        and issubclass(value, InterestConfig)
        and "kind" in value.model_fields
    ]
