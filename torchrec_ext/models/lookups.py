"""How many IDs a ranker looks up in each table, which the planner balances over the ranks."""

from torchrec_ext.batch import Schema
from torchrec_ext.config.run import Config
from torchrec_ext.models.interests.base import Workload
from torchrec_ext.models.tables import get_table_name


def count_lookups_per_candidate(
    config: Config, schema: Schema, batch_size: int
) -> dict[str, float]:
    """Returns the mean IDs per candidate by table name, for ``batch_size`` candidates on a rank.

    Sequence lookups are deduplicated, so none exceeds its table's rows. Below that, the count
    assumes no repeats.
    """
    negative_count = config.data.implicit.negatives if config.data.implicit else 0
    request_size = schema.candidates_per_request * (1 + negative_count)
    events = {name: schema.histories[name] / request_size for name in config.histories}
    item_rows = max(
        (f.rows for f in schema.items if not (f.multi_valued or f.vector_length)), default=0
    )
    counts = {f.name: f.ids_per_value for f in (*schema.fields, *schema.bias)}
    items = 1.0
    for name, interest in config.model.interests.items():
        history = config.get_history_name(interest)
        workload = Workload(events[history], item_rows / batch_size, request_size)
        estimate = interest.estimate_lookups(name, workload)
        items += estimate.items
        counts |= estimate.own_tables
    for features, count in (schema.items, items), (schema.cross, sum(events.values())):
        counts |= {f.name: min(count * f.ids_per_value, f.rows / batch_size) for f in features}
    return {get_table_name(name): count for name, count in counts.items()}
