"""Single rows from a bag collection in which most columns belong to other features.

A bag collection's output has a row for each bag and columns for every feature. With a bag for each
event, the other features' columns would be mostly padding: 93% of a DLRM with 26 tables.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchrec import EmbeddingBagCollection

from torchrec_ext import _torchrec_compat as compat
from torchrec_ext.modules.collection_call import CollectionCall, EncoderFeatures
from torchrec_ext.modules.features import Feature
from torchrec_ext.modules.tables import CollectionSpec, is_sharded


class WideCollectionCall(CollectionCall):
    """Gives each key only as many bags as it needs, where FBGEMM supports that."""

    def _call_collection(
        self,
        collection: Any,
        ids: Sequence[Tensor],
        given: Mapping[str, Feature],
        empty_ids: Tensor,
    ) -> Callable[[], dict[str, Tensor]]:
        if is_sharded(collection) and compat.supports_variable_batch(collection):
            return self._call_with_variable_batch(collection, ids, given, empty_ids)
        if not isinstance(collection, EmbeddingBagCollection):
            return super()._call_collection(collection, ids, given, empty_ids)

        # No optimizer is fused into an unsharded table, so it may be called twice.
        values = {}
        if given:
            values = super()._call_collection(
                collection, [empty_ids] * len(ids), given, empty_ids
            )()
        for channel, channel_ids in zip(self.channels, ids, strict=True):
            offsets = torch.arange(channel_ids.shape[0] + 1, device=channel_ids.device)
            for table in channel.tables:
                rows = collection.embedding_bags[table.name](channel_ids, offsets)
                values[table.features[channel.keys[0]]] = rows
        return lambda: values

    def _call_with_variable_batch(
        self,
        collection: Any,
        ids: Sequence[Tensor],
        given: Mapping[str, Feature],
        empty_ids: Tensor,
    ) -> Callable[[], dict[str, Tensor]]:
        features = dict.fromkeys(self.keys, Feature(empty_ids, empty_ids)) | dict(given)
        for channel, values in zip(self.channels, ids, strict=True):
            features[channel.keys[0]] = Feature(values, torch.ones_like(values))
        # TorchRec's mean pooling mixes up the keys' inverse indices, so all keys get the same ones.
        # Each needs that many bags, and at least one.
        row_count = max([1, *(len(feature.lengths) for feature in given.values())])
        lengths = [
            F.pad(f.lengths, (0, max(row_count - len(f.lengths), 0))) for f in features.values()
        ]
        rows = torch.arange(row_count, device=empty_ids.device)
        output = collection(
            EncoderFeatures(
                self.keys,
                torch.cat([feature.values for feature in features.values()]),
                lengths=torch.cat(lengths),
                stride_per_key_per_rank=[[len(part)] for part in lengths],
                length_per_key=[len(feature.values) for feature in features.values()],
                inverse_indices=(self.keys, rows.repeat(len(self.keys), 1)),
            )
        )

        def get_values() -> dict[str, Tensor]:
            names = {t.features[c.keys[0]] for c in self.channels for t in c.tables}
            values = compat.wait_for_unexpanded_bags(collection, output, names)
            return (output.wait().to_dict() if given else {}) | values

        return get_values


def build_collection_call(
    spec: CollectionSpec, sequence_features: Mapping[str, frozenset[str]], allows_missing: bool
) -> CollectionCall:
    """A `WideCollectionCall` if over half of a bag collection's columns would be padding."""
    call = CollectionCall(spec, sequence_features, allows_missing)
    other_width = sum(table.width for table, _ in call.other_outputs.values())
    total_width = sum(table.width * len(table.features) for table in spec.tables)
    if call.is_pooled and not call.is_managed and 2 * other_width > total_width:
        return WideCollectionCall(spec, sequence_features, allows_missing)
    return call
