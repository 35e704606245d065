"""The ``data.features`` section: the settings of each kind of feature."""

from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    FiniteFloat,
    NonNegativeFloat,
    PositiveInt,
    model_validator,
)

from torchrec_ext.config.base import Named, OneOrMore, Section
from torchrec_ext.config.conditions import DecimalSeparator

MAX_EMBEDDING_DIM = 2**14
SIDES = ("user", "item", "context", "outcome")

# FBGEMM requires a multiple of 4.
EmbeddingDim = Annotated[int, Field(gt=0, le=MAX_EMBEDDING_DIM, multiple_of=4)]


class ColumnFeature(Section):
    """A feature that is read from a column.

    Attributes:
        column: By default, the feature's name.
        extract: A regular expression whose one group is the part of the value to use.
    """

    column: str | None = None
    extract: str | None = None
    dim: EmbeddingDim | None = None


class CategoricalFeature(ColumnFeature):
    """IDs or categories. A ``separator`` or a Parquet list makes the feature multi-valued.

    Attributes:
        min_count: Values in fewer training rows than this are unknown.
        hash: The number of table rows to hash into, instead of using a vocabulary.
    """

    kind: Literal["categorical"] = "categorical"
    separator: str | None = Field(None, min_length=1)
    min_count: PositiveInt = 1
    hash: int | None = Field(None, gt=2, lt=2**31)


class NumericFeature(ColumnFeature):
    """A scaled number, or a category if it is an outcome or has ``buckets`` or ``boundaries``.

    Attributes:
        scale: ``log`` is a z-score of ``log1p``, and ``log_squared`` one of AutoInt's transform.
        buckets: The maximum number of buckets, whose boundaries are training quantiles.
        boundaries: The lowest value of each bucket but the first.
        decimal: The decimal separator of text values.
    """

    kind: Literal["numeric"] = "numeric"
    scale: Literal["zscore", "minmax", "log", "log_squared"] = "zscore"
    buckets: int | None = Field(None, ge=2, le=2**20)
    boundaries: tuple[FiniteFloat, ...] | None = None
    decimal: DecimalSeparator = "."


class VectorFeature(ColumnFeature):
    """Pretrained item vectors: a frozen table, whose rows a learned layer projects to ``dim``.

    Attributes:
        length: The number of elements of each vector. By default, the data determines it.
    """

    kind: Literal["vector"] = "vector"
    length: int | None = Field(None, gt=0, le=MAX_EMBEDDING_DIM)


class RecencyFeature(Section):
    """The log2 bucket of the time from a past event to the request."""

    kind: Literal["recency"] = "recency"
    dim: EmbeddingDim | None = None


class AggregateFeature(Section):
    """The count of strictly earlier events, or the sum or mean of a task's label over them.

    Attributes:
        by: What those events share with the row: ``user``, ``item`` or a column, or ``user`` and
            one of the others. By default, the section that the feature is in.
        smoothing: The weight of the training rate in a mean, as a number of events.
        delay: Only events more than this many seconds before the request count.
    """

    kind: Literal["count", "sum", "mean"]
    task: str | None = None
    by: OneOrMore[str] = ()
    smoothing: FiniteFloat = Field(10.0, gt=0)
    delay: NonNegativeFloat = Field(0.0, le=3e9)


class ActiveDaysFeature(Section):
    """The number of days with an earlier event of the user, among the last ``days`` UTC days."""

    kind: Literal["active_days"] = "active_days"
    days: int = Field(7, gt=0, le=36_500)


def _set_default_kind(spec: Any) -> Any:
    return {"kind": "categorical"} | spec if isinstance(spec, dict) else spec


Feature = Annotated[
    CategoricalFeature
    | NumericFeature
    | VectorFeature
    | RecencyFeature
    | AggregateFeature
    | ActiveDaysFeature,
    Field(discriminator="kind"),
    BeforeValidator(_set_default_kind),
]


class FeatureSections(Section):
    """Features by what they describe. Outcomes are visible in histories only."""

    dim: EmbeddingDim = 16
    user: Named[Feature] = {}
    item: Named[Feature] = {}
    context: Named[Feature] = {}
    outcome: Named[Feature] = {}

    def list_entries(self) -> list[tuple[str, str, Feature]]:
        """Returns the side, name and settings of every feature."""
        return [(side, name, spec) for side in SIDES for name, spec in getattr(self, side).items()]

    @model_validator(mode="after")
    def _validate(self) -> Self:
        name_counts = Counter(name for _, name, _ in self.list_entries())
        for side, name, spec in self.list_entries():
            if name_counts[name] > 1:
                raise ValueError(f"two features are named {name!r}; rename one and set its column")
            if not name or "." in name or "__" in name or name.startswith("bias_"):
                raise ValueError(
                    f"the feature name {name!r} is empty, contains '.' or '__', or starts with "
                    "'bias_'; rename it and set its column"
                )
            if side not in (allowed := _get_allowed_sides(spec)):
                raise ValueError(f"the feature {name!r} belongs under {' or '.join(allowed)}")
            # An export holds only the final totals of items and columns, not their past values.
            if (
                isinstance(spec, AggregateFeature)
                and spec.delay
                and "user" not in (spec.by or [side])
            ):
                raise ValueError(f"{name}.delay applies only to aggregates of the user's events")
            if isinstance(spec, AggregateFeature) and len(set(spec.by) - {"user"}) > 1:
                raise ValueError(f"{name}.by takes at most one column besides user")
        return self


def is_discrete(spec: ColumnFeature) -> bool:
    """Returns whether the settings make the feature a category or a bucket."""
    if isinstance(spec, NumericFeature):
        return bool(spec.buckets) or spec.boundaries is not None
    return isinstance(spec, CategoricalFeature)


def _get_allowed_sides(spec: Feature) -> tuple[str, ...]:
    if isinstance(spec, RecencyFeature):
        return ("outcome",)
    if isinstance(spec, VectorFeature):
        return ("item",)
    if isinstance(spec, ActiveDaysFeature):
        return ("user",)
    if not isinstance(spec, AggregateFeature):
        return SIDES
    if not spec.by:
        return ("user", "item")
    if "user" not in spec.by:
        return ("user", "item", "context")
    # An aggregate of both sides would make one tower of a retrieval model depend on the other.
    return ("user",) if len(spec.by) == 1 else ("context",)
