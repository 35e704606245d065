"""The first half of a ranker: from a batch to named field vectors."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from torchrec_ext.batch import TARGET, Batch, Schema, get_sequence_key
from torchrec_ext.config.run import Config
from torchrec_ext.models.interests.base import BuildContext
from torchrec_ext.models.tables import (
    build_pooled_collection,
    build_projections,
    build_sequence_collections,
    get_table_name,
    sort_by_width,
)
from torchrec_ext.modules.encoder import SequenceEncoder
from torchrec_ext.modules.search_layers import SearchLayer
from torchrec_ext.modules.sequence_layer import SequenceLayer
from torchrec_ext.modules.tables import get_local_shards, list_collections

_LOAD_BLOCK_ROWS = 2**14


class Fields(nn.Module):
    """Looks up the categorical features, and runs the interests over their histories.

    Attributes:
        dims: Each field's width. A number is a field of width 1.
    """

    def __init__(self, config: Config, schema: Schema, device: torch.device) -> None:
        super().__init__()
        self.schema, self.histories = schema, config.histories
        self.item_dims = {feature.name: feature.dim for feature in sort_by_width(schema.items)}
        self.product_fields = ids = config.model.get_product_fields(schema.user_id, schema.item_id)
        self.pooled = build_pooled_collection(schema.fields, device, ids) if schema.fields else None
        self.sequences = self._build_encoder(device) if schema.items else None
        self.interests = nn.ModuleList()
        self._interest_names = list(config.model.interests)
        for name, settings in config.model.interests.items():
            if self.sequences is None:
                raise ValueError(f"The interest {name!r} needs categorical item features.")
            backend, cross_dims = config.model.search_backend, self.sequences.cross_dims
            history = self.sequences.history_names[
                self.histories.index(config.get_history_name(settings))
            ]
            context = BuildContext(name, self.item_dims, cross_dims, history, backend)
            self.interests.append(self.sequences.attach_layer(name, settings.build(context)))
        self.dims = {
            **{feature.name: feature.dim for feature in schema.fields},
            **self.item_dims,
            **{name: interest.output_dim for name, interest in self.get_interests().items()},
            **{number.name: 1 for number in schema.numbers},
        }

    def get_interests(self) -> dict[str, SequenceLayer]:
        """The interests by their names in the config."""
        return dict(zip(self._interest_names, self.interests, strict=True))  # type: ignore[arg-type]

    def get_searches(self) -> dict[str, SearchLayer]:
        """Returns the interests that search their history, by name."""
        interests = self.get_interests().items()
        return {name: layer for name, layer in interests if isinstance(layer, SearchLayer)}

    @torch.no_grad()
    def load_vectors(self, vectors: Mapping[str, np.ndarray]) -> None:
        """Fills this rank's shards of the frozen tables, given each whole table by feature name."""
        if self.sequences is None or not vectors:
            return
        collections = list_collections(self.sequences.item_embeddings)
        weights = dict(entry for part in collections for entry in part.state_dict().items())
        for name, table in vectors.items():
            weight = weights[f"embeddings.{get_table_name(name)}.weight"]
            for shard, row, column in get_local_shards(weight):
                source = table[row : row + len(shard), column : column + shard.shape[1]]
                # A block at a time, because a shard on a GPU may exceed the host's free memory.
                for start in range(0, len(shard), _LOAD_BLOCK_ROWS):
                    block = slice(start, start + _LOAD_BLOCK_ROWS)
                    shard[block] = torch.tensor(source[block])

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Each field's ``[C, width]`` vectors."""
        # Started first, so that its exchange between ranks overlaps the sequences' work.
        pooled = None if self.pooled is None else self.pooled(batch.fields)
        numbers = enumerate(self.schema.numbers)
        fields = {number.name: batch.numbers[:, column, None] for column, number in numbers}
        if self.sequences is not None:
            cross = None if self.sequences.cross_embeddings is None else batch.cross
            keys = dict(zip(self.histories, self.sequences.history_names, strict=True))
            gaps = {key: batch.time_gaps[name] for name, key in keys.items()}
            sizes = {keys[name]: v for name, v in batch.cluster_sizes.items() if name in keys}
            extra_rows = {get_table_name(name): rows for name, rows in batch.extra_rows.items()}
            output = self.sequences(
                batch.items, cross, time_gaps=gaps, cluster_sizes=sizes, extra_rows=extra_rows
            )
            vectors = output.target.split(self.sequences.item_dims, dim=1)
            fields |= dict(zip(self.item_dims, vectors, strict=True)) | output.interests
        return fields if pooled is None else fields | pooled.to_dict()

    def _build_encoder(self, device: torch.device) -> SequenceEncoder:
        schema, histories = self.schema, self.histories
        cross = schema.cross if histories else ()
        return SequenceEncoder(
            build_sequence_collections(
                schema.items, [TARGET, *histories], device, self.product_fields
            ),
            {},
            build_sequence_collections(cross, histories, device) or None,
            target_features=[get_sequence_key(TARGET, feature.name) for feature in schema.items],
            multi_valued=[
                get_table_name(f.name) for f in (*schema.items, *cross) if f.multi_valued
            ],
            projections=build_projections(schema.items),
        )
