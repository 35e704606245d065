"""A schema from the config alone, for checking and planning a model without its data."""

import pyarrow as pa

from torchrec_ext.batch import Schema
from torchrec_ext.config.features import (
    CategoricalFeature,
    Feature,
    NumericFeature,
    RecencyFeature,
    VectorFeature,
)
from torchrec_ext.config.run import Config, Sizes
from torchrec_ext.data.encoders import Buckets, Categories, Scaler
from torchrec_ext.data.features import Encoder, Features
from torchrec_ext.data.inputs import list_features
from torchrec_ext.data.timestamps import TimestampParser
from torchrec_ext.data.vectors import Vectors

# Replaces a size that only the data determines.
_PLACEHOLDER_ROWS = 16


def build_declared_schema(config: Config) -> Schema:
    """Returns the schema with the sizes in ``config.sizes``, and small ones elsewhere."""
    sizes = config.sizes or Sizes()
    encoders = {
        name: _build_placeholder_encoder(side, spec, sizes.rows.get(name, _PLACEHOLDER_ROWS))
        for side, name, spec in list_features(config.data)
        if not isinstance(spec, RecencyFeature)
    }
    lengths = {
        name: sizes.history_lengths.get(name, history.max_length)
        for name, history in config.data.histories.items()
    }
    features = Features(config.data, TimestampParser("seconds"), encoders, {})
    return features.build_schema(lengths, sizes.candidates_per_request)


def _build_placeholder_encoder(side: str, spec: Feature, rows: int) -> Encoder:
    if isinstance(spec, CategoricalFeature):
        return Categories(spec.hash or rows, spec.separator, 1.0)
    if isinstance(spec, VectorFeature):
        return Vectors(rows, [0.0] * (spec.length or _PLACEHOLDER_ROWS), 1.0, pa.array([]))
    if isinstance(spec, NumericFeature) and (spec.buckets or spec.boundaries or side == "outcome"):
        return Buckets(list(spec.boundaries or range((spec.buckets or _PLACEHOLDER_ROWS) - 1)))
    return Scaler(log=False, shift=0, spread=1, mean=0)
