"""Generates the features, model and training settings for a profiled dataset."""

import math
import re
from typing import Any, Literal

from torchrec_ext.config.data import DataConfig
from torchrec_ext.config_generator.columns import LOW_CARDINALITY, ColumnProfile
from torchrec_ext.config_generator.profile import DatasetProfile
from torchrec_ext.data.events import Level
from torchrec_ext.data.reader import find_column
from torchrec_ext.errors import UserError

type ModelName = Literal["twin", "bst", "dmt", "autoint"]
type NumberEncoding = Literal["buckets", "zscore", "minmax", "log", "log_squared"]
Settings = dict[str, Any]

_MIN_COUNT, _BUCKET_COUNT = 5, 32
# A larger vocabulary is expensive to prepare, export and serve.
_MAX_VOCABULARY_SIZE, _MAX_HASH_SIZE = 5_000_000, 2**26
# A log column with fewer rows than this per value identifies sessions or similar groups.
_MIN_ROWS_PER_ID = 20
# The geometric mean of the rows per user and per item, below which the product mostly fits noise.
_MIN_PRODUCT_ROWS_PER_ID = 20
_MAX_GROUP_COLUMNS, _MAX_GROUP_COUNT, _MAX_BEHAVIOR_HISTORIES = 3, 1000, 3
_HISTORY_LENGTHS = 50, 100, 200, 500, 1000, 2000, 5000, 10_000
_RESERVED_NAMES = "history", "target", "twin", "twin_keys", "recent", "bst"


class ConfigBuilder:
    """Generates every setting except the files and their roles, which ``data`` has.

    Attributes:
        settings: The generated settings, nested as in a config.
        comments: The statistics behind a setting, by its keys.
        omitted_columns: A line for each column that is not a feature, with the reason.
    """

    def __init__(
        self,
        data: DataConfig,
        dataset: DatasetProfile,
        model: ModelName,
        adaf2m2: bool,
        numbers: NumberEncoding = "buckets",
    ) -> None:
        self.data, self.dataset, self._numbers = data, dataset, numbers
        self.comments: dict[tuple[str, ...], str] = {}
        self.omitted_columns: list[str] = []
        self._names = set(_RESERVED_NAMES)
        self._features: Settings = {"dim": 16 if model == "autoint" else 8}
        self._id_dim = 16 if dataset.row_count < 5e6 else 32 if dataset.row_count < 5e7 else 64
        if dataset.is_table and model == "autoint":
            self._id_dim = self._features["dim"]

        if data.user and dataset.users:
            self._add_column("user", data.user, dataset.users)
        if data.item and dataset.items:
            self._add_column("item", data.item, dataset.items)
        self._add_side_table("user")
        self._add_side_table("item")
        if dataset.is_table:
            self._add_table_columns()
        else:
            self._add_log_columns(has_history=model != "autoint")
            self._add_aggregates()
        histories, model_settings = self._choose_model(model)
        if dataset.histories:
            histories = self._use_lists(histories["history"], model_settings)
        if dataset.users and dataset.items:
            model_settings["product"] = {"l2": _choose_product_penalty(dataset)}
        # The adapter reads IDs and counts, of which a plain table has none.
        masking = {"k": 1} if data.user or data.item else {"k": 1, "adapter": False}
        self.settings = {
            "data": {"features": self._features, **({"histories": histories} if histories else {})},
            "model": model_settings | ({"adaf2m2": masking} if adaf2m2 else {}),
            "train": _choose_training(dataset),
        }

    def _add_side_table(self, side: Level) -> None:
        data = self.data
        for column, profile in self.dataset.columns.get(side, {}).items():
            if column in (data.user, data.item, data.time):
                profile = ColumnProfile(None, "named like the log's user, item or time")
            self._add_column(side, column, profile)

    def _add_log_columns(self, has_history: bool) -> None:
        profiles = self.dataset.columns["event"]
        # Each outcome widens every event of every history.
        outcome_dim = 8 if len(profiles) - len(self.dataset.context) <= 6 else 4
        for column, profile in profiles.items():
            if column in self.dataset.context:
                self._add_column("context", column, profile)
                continue
            if column in (self.dataset.request, self.data.weight):
                continue
            if (
                profile.kind == "ids"
                and profile.cardinality * _MIN_ROWS_PER_ID > self.dataset.row_count
            ):
                profile = ColumnProfile(None, "IDs that rarely recur")
            elif profile.kind and not has_history:
                profile = ColumnProfile(None, "an outcome, and AutoInt reads no history")
            self._add_column("outcome", column, profile, outcome_dim)
        if has_history:
            self._add_feature("outcome", "recency", {"kind": "recency", "dim": outcome_dim})

    def _add_table_columns(self) -> None:
        dataset = self.dataset
        listed = {column for history in dataset.histories for column in history.settings["lists"]}
        for column, profile in dataset.columns["event"].items():
            if find_column(column, dataset.columns.get("item", {})) and column in listed:
                continue
            if column not in (*listed, *dataset.context):
                profile = ColumnProfile(None, "not named with --context")
            self._add_column("item" if column in listed else "context", column, profile)
        for history in dataset.histories:
            for column, profile in history.outcomes.items():
                self._add_column("outcome", column, profile)
        if dataset.histories:
            self._add_feature("outcome", "recency", {"kind": "recency"})
        if len(self._features) == 1:
            raise UserError("\n  ".join(["No column can be a feature:", *self.omitted_columns]))

    def _use_lists(self, template: Settings, model_settings: Settings) -> Settings:
        """Returns the histories of list columns, and gives each the log history's interests."""
        histories, interests = {}, {}
        for profile in self.dataset.histories:
            name = self._reserve_name(profile.id_list)
            histories[name] = template | profile.settings
            self.comments["data", "histories", name] = f"up to {profile.max_length:,} events"
            self.comments["data", "histories", name, "order"] = profile.order_evidence
            for interest in model_settings["interests"].values():
                if interest.get("history", "history") == "history":
                    key = self._reserve_name(f"{interest['kind']}_{name}")
                    interests[key] = interest | {"history": name}
        model_settings["interests"] = interests
        return histories

    def _add_column(
        self, side: str, column: str, profile: ColumnProfile, dim: int | None = None
    ) -> None:
        if profile.kind == "vectors" and side != "item":
            profile = ColumnProfile(None, "vectors, which only the table of --items may have")
        if profile.kind is None:
            table = f"{side}s" if side in ("user", "item") else "events"
            self.omitted_columns.append(f"{column} ({table}): {profile.description}")
            return
        settings = dict(profile.settings)
        if profile.kind == "numbers" and side == "context" and self._numbers != "buckets":
            settings |= {"kind": "numeric", "scale": self._numbers}
        elif profile.kind == "numbers":
            settings |= {"kind": "numeric", "buckets": _BUCKET_COUNT}
        elif profile.cardinality > _MAX_VOCABULARY_SIZE:
            settings["hash"] = min(
                2 ** math.ceil(math.log2(2 * profile.cardinality)), _MAX_HASH_SIZE
            )
        elif profile.cardinality > LOW_CARDINALITY or profile.kind == "ids":
            settings["min_count"] = _MIN_COUNT
        dim = dim or (self._id_dim if profile.kind in ("ids", "vectors") else self._features["dim"])
        if dim != self._features["dim"]:
            settings["dim"] = dim
        name = self._add_feature(side, column, settings)
        if name != column:
            self._features[side][name] = {"column": column, **settings}
        self.comments["data", "features", side, name] = profile.description

    def _add_aggregates(self) -> None:
        tasks, profiles = list(self.data.tasks), self.dataset.columns
        for side in "user", "item":
            self._add_feature(side, f"{side}_events", {"kind": "count"})
            for task in tasks:
                self._add_feature(side, f"{side}_{task}_rate", {"kind": "mean", "task": task})
        for days in (days for days in (7, 30) if self.dataset.day_count > days / 3):
            self._add_feature("user", f"active_days_{days}", {"kind": "active_days", "days": days})

        # `by` prefers the log's column of a name, which would give a row its own outcome.
        roles = self.data.user, self.data.item, self.data.time
        log_columns = [*profiles["event"], *filter(None, roles)]
        attributes = {
            name: profile
            for name, profile in profiles.get("item", {}).items()
            if not find_column(name, log_columns)
        }
        for columns in (
            attributes,
            {column: profiles["event"][column] for column in self.dataset.context},
        ):
            for column in _choose_group_columns(columns):
                suffix = f"{tasks[0]}_rate" if tasks else "events"
                spec = {"kind": "mean", "task": tasks[0]} if tasks else {"kind": "count"}
                by = {"by": ["user", column]}
                self._add_feature("context", f"user_{column}_{suffix}", spec | by)

    def _choose_model(self, model: ModelName) -> tuple[Settings, Settings]:
        """Returns the histories and the ``model`` section."""
        # The most active users have several times the mean number of events.
        list_lengths = (history.max_length for history in self.dataset.histories)
        target_length = max(list_lengths, default=3 * self.dataset.events_per_user)
        length = next((n for n in _HISTORY_LENGTHS if n >= target_length), _HISTORY_LENGTHS[-1])
        is_large = self.dataset.row_count >= 500_000
        hidden = [256, 128] if is_large else [128, 64]
        if model == "autoint":
            return {}, {"autoint": {"layers": 2, "head_dim": 32 if is_large else 16, "mlp": hidden}}
        if model == "twin":
            interests = {
                "twin": {"kind": "twin", "top_k": min(100, length // 2)},
                "recent": {"kind": "recent", "length": min(50, length // 5)},
            }
            model_settings = {"interests": interests, "mlp": {"hidden": hidden}}
            return {"history": {"max_length": length}}, model_settings
        histories: Settings = {"history": {"max_length": 50}}
        if model == "bst":
            bst = {"kind": "bst", "length": 50, "heads": 4}
            mlp = {"hidden": hidden, "activation": "leaky_relu"}
            return histories, {"interests": {"bst": bst}, "mlp": mlp}
        for name, task in list(self.data.tasks.items())[:_MAX_BEHAVIOR_HISTORIES]:
            where = task.model_dump(mode="json", exclude_none=True)
            histories[self._reserve_name(f"with_{name}")] = {"max_length": 20, "where": where}
        interests = {
            name: {"kind": "dmt", "history": name, "length": history["max_length"]}
            for name, history in histories.items()
        }
        return histories, {"interests": interests, "mmoe": {"expert_hidden": hidden}}

    def _add_feature(self, side: str, base_name: str, settings: Settings) -> str:
        name = self._reserve_name(base_name)
        self._features.setdefault(side, {})[name] = settings
        return name

    def _reserve_name(self, base_name: str) -> str:
        """Returns a unique name that is valid for a feature, a history and an interest."""
        sanitized = "".join(char if f"a{char}".isidentifier() else "_" for char in base_name)
        stem = re.sub("_+", "_", sanitized).strip("_")
        if not stem.isidentifier() or f"{stem}_".startswith("bias_"):
            stem = f"column_{stem}".rstrip("_")
        name, suffix = stem, 1
        while name in self._names:
            name = f"{stem}_{(suffix := suffix + 1)}"
        self._names.add(name)
        return name


def _choose_group_columns(profiles: dict[str, ColumnProfile]) -> list[str]:
    """Returns the columns of highest cardinality by which to group a user's label rate."""
    columns = [
        column
        for column, profile in profiles.items()
        if profile.kind not in (None, "numbers", "vectors")
        and profile.cardinality <= _MAX_GROUP_COUNT
        and column not in ("user", "item")  # `by` gives these two words another meaning.
    ]
    return sorted(columns, key=lambda column: -profiles[column].cardinality)[:_MAX_GROUP_COLUMNS]


def _choose_product_penalty(dataset: DatasetProfile) -> float:
    """Returns a penalty that grows with the largest singular value of the labels' noise.

    That is about ``1 / sqrt(rows per user) + 1 / sqrt(rows per item)``. The constants were chosen
    on validation rows of simulated logs and of MovieLens.
    """
    sides = dataset.users, dataset.items
    noise = sum(math.sqrt(side.cardinality / dataset.row_count) for side in sides if side)
    return round(min(max(0.75 * noise**1.5, 0.01), 0.15), 3)


def _choose_table_lr(dataset: DatasetProfile) -> float:
    """Returns the high rate that the product needs, unless the log is too sparse to learn it.

    On a sparse log, that rate only overfits the IDs and the user's latest outcomes.
    """
    if not (dataset.users and dataset.items):
        return 0.4
    id_count = math.sqrt(dataset.users.cardinality * dataset.items.cardinality)
    return 0.4 if dataset.row_count >= _MIN_PRODUCT_ROWS_PER_ID * id_count else 0.05


def _choose_training(dataset: DatasetProfile) -> Settings:
    """Returns a few hundred steps per epoch, and a length that early stopping decides.

    ID tables overfit some logs within two epochs, and need several on others before they help.
    """
    row_count = dataset.row_count * (1 - 2 * dataset.holdout_fraction)
    is_small, is_large = row_count < 30_000, row_count >= 5e6
    return {
        "epochs": 30 if is_small else 4 if is_large else 12,
        "batch_size": min(max(2 ** round(math.log2(row_count / 300)), 128), 4096),
        "lr": 0.003,
        "table_lr": _choose_table_lr(dataset),
        "schedule": "inverse",
        "validations_per_epoch": 2 if is_small else 4,
        "patience": 4 if is_large else 6,
    }
