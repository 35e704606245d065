import numpy as np
import pytest
from pydantic import ValidationError

from tests.data.logs import load_examples, log_rows, make_config
from torchrec_ext.data.prepare import prepare


def test_delayed_aggregate_excludes_recent_events(tmp_path):
    # Each of the 3 users has an event every 3 hours.
    features = {"user": {"now": {"kind": "count"}, "late": {"kind": "count", "delay": 6 * 3600}}}
    store = prepare(make_config(tmp_path, log_rows(), features=features, histories={}))
    examples = load_examples(store)
    for name, excluded_count in ("now", 0), ("late", 2):
        counts = np.maximum(np.arange(40) // 3 - excluded_count, 0)
        expected = store.features.encoders[name].encode(counts).values
        assert [example[name] for example in examples] == pytest.approx(expected)


def test_delay_is_rejected_for_aggregates_over_all_users(tmp_path):
    with pytest.raises(ValidationError, match=r"views\.delay applies only"):
        make_config(tmp_path, features={"item": {"views": {"kind": "count", "delay": 60}}})
