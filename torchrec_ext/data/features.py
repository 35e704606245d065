"""The fitted features: everything that training and serving need to encode raw values."""

import json
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import cast

import numpy as np
import pyarrow as pa

from torchrec_ext.artifacts import read_versioned_json, write_atomically
from torchrec_ext.batch import Categorical, Numeric, Schema, Side
from torchrec_ext.config.data import DataConfig
from torchrec_ext.config.features import (
    CategoricalFeature,
    ColumnFeature,
    Feature,
    NumericFeature,
    RecencyFeature,
)
from torchrec_ext.data import parsing
from torchrec_ext.data.encoders import FIRST_ID, Buckets, Categories, Scaler
from torchrec_ext.data.events import Column
from torchrec_ext.data.inputs import list_features
from torchrec_ext.data.timestamps import SECOND, TimestampParser
from torchrec_ext.data.vectors import Vectors
from torchrec_ext.ops.time_gaps import TIME_GAP_BUCKETS

type Encoder = Categories | Buckets | Scaler | Vectors

# The versions differ in the canonical text that the encoders expect.
VERSION = parsing.VERSION
NEIGHBOURS, BIAS_TARGET = "bias_neighbours", "bias_target"

_ENCODER_TYPES = {kind.__name__: kind for kind in (Categories, Buckets, Scaler, Vectors)}


@dataclass(frozen=True)
class Features:
    """Vocabularies, scalers and label rates from a training split. It needs no store.

    Attributes:
        encoders: One for each feature except recency, which has nothing to fit.
        rates: Each task's fraction of positive training rows, which smooths aggregate means.
        version: The version of `parsing.to_text` that the features were fitted with.
        key_normalizations: For each column that groups an aggregate, its `parsing.normalize` mode.
    """

    config: DataConfig
    time_parser: TimestampParser
    encoders: dict[str, Encoder]
    rates: dict[str, float]
    version: int = VERSION
    key_normalizations: dict[str, parsing.Normalization] = field(default_factory=dict)

    def encode(self, name: str, values: pa.Array) -> Column:
        """Encodes raw values for a feature that is read from a column."""
        spec, encoder = self._specs[name], self.encoders[name]
        if isinstance(encoder, Categories | Vectors):
            return encoder.encode(parsing.extract_group(spec, values, self.version))
        if is_time_feature(self.config, name, cast(Feature, spec)):
            return encoder.encode(self.time_parser.parse(values) / SECOND)
        return encoder.encode(self.parse_numbers(name, values))

    def parse_numbers(self, name: str, values: pa.Array) -> np.ndarray:
        """Returns a numeric feature's unscaled values."""
        spec = cast(NumericFeature, self._specs[name])
        return parsing.to_numbers(parsing.extract_group(spec, values, self.version), spec.decimal)

    def encode_keys(self, column: str, values: pa.Array) -> Column:
        """Returns the fingerprints of raw values of a column that groups an aggregate."""
        normalization = self.key_normalizations.get(column, "none")
        return Column(parsing.to_keys(values, self.version, normalization))

    def build_schema(
        self, histories: dict[str, float], candidates_per_request: float = 1.0
    ) -> Schema:
        """Returns the schema of batches, given the mean lengths of histories and requests."""
        config = self.config
        id_features = {side: self.find_id_feature(side) for side in ("user", "item")}
        tables: dict[str, list[Categorical]] = {
            side: [] for side in ("user", "item", "context", "outcome", "bias")
        }
        numbers = []
        for side, name, spec in list_features(config):
            encoder = self.encoders.get(name)
            model_side = cast(Side, side if side in id_features else "context")
            dim = getattr(spec, "dim", None) or config.features.dim
            if isinstance(encoder, Scaler):
                numbers.append(Numeric(name, model_side, not isinstance(spec, NumericFeature)))
            elif isinstance(encoder, Categories):
                bags = encoder.separator is not None, encoder.ids_per_value
                tables[side].append(Categorical(name, encoder.rows, dim, model_side, *bags))
            elif isinstance(encoder, Vectors):
                table = Categorical(
                    name, encoder.rows, dim, "item", vector_length=encoder.table_width
                )
                tables[side].append(table)
            else:
                row_count = encoder.rows if encoder else FIRST_ID + TIME_GAP_BUCKETS
                tables[side].append(Categorical(name, row_count, dim, model_side))
        return Schema(
            fields=(*tables["user"], *tables["context"]),
            items=tuple(sorted(tables["item"], key=lambda item: item.name != id_features["item"])),
            cross=tuple(tables["outcome"]),
            bias=(*tables["bias"], *self._list_neighbour_tables(tables["item"])),
            numbers=tuple(numbers),
            histories=histories,
            tasks=config.task_names,
            user_id=id_features["user"],
            item_id=id_features["item"],
            candidates_per_request=candidates_per_request,
        )

    def get_recency_features(self) -> set[str]:
        """Returns the names of the outcomes that are computed from time gaps."""
        outcomes = self.config.features.outcome
        return {name for name, spec in outcomes.items() if isinstance(spec, RecencyFeature)}

    def find_id_feature(self, side: str) -> str | None:
        """Returns the name of the feature that is the user's or the item's ID, if any."""
        for name, spec in getattr(self.config.features, side).items():
            is_whole = isinstance(spec, CategoricalFeature) and not (spec.extract or spec.separator)
            if is_whole and (spec.column or name) == getattr(self.config, side):
                return name
        return None

    def save(self, directory: Path) -> None:
        """Writes a new directory of JSON and Arrow files."""
        with write_atomically(directory, overwrite=False) as temporary_path:
            temporary_path.mkdir()
            encoders = {}
            for index, (name, encoder) in enumerate(sorted(self.encoders.items())):
                state = {entry.name: getattr(encoder, entry.name) for entry in fields(encoder)}
                state.pop("version", None)
                if (vocabulary := state.pop("vocabulary", None)) is not None:
                    write_values(temporary_path / f"{index}.arrow", vocabulary)
                    state["vocabulary"] = True
                encoders[name] = {"kind": type(encoder).__name__, **state}
            document = {
                "version": self.version,
                "clock": self.time_parser.format,
                "rates": self.rates,
                "encoders": encoders,
                "key_normalizations": dict(sorted(self.key_normalizations.items())),
            }
            (temporary_path / "features.json").write_text(json.dumps(document))

    @classmethod
    def load(cls, directory: Path, config: DataConfig) -> "Features":
        """Reads what `save` wrote for ``config``. It executes no code."""
        document = read_versioned_json(directory / "features.json", range(1, VERSION + 1))
        version, encoders = document["version"], {}
        for index, (name, state) in enumerate(document["encoders"].items()):
            encoder_type = _ENCODER_TYPES[state.pop("kind")]
            if encoder_type is Categories:
                state["version"] = version
            if state.get("vocabulary"):
                state["vocabulary"] = read_values(directory / f"{index}.arrow")
                if encoder_type is Categories and "normalization" not in state:
                    state["normalization"] = parsing.choose_normalization(state["vocabulary"])
            encoders[name] = encoder_type(**state)
        time_parser = TimestampParser(document["clock"], config.time_zone)
        rates = {task: document["rates"][task] for task in config.task_names}
        key_normalizations = document.get("key_normalizations", {})
        return cls(config, time_parser, encoders, rates, version, key_normalizations)

    @cached_property
    def _specs(self) -> dict[str, ColumnFeature]:
        entries = list_features(self.config)
        return {name: spec for _, name, spec in entries if isinstance(spec, ColumnFeature)}

    def _list_neighbour_tables(self, items: list[Categorical]) -> list[Categorical]:
        bias = self.config.bias
        if not bias or not bias.neighbours:
            return []
        item = next(item for item in items if item.name == bias.neighbours.feature)
        bag_size = item.ids_per_value
        target = Categorical(BIAS_TARGET, item.rows, bias.dim, "item", item.multi_valued, bag_size)
        bag_size *= bias.neighbours.count
        neighbours = Categorical(NEIGHBOURS, item.rows, bias.dim, "context", True, bag_size)
        return [target, neighbours] if bias.neighbours.target else [neighbours]


def is_time_feature(config: DataConfig, name: str, spec: Feature) -> bool:
    """Returns whether the feature, if the log provides it, is the request's time in seconds."""
    is_number = isinstance(spec, NumericFeature) and spec.extract is None
    return is_number and (getattr(spec, "column", None) or name) == config.time


def write_values(path: Path, values: pa.Array) -> None:
    """Writes one array as an Arrow file."""
    batch = pa.record_batch({"value": values})
    with pa.ipc.new_file(str(path), batch.schema) as writer:
        writer.write(batch)


def read_values(path: Path, *, memory_map: bool = False) -> pa.Array:
    """Reads the array that `write_values` wrote. A mapped file must not change while in use."""
    with (pa.memory_map if memory_map else pa.OSFile)(str(path)) as file:
        return pa.ipc.open_file(file).get_batch(0).column(0)
