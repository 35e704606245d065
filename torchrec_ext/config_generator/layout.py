"""Formats settings as YAML with comments, one feature or model part per line."""

from collections.abc import Iterator, Mapping
from typing import Any

from torchrec_ext.config.yaml_format import format_yaml

Comments = Mapping[tuple[str, ...], str]


def format_settings(settings: Mapping[str, Any], comments: Comments) -> str:
    """Returns YAML for ``settings``, with each comment after the entry that has its keys."""
    return "".join(f"{line}\n" for line in _format_lines(settings, comments, ()))


def format_comment(text: str) -> str:
    """Returns a one-line comment, with unprintable characters escaped."""
    return "# " + "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _format_lines(
    settings: Mapping[str, Any], comments: Comments, parent_keys: tuple[str, ...]
) -> Iterator[str]:
    for key, value in settings.items():
        keys = (*parent_keys, key)
        is_block = isinstance(value, dict) and value and (not parent_keys or _is_nested(value))
        line = f"{'  ' * len(parent_keys)}{format_yaml(key, inline=True)}:"
        line += "" if is_block else f" {format_yaml(value, inline=True)}"
        yield f"{line}  {format_comment(comments[keys])}" if keys in comments else line
        if is_block:
            yield from _format_lines(value, comments, keys)


def _is_nested(settings: Mapping[str, Any]) -> bool:
    return any(isinstance(value, dict) for value in settings.values())
