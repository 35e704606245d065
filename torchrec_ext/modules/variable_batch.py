"""Turns flat rows that were deduplicated with ``inverse_indices`` into requests."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor

from torchrec_ext.modules.features import Feature, FeatureSet
from torchrec_ext.ops import jagged


class Regrouping(NamedTuple):
    """A batch in which all rows with the same histories form one request.

    Attributes:
        features: The regrouped features. Those outside any sequence have a length per row.
        event_indices: For each history, its events' positions in the original values.
        candidate_indices: For each candidate in row order, its index among the regrouped ones.
    """

    features: dict[str, Feature]
    event_indices: list[Tensor]
    candidate_indices: Tensor


def get_inverse_indices(batch: KeyedJaggedTensor | None) -> dict[str, Tensor]:
    """By key, each row's index among that key's lengths. Empty unless ``batch`` is deduplicated."""
    if batch is None or (inverse := batch.inverse_indices_or_none()) is None:
        return {}
    return dict(zip(inverse[0], inverse[1].long(), strict=True))


def expand_features(
    features: Mapping[str, Feature], inverse: Mapping[str, Tensor], names: Iterable[str]
) -> dict[str, Feature]:
    """The features with these ``names``, with one length for each row."""
    return {
        name: _take(features[name], inverse[name])[0] if name in inverse else features[name]
        for name in names
    }


def group_rows_by_history(
    features: Mapping[str, Feature],
    inverse: Mapping[str, Tensor],
    histories: Sequence[FeatureSet],
    targets: FeatureSet,
) -> Regrouping:
    """Regroups the features of ``histories`` and ``targets``. It reads the device for sizes.

    A feature that ``inverse`` lacks is aligned with the reference feature of its set.
    """
    any_inverse = next(iter(inverse.values()))
    rows = torch.arange(len(any_inverse), device=any_inverse.device)

    def get_inverses(members: FeatureSet) -> dict[str, Tensor]:
        default = inverse.get(members.reference, rows)
        pairs = zip(members.names, members.multi_valued, strict=True)
        return {name: inverse.get(name, default) for name, is_bag in pairs if not is_bag}

    def take_rows(members: FeatureSet, selected_rows: Tensor) -> Tensor:
        item_indices = {}
        for name, indices in get_inverses(members).items():
            regrouped[name], item_indices[name] = _take(features[name], indices[selected_rows])
        items = item_indices[members.reference]
        for name in set(members.names) - set(item_indices):
            regrouped[name] = _take(features[name], items)[0]
        return items

    request_ids = torch.zeros_like(rows)
    for history in histories:
        for indices in get_inverses(history).values():
            request_ids = (request_ids << 32 | indices).unique(return_inverse=True)[1]
    order, row_offsets = request_ids.argsort(stable=True), jagged.to_offsets(request_ids.bincount())

    regrouped: dict[str, Feature] = {}
    event_indices = [take_rows(history, order[row_offsets[:-1]]) for history in histories]
    take_rows(targets, order)
    candidate_offsets = jagged.to_offsets(regrouped[targets.reference].lengths)
    for name in get_inverses(targets):
        values, lengths = regrouped[name]
        regrouped[name] = Feature(values, jagged.to_offsets(lengths)[row_offsets].diff())
    return Regrouping(regrouped, event_indices, jagged.take(candidate_offsets, order.argsort())[0])


def _take(feature: Feature, segments: Tensor) -> tuple[Feature, Tensor]:
    indices, offsets = jagged.take(jagged.to_offsets(feature.lengths), segments)
    return Feature(feature.values[indices], offsets.diff()), indices
