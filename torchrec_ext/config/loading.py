"""Reading and writing configs: YAML files that may extend others, and ``KEY=VALUE`` overrides."""

import difflib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from torchrec_ext.config.base import Section
from torchrec_ext.config.run import Config
from torchrec_ext.config.stored import add_legacy_values, is_stored_config
from torchrec_ext.config.yaml_format import MAX_BYTES, MAX_DEPTH, format_yaml, parse_yaml
from torchrec_ext.errors import UserError

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_PATH_KEYS = "data.root", "data.cache"
_MAX_EXTENDS_DEPTH = 32
_MAX_REPORTED_ERRORS = 20


def load_config(path: Path, overrides: Iterable[str] = ()) -> Config:
    """Reads a config. Paths in a file are relative to it, and those in overrides to the cwd."""
    settings = _read_settings(_locate_config(path), ())
    return parse_config(apply_overrides(settings, overrides), path)


def apply_overrides(settings: dict[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    """Returns ``settings`` with each ``KEY=VALUE`` override merged in."""
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise UserError(f"An override is KEY=VALUE, such as train.epochs=2, not {override!r}.")
        if key.count(".") >= MAX_DEPTH:
            raise UserError(f"The key of an override exceeds the limit of {MAX_DEPTH} levels.")
        value: Any
        if key in _PATH_KEYS and text != "null":
            value = str(Path(text).expanduser().absolute())
        else:
            value = parse_yaml(text, f"The override of {key}")
        for part in reversed(key.split(".")):
            value = {part: value}
        settings = _merge_settings(settings, value)
    return settings


def parse_config(settings: Any, source: Path) -> Config:
    """Validates settings. The error names each invalid one."""
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        details = error.errors()[:_MAX_REPORTED_ERRORS]
        lines = [f"  {_describe_error(detail, settings)}" for detail in details]
        if omitted_count := error.error_count() - len(details):
            lines.append(f"  and {omitted_count:,} more errors")
        raise UserError("\n".join([f"The config {source} can't be used:", *lines])) from None


def dump_config(config: Config) -> str:
    """Returns YAML that `load_config` reads as the same config, with every default explicit."""
    return format_yaml(config.model_dump(mode="json"))


def find_differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    """Yields the dotted keys at which two dumped configs differ."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from find_differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif old != new:
        yield key


def _locate_config(path: Path) -> Path:
    # The shipped configs are inside an installed package, and next to it in a checkout.
    roots = (
        [_PACKAGE_DIRECTORY, _PACKAGE_DIRECTORY.parent] if path.parts[:1] == ("configs",) else []
    )
    candidates = [path, *(root / path for root in roots)]
    return next((candidate for candidate in candidates if candidate.is_file()), path)


def _read_settings(path: Path, descendants: tuple[Path, ...]) -> dict[str, Any]:
    """Reads a file, merged over the file that it extends. ``descendants`` extend this one."""
    path = path.resolve()
    if path in descendants:
        raise UserError(f"The config {path} extends itself.")
    if len(descendants) > _MAX_EXTENDS_DEPTH:
        raise UserError(
            f"The config {descendants[0]} exceeds the limit of {_MAX_EXTENDS_DEPTH} levels of "
            "`extends`."
        )
    try:
        with path.open("rb") as file:
            settings = parse_yaml(file.read(MAX_BYTES + 1), path)
    except OSError as error:
        raise UserError(f"Can't read the config {path}: {error.strerror}.") from None
    if not isinstance(settings, dict):
        raise UserError(f"The config {path} must map sections such as `data` to their settings.")
    if is_stored_config(path):
        add_legacy_values(settings)
    for section, name in (key.split(".") for key in _PATH_KEYS):
        entries = settings.get(section)
        if isinstance(entries, dict) and isinstance(entries.get(name), str | int | float):
            entries[name] = str(path.parent / Path(str(entries[name])).expanduser())
    if (parent := settings.pop("extends", None)) is None:
        return settings
    if not isinstance(parent, str) or "\0" in parent:
        raise UserError(f"The config {path}: `extends` must be the path of one file.")
    return _merge_settings(_read_settings(path.parent / parent, (*descendants, path)), settings)


def _merge_settings(base: Any, update: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(update, dict)):
        return update
    if "kind" in base and update.get("kind", base["kind"]) != base["kind"]:
        return update  # The settings of one kind don't apply to another.
    return base | {key: _merge_settings(base.get(key), value) for key, value in update.items()}


def _describe_error(detail: Any, settings: Any) -> str:
    keys = []
    for index, part in enumerate(detail["loc"]):
        # Pydantic's locations also hold the names of union members, which users never wrote.
        is_key = isinstance(settings, dict) and part in settings
        if is_key or (isinstance(settings, list) and isinstance(part, int)):
            keys.append(str(part))
            settings = settings[part]
        elif detail["type"] in ("missing", "extra_forbidden") and index == len(detail["loc"]) - 1:
            keys.append(str(part))
    message = detail["msg"].removeprefix("Value error, ")
    if detail["type"] == "extra_forbidden":
        known_keys = set(_list_field_names(Section)) - {keys[-1]}
        matches = difflib.get_close_matches(keys[-1], known_keys, n=1)
        message = "unknown key" + "".join(f". Did you mean {name}?" for name in matches)
    return f"{'.'.join(keys)}: {message}" if keys else message


def _list_field_names(section: type[Section]) -> Iterator[str]:
    yield from section.model_fields
    for subclass in section.__subclasses__():
        yield from _list_field_names(subclass)
