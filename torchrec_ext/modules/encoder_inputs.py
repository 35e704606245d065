"""From an encoder's arguments to validated IDs, grouped by request."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torchrec import KeyedJaggedTensor

from torchrec_ext.modules.feature_roles import FeatureRoles
from torchrec_ext.modules.features import FeatureReader, FeatureSet
from torchrec_ext.modules.ids import IdColumn, ItemIds
from torchrec_ext.modules.lookup import ExtraInputs
from torchrec_ext.modules.sequence_layer import check_cluster_sizes, check_time_gaps
from torchrec_ext.modules.variable_batch import (
    Regrouping,
    expand_features,
    get_inverse_indices,
    group_rows_by_history,
)
from torchrec_ext.ops import jagged
from torchrec_ext.ops.validation import is_exporting

# A number for each event of the only history, or of some histories by feature name.
type EventValues = Tensor | Mapping[str, Tensor] | None


class HistoryInputs(NamedTuple):
    """One history's item IDs, cross IDs, ``[R + 1]`` offsets, time gaps and cluster sizes."""

    items: ItemIds
    cross: ItemIds
    offsets: Tensor
    time_gaps: Tensor | None
    cluster_sizes: Tensor | None


class EncoderInputs(NamedTuple):
    """A batch of requests. ``regrouping`` is set if it came as flat rows."""

    targets: ItemIds
    candidate_offsets: Tensor
    histories: list[HistoryInputs]
    extra: ExtraInputs
    regrouping: Regrouping | None


class InputReader:
    """Reads the features that have ``roles``, and the ``other_keys`` that have none."""

    def __init__(self, roles: FeatureRoles, other_keys: Sequence[str], reader: FeatureReader):
        self.roles, self.feature_reader, self._other_keys = roles, reader, other_keys
        self._item_count = count = len(roles.item_tables)
        item_keys = [key for history in roles.histories for key in history.names[:count]]
        self._keys = list(dict.fromkeys([*roles.targets.names, *item_keys, *other_keys]))
        cross_keys = (key for history in roles.histories for key in history.names[count:])
        self._cross_keys = list(dict.fromkeys(cross_keys))

    def find_history(self, name: str | None, option: str) -> int:
        """The index of the history with the feature ``name``, which is optional if there is one."""
        histories = self.roles.histories
        if name is None and len(histories) == 1:
            return 0
        for index, history in enumerate(histories):
            if name in history.names:
                return index
        names = [history.names[0] for history in histories]
        raise ValueError(f"{option} must name one of the histories {names}; got {name!r}.")

    def read(
        self,
        batch: KeyedJaggedTensor,
        cross: KeyedJaggedTensor | None,
        time_gaps: EventValues = None,
        cluster_sizes: EventValues = None,
    ) -> EncoderInputs:
        """See `torchrec_ext.SequenceEncoder.forward`. Without ``cross``, its IDs are omitted."""
        roles, count = self.roles, self._item_count
        features, sets = self.feature_reader.read(batch, self._keys), roles.histories
        if cross is None:
            sets = [history.get_prefix(count) for history in sets]
        else:
            features |= self.feature_reader.read(cross, self._cross_keys)
        gaps = self._list_by_history("time_gaps", time_gaps)
        sizes = self._list_by_history("cluster_sizes", cluster_sizes)
        for index, history in enumerate(sets):
            event_count = features[history.reference].values.shape[0]
            check_time_gaps(f"time_gaps of {history.names[0]!r}", gaps[index], event_count)
            check_cluster_sizes(f"cluster_sizes of {history.names[0]!r}", sizes[index], event_count)

        inverse, regrouping = get_inverse_indices(batch) | get_inverse_indices(cross), None
        others = expand_features(features, inverse, self._other_keys)
        if inverse:
            regrouping = group_rows_by_history(features, inverse, sets, roles.targets)
            features = regrouping.features
            gaps, sizes = (_take_events(part, regrouping) for part in (gaps, sizes))

        candidates, histories = features[roles.targets.reference].lengths, []
        for history, *values in zip(sets, gaps, sizes, strict=True):
            columns, lengths = history.get_columns(features), features[history.reference].lengths
            if lengths.shape != candidates.shape:
                raise ValueError(
                    f"{history.reference!r} has {lengths.shape[0]} requests, but "
                    f"{roles.targets.reference!r} has {candidates.shape[0]}."
                )
            ids = ItemIds(columns[:count]), ItemIds(columns[count:])
            histories.append(HistoryInputs(*ids, jagged.to_offsets(lengths), *values))
        if is_exporting():
            histories = [_append_padding(history) for history in histories]
        columns = roles.targets.get_columns(features)
        target_only = zip(roles.target_only_tables, columns[count:], strict=True)
        extra = ExtraInputs({table.name: column for table, column in target_only}, others)
        targets = ItemIds(columns[:count])
        return EncoderInputs(targets, jagged.to_offsets(candidates), histories, extra, regrouping)

    def read_items(self, batch: KeyedJaggedTensor) -> ItemIds:
        """The items of ``batch``, under the target features or else those of a history."""
        sets: list[FeatureSet] = [self.roles.targets, *self.roles.histories]
        members = next((each for each in sets if each.names[0] in batch.keys()), sets[0])  # noqa: SIM118
        members = members.get_prefix(self._item_count)
        return ItemIds(members.get_columns(self.feature_reader.read(batch, members.names)))

    def _list_by_history(self, option: str, values: EventValues) -> list[Tensor | None]:
        result: list[Tensor | None] = [None] * len(self.roles.histories)
        if isinstance(values, Mapping):
            for name, tensor in values.items():
                result[self.find_history(name, f"A key of {option}")] = tensor
        elif values is not None:
            result[self.find_history(None, f"With several histories, a key of {option}")] = values
        return result


def _take_events(by_history: list[Tensor | None], regrouping: Regrouping) -> list[Tensor | None]:
    pairs = zip(by_history, regrouping.event_indices, strict=True)
    return [None if values is None else values[indices] for values, indices in pairs]


def _append_padding(history: HistoryInputs) -> HistoryInputs:
    """Adds two events after the last offset, because AOTInductor assumes no tensor is empty."""

    def pad_column(column: IdColumn) -> IdColumn:
        if column.offsets is None:
            return IdColumn(F.pad(column.values, (0, 2)))
        offsets = torch.cat(
            [column.offsets, column.offsets[-1] + column.offsets.new_tensor([1, 2])]
        )
        return IdColumn(F.pad(column.values, (0, 2)), offsets)

    items, cross, offsets, *values = history
    ids = (ItemIds([pad_column(column) for column in part.columns]) for part in (items, cross))
    padded = (None if part is None else torch.cat([part, part.new_ones(2)]) for part in values)
    return HistoryInputs(next(ids), next(ids), offsets, *padded)
