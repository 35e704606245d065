"""The base class of every config section, and the field types that sections share."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict


class Section(BaseModel):
    """Immutable settings that reject unknown keys. A text field accepts a number, as in YAML."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


def _drop_null_entries(entries: Any) -> Any:
    if isinstance(entries, dict):
        return {name: entry for name, entry in entries.items() if entry is not None}
    return {} if entries is None else entries


# Entries by name, so that an override can add one, or remove one by setting it to null.
type Named[T] = Annotated[dict[str, T], BeforeValidator(_drop_null_entries)]
type OneOrMore[T] = Annotated[
    tuple[T, ...],
    BeforeValidator(lambda value: (value,) if isinstance(value, str | dict) else value),
]


def expand_shorthand(key: str) -> BeforeValidator:
    """Returns a validator that reads a string as a section with only the setting ``key``."""
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)
