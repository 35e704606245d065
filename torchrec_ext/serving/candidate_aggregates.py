"""Aggregate features of candidates, from indexed events, an export's totals or given values."""

from functools import partial

import numpy as np

from torchrec_ext.data.aggregates import Grouping, compute_aggregates, compute_group_keys
from torchrec_ext.data.events import Column, Events
from torchrec_ext.data.parsing import raise_if_invalid, to_numbers
from torchrec_ext.data.reader import add_error_context
from torchrec_ext.errors import UserError
from torchrec_ext.serving.encoding import Encoding
from torchrec_ext.serving.entity_features import EntityFeatureStore
from torchrec_ext.serving.event_index import EventIndex
from torchrec_ext.serving.rows import Rows


def encode_aggregates(
    encoding: Encoding,
    rows: Rows,
    users: np.ndarray,
    candidates: Events,
    index: EventIndex,
    is_log: bool,
) -> dict[str, Column]:
    """Returns each aggregate's scaled values. One that ``rows`` has under its name is used as is.

    Args:
        is_log: See `Encoding.encode`.
    """
    features, entities, times = encoding.features, encoding.entities, candidates.times
    columns, leaking_names = {}, []
    for grouping, specs in encoding.aggregates.items():
        keys = compute_group_keys(grouping, users, candidates)
        count_before = partial(_count_events, entities, index, grouping, keys)
        # The totals include the rows' own labels, if the rows are in the training log.
        uses_totals = not grouping.per_user and not index.has_all_users
        is_leaking = uses_totals & (times <= entities.until) & (keys != 0)
        for name, values in compute_aggregates(specs, features.rates, times, count_before):
            is_computed: np.ndarray | bool = True
            if name in rows and encoding.accepts_override(name, is_log):
                with add_error_context(f"column {name!r}"):
                    given = to_numbers(rows[name])
                    raise_if_invalid(rows[name], given < 0, "is a negative count or rate")
                is_computed = np.isnan(given)
                values = np.where(is_computed, values, given)
            leaking_names += [name] if (is_leaking & is_computed).any() else []
            columns[name] = features.encoders[name].encode(values)
    if leaking_names:
        raise UserError(
            f"{entities.describe_time_conflict()}, so the export's totals include later events. "
            f"Pass a later time, give each candidate's {', '.join(map(repr, leaking_names))}, or "
            "run predict with --history."
        )
    return columns


def _count_events(
    entities: EntityFeatureStore,
    index: EventIndex,
    grouping: Grouping,
    keys: np.ndarray,
    times: np.ndarray,
) -> np.ndarray:
    if grouping.per_user:
        return index.get_counter(grouping).count_before(keys, times)
    totals = entities.totals[str(grouping.column)].look_up(keys)
    if not index.has_all_users:
        return totals
    # For a row after the training log, the totals replace that period of the index, which may be
    # incomplete. An earlier row uses only the index, because the totals include its future.
    count_before = partial(index.get_counter(grouping).count_before, keys)
    indexed_totals = count_before(np.full_like(times, entities.until + 1))
    return count_before(times) + (times > entities.until)[:, None] * (totals - indexed_totals)
