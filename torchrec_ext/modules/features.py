"""Reading and validating the features of a ``KeyedJaggedTensor``."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor

from torchrec_ext.modules.ids import IdColumn
from torchrec_ext.modules.tables import TableSpec
from torchrec_ext.ops import jagged
from torchrec_ext.ops.validation import assert_on_device, is_exporting

type OutOfRange = Literal["error", "zero"]


class Feature(NamedTuple):
    """The int64 values and lengths of one key."""

    values: Tensor
    lengths: Tensor


def check_size(actual: int, expected: int, describe: Callable[[], str]) -> None:
    """Raises ``ValueError(describe())`` unless two sizes are equal."""
    if is_exporting():
        # As a tensor, because equating the symbols would give one the other's lower bound of 2.
        assert_on_device(torch.scalar_tensor(actual - expected) == 0, "Input sizes don't match.")
    elif actual != expected:
        raise ValueError(describe())


def split_by_key(features: KeyedJaggedTensor) -> dict[str, Feature]:
    """Each key's values and lengths. TorchRec's own ``to_dict`` fails on an empty batch."""
    values = features.values().long().split(features.length_per_key())
    lengths = features.lengths().long().split(features.stride_per_key())
    return dict(zip(features.keys(), map(Feature, values, lengths), strict=True))


class FeatureReader:
    """Extracts features, and checks their IDs against every table that they index.

    A sharded lookup would silently read row 0 for an ID that is out of range.

    Args:
        out_of_range: "error" rejects such an ID. "zero" replaces it with -1, and counts it.
    """

    def __init__(self, tables: Iterable[TableSpec], out_of_range: OutOfRange) -> None:
        if out_of_range not in ("error", "zero"):
            raise ValueError(f"out_of_range must be 'error' or 'zero'; got {out_of_range!r}.")
        self.out_of_range = out_of_range
        self.out_of_range_count: Tensor | int = 0
        by_size = sorted(tables, key=lambda table: -table.row_count)
        self._row_counts = {
            feature: table.row_count
            for table in by_size
            for feature in table.features
            if not table.is_managed
        }

    def read(self, batch: KeyedJaggedTensor, names: Iterable[str]) -> dict[str, Feature]:
        """The features of ``batch`` with these ``names``."""
        if batch.values().is_floating_point() and batch.values().shape[0]:
            raise ValueError(f"IDs must be integers; got {batch.values().dtype} values.")
        if batch.weights_or_none() is not None:
            raise ValueError("Per-ID weights are not supported; pass features without weights.")
        available, features = split_by_key(batch), {}
        for name in names:
            if name not in available:
                raise ValueError(f"Feature {name!r} is missing. The batch has {list(available)}.")
            values, lengths = available[name]
            features[name] = Feature(self._check_range(name, values), lengths)
        return features

    def _check_range(self, name: str, ids: Tensor) -> Tensor:
        if (row_count := self._row_counts.get(name)) is None:
            return ids
        if self.out_of_range == "error" and jagged.is_host_readable(ids):
            for extreme in map(int, ids.aminmax() if len(ids) else ()):
                if not 0 <= extreme < row_count:
                    raise ValueError(
                        f"Feature {name!r} has ID {extreme}, but its table has {row_count} rows."
                    )
            return ids
        is_valid = ids.clamp(0, row_count - 1) == ids
        if self.out_of_range == "error":
            message = f"Feature {name!r} has an ID outside its table's {row_count} rows."
            assert_on_device(is_valid.all(), message)
            return ids
        if not is_exporting():
            self.out_of_range_count = (~is_valid).sum() + self.out_of_range_count
        return ids.where(is_valid, -1)


@dataclass(frozen=True)
class FeatureSet:
    """The features, one per table, that together describe a history or the candidates.

    Attributes:
        multi_valued: Whether each has a bag of IDs per item, and so one length per item.
    """

    names: tuple[str, ...]
    multi_valued: tuple[bool, ...]

    @property
    def reference(self) -> str:
        """The first single-valued feature, whose lengths count the items of each request."""
        return self.names[self.multi_valued.index(False)]

    def get_prefix(self, count: int) -> "FeatureSet":
        """The first ``count`` features."""
        return FeatureSet(self.names[:count], self.multi_valued[:count])

    def get_columns(self, features: Mapping[str, Feature]) -> list[IdColumn]:
        """Checks that the features describe the same items, and returns their IDs."""
        reference, columns = features[self.reference], []
        for name, is_bag in zip(self.names, self.multi_valued, strict=True):
            values, lengths = features[name]
            if is_bag:
                _check_bag_count(name, lengths.shape[0], reference.values.shape[0])
            if not is_bag and name != self.reference:
                message = (
                    f"Feature {name!r} doesn't have the same lengths as {self.reference!r}. If it "
                    "has a bag of IDs per event or candidate, list its table in `multi_valued`."
                )
                for actual, expected in zip(features[name], reference, strict=True):
                    check_size(actual.shape[0], expected.shape[0], message.__str__)
                assert_on_device((lengths == reference.lengths).all(), message)
            columns.append(IdColumn(values, jagged.to_offsets(lengths) if is_bag else None))
        return columns


def _check_bag_count(name: str, bag_count: int, item_count: int) -> None:
    check_size(
        bag_count,
        item_count,
        lambda: (
            f"Multi-valued feature {name!r} needs one length for each of its {item_count} "
            f"events or candidates; got {bag_count}."
        ),
    )
