"""A whole config, and the checks that span its sections."""

from typing import Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from torchrec_ext.config.base import Named, Section
from torchrec_ext.config.data import DataConfig
from torchrec_ext.config.features import AggregateFeature
from torchrec_ext.config.model import ModelConfig
from torchrec_ext.config.sharding import TableConstraints
from torchrec_ext.config.train import TrainConfig
from torchrec_ext.models.interests.base import InterestConfig


class Sizes(Section):
    """Sizes that let ``plan`` work without the data.

    Attributes:
        rows: Table rows by feature. Hashed features know their own.
        history_lengths: Mean lengths by history, by default its ``max_length``.
    """

    rows: Named[PositiveInt] = {}
    history_lengths: Named[NonNegativeFloat] = {}
    candidates_per_request: float = Field(1.0, gt=0, allow_inf_nan=False)


class Config(Section):
    """Everything that a run depends on. ``sharding`` constrains the planner, by table name."""

    data: DataConfig
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    sharding: Named[TableConstraints] = {}
    sizes: Sizes | None = None

    @property
    def histories(self) -> list[str]:
        """The histories that the model reads."""
        used = {self.get_history_name(interest) for interest in self.model.interests.values()}
        return [name for name in self.data.histories if name in used]

    def get_history_name(self, interest: InterestConfig) -> str:
        """Returns the name of the history that an interest reads."""
        return interest.history or next(iter(self.data.histories))

    def get_task_weights(self, weights: dict[str, float]) -> list[float]:
        """Returns the weights in the order of the tasks, with 1 for any that is omitted."""
        return [weights.get(task, 1.0) for task in self.data.task_names]

    def list_item_aggregates(self) -> list[str]:
        """Returns the item features that change with the request's time."""
        features = self.data.features.item.items()
        return [name for name, spec in features if isinstance(spec, AggregateFeature)]

    @model_validator(mode="after")
    def _validate_negatives(self) -> Self:
        if self.data.implicit and self.train.negative_rate < 1:
            raise ValueError(
                "train.negative_rate applies to logged negatives; set data.implicit.negatives"
            )
        if self.train.in_batch_softmax and not (self.data.implicit and self.model.towers):
            raise ValueError("train.in_batch_softmax needs data.implicit and model.towers")
        if self.train.in_batch_softmax and (names := self.list_item_aggregates()):
            raise ValueError(
                f"train.in_batch_softmax can't use the item aggregates {names}: an in-batch "
                "negative has the value of another request's time. Set them to null."
            )
        return self

    @model_validator(mode="after")
    def _validate(self) -> Self:
        histories = list(self.data.histories)
        features = {name for _, name, _ in self.data.features.list_entries()}
        for name, interest in self.model.interests.items():
            key = f"model.interests.{name}"
            if not name.isidentifier() or name in features:
                raise ValueError(f"{key} needs a name that is an identifier and no feature's")
            if interest.history not in histories and (interest.history or len(histories) != 1):
                raise ValueError(f"{key}.history must be one of data.histories, {histories}")
            interest.check_features(self.data, key)
            cluster = self.data.histories[self.get_history_name(interest)].cluster
            if cluster and (length := getattr(interest, "length", 0)) > cluster.recent:
                raise ValueError(
                    f"{key}.length={length} exceeds its history's cluster.recent={cluster.recent}"
                )
        for key in ("task_weights", "serving_weights"):
            weights = getattr(self.model, key)
            if unknown := set(weights) - set(self.data.task_names):
                raise ValueError(f"model.{key} names {sorted(unknown)}, which are not tasks")
            if not any(self.get_task_weights(weights)):
                raise ValueError(f"model.{key} can't all be 0")
        if self.model.towers and (context := list(self.data.features.context)):
            raise ValueError(f"model.towers has no tower for the context features {context}")
        return self
