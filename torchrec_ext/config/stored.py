"""Keeps the meaning of a stored config when a later release adds a setting.

A run or an export stores its config with every default written out, so a setting that the file
lacks did not exist yet. It takes its value from `LEGACY_VALUES`. A user's config takes the default.
"""

from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import BaseModel

# For each added setting whose default changes results, the value that gives the earlier behavior.
LEGACY_VALUES: dict[str, Any] = {
    "model.product": None,
    "train.center_bias": False,
}

_MANIFEST_NAMES = "run.json", "export.json"


def is_stored_config(path: Path) -> bool:
    """Returns whether ``path`` is the config in a run's or an export's directory."""
    return path.name == "config.yaml" and any(path.with_name(n).exists() for n in _MANIFEST_NAMES)


def add_legacy_values(settings: Any) -> Any:
    """Adds the `LEGACY_VALUES` that a stored config's ``settings`` lack, and returns them."""
    for key, value in LEGACY_VALUES.items():
        *parents, name = key.split(".")
        section = reduce(lambda s, p: s.get(p) if isinstance(s, dict) else None, parents, settings)
        if isinstance(section, dict):
            section.setdefault(name, value)
    return settings


def inherit_added_settings[T: BaseModel](config: T, stored: T) -> T:
    """Returns ``config`` with ``stored``'s value for each key of `LEGACY_VALUES` that it omits.

    The config that started a run can then resume it after an upgrade.
    """
    for key in LEGACY_VALUES:
        config = _inherit_setting(config, stored, *key.split("."))
    return config


def _inherit_setting(section: Any, stored: Any, name: str, *subkeys: str) -> Any:
    if section is None or stored is None or (not subkeys and name in section.model_fields_set):
        return section
    value = getattr(stored, name)
    if subkeys:
        value = _inherit_setting(getattr(section, name), value, *subkeys)
    return section.model_copy(update={name: value})
