"""The ``data.implicit`` section, for a log in which every row is a positive."""

from pydantic import Field, PositiveInt

from torchrec_ext.config.base import Section

IMPLICIT_TASK = "interaction"


class ImplicitConfig(Section):
    """How negatives are sampled, and how the catalogue is ranked in evaluation.

    Attributes:
        negatives: The number of items that are sampled for each row.
        cutoffs: The values of ``k`` in Recall@k and NDCG@k.
        exclude_seen: Whether those metrics remove the user's earlier items from the ranking.
        max_scores: The limit on the candidates that the model scores for them, in each split.
    """

    negatives: int = Field(4, ge=1, le=1024)
    cutoffs: tuple[PositiveInt, ...] = Field((10, 50), min_length=1)
    exclude_seen: bool = False
    max_scores: int = Field(2_000_000, ge=10_000)
