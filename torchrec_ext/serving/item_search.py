"""Exact top-k search over the item vectors of a two-tower model."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch

from torchrec_ext.data.dictionary import Dictionary
from torchrec_ext.data.encoders import Categories
from torchrec_ext.errors import UserError
from torchrec_ext.modules.layers.mmoe import serving_score
from torchrec_ext.serving.encoding import Encoding


class MissingItemListError(UserError):
    """An export can score candidates, but has no items to retrieve."""


def list_item_ids(encoding: Encoding) -> pa.Array:
    """Returns the canonical text of the items of the log and the item table."""
    if len(ids := encoding.entities.ids["item"][1:]):
        return ids
    # Exports of release 0.1.0 list the items only if they have attributes.
    encoder = encoding.features.encoders.get(encoding.features.find_id_feature("item") or "")
    if isinstance(encoder, Categories) and encoder.vocabulary:
        return encoder.vocabulary
    raise MissingItemListError(
        "The export doesn't list its items. Export the run again to retrieve from it."
    )


class ItemVectorIndex:
    """Distinct item IDs and their ``[items, tasks, dim]`` vectors. It is thread-safe.

    Args:
        serving_weights: The tasks' weights in the combined score.
    """

    def __init__(
        self,
        ids: pa.Array,
        vectors: np.ndarray,
        serving_weights: Sequence[float],
        device: torch.device,
    ) -> None:
        self._ids, self._dictionary, self._serving_weights = ids, Dictionary(), serving_weights
        self._dictionary.add(ids)
        self._vectors = torch.from_numpy(vectors).transpose(0, 1).contiguous().to(device)

    def search(
        self, user_vectors: np.ndarray, k: int, excluded_ids: pa.Array
    ) -> tuple[list[str], np.ndarray, np.ndarray]:
        """Returns at most ``k`` IDs, their ``[k, tasks]`` scores and their combined scores."""
        device, codes = self._vectors.device, self._dictionary.find(excluded_ids)
        excluded = torch.from_numpy(np.unique(codes[codes > 0]) - 1).to(device)
        logits = (self._vectors @ torch.from_numpy(user_vectors).to(device)[..., None])[..., 0].T
        # In float32, the probabilities of all logits above 17 would tie at 1.
        if logits.shape[1] == 1:
            sort_keys = logits[:, 0]
        else:
            sort_keys = serving_score(logits.double(), self._serving_weights)
        sort_keys = sort_keys.index_fill(0, excluded.long(), -torch.inf)
        indices = sort_keys.topk(min(k, len(sort_keys) - len(excluded))).indices
        logits = logits[indices]
        combined = serving_score(logits, self._serving_weights)
        item_ids = self._ids.take(indices.cpu().numpy()).to_pylist()
        return item_ids, logits.sigmoid().cpu().numpy(), combined.cpu().numpy()
