"""The predicates of ``data.tasks``, ``data.keep`` and a history's ``where``."""

from typing import Annotated, Literal

from pydantic import FiniteFloat

from torchrec_ext.config.base import Section, expand_shorthand

DecimalSeparator = Literal[".", ","]
Scalar = bool | int | float | str | None


class Condition(Section):
    """A predicate on one column of the log. With no other field, the column must be boolean."""

    column: str
    at_least: FiniteFloat | None = None
    at_most: FiniteFloat | None = None
    one_of: tuple[Scalar, ...] | None = None
    not_one_of: tuple[Scalar, ...] | None = None
    decimal: DecimalSeparator = "."


ConditionField = Annotated[Condition, expand_shorthand("column")]
