from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
from numpy.testing import assert_allclose

from tests.serving.served import write_rows
from torchrec_ext import Scorer
from torchrec_ext.config.run import Config
from torchrec_ext.data.prepare import prepare
from torchrec_ext.errors import UserError
from torchrec_ext.models.ranker import Ranker
from torchrec_ext.serving.export_files import write_export
from torchrec_ext.serving.item_search import ItemVectorIndex, list_item_ids

TIME = 2 * 10**9
# Consecutive IDs, which float64 would merge.
ITEMS = [str(2**64 - 1 - index) for index in range(20)]


def export_untrained_towers(directory, scale=1.0, **item_feature):
    """Two tasks, and items that have no attributes."""
    log = [
        {"user": n % 7, "item": ITEMS[n % 20], "time": n, "click": n % 2, "buy": int(n % 3 == 0)}
        for n in range(200)
    ]
    data = {
        **{"root": directory, "events": write_rows(directory / "events.csv", log).name},
        **{"user": "user", "item": "item", "time": "time"},
        "tasks": {"click": "click", "buy": "buy"},
        "features": {"user": {"user": {}}, "item": {"item": item_feature}},
    }
    config = Config(data=data, model={"towers": True, "serving_weights": {"buy": 3}})
    store = prepare(config.data)
    state = Ranker(config, store.schema, torch.device("cpu")).state_dict()
    out = directory / "export"
    write_export(out, config, store, lambda name, *span: scale * state[name][slice(*span)], 32)
    return out


@pytest.mark.parametrize("item_feature", [{}, {"hash": 4096}])
def test_retrieval_matches_scoring_every_item(tmp_path, device, item_feature):
    scorer = Scorer.load(export_untrained_towers(tmp_path, **item_feature), device)
    expected = scorer.score(3, None, ITEMS, time=TIME)
    order = expected.combined.argsort()[::-1]
    ranking = [ITEMS[index] for index in order]
    item_ids, scores = scorer.retrieve(3, None, 5, time=TIME)
    assert item_ids == ranking[:5]
    assert_allclose(scores["buy"], expected["buy"][order[:5]], atol=1e-6)
    assert_allclose(scores.combined, expected.combined[order[:5]], atol=1e-6)

    exclude = [int(ranking[0]), {"item": ranking[2], "click": 1}, ranking[0], "unknown", None]
    assert scorer.retrieve(3, None, 100, exclude=exclude)[0] == [ranking[1], *ranking[3:]]
    assert scorer.retrieve(3, None, exclude=ITEMS)[0] == []

    # An export of release 0.1.0 lists only the items that have attributes.
    encoding = scorer._engine.encoding
    ids = {level: values[:1] for level, values in encoding.entities.ids.items()}
    encoding.entities = replace(encoding.entities, ids=ids)
    if item_feature:
        with pytest.raises(UserError, match="Export the run again"):
            list_item_ids(encoding)
    else:
        assert sorted(list_item_ids(encoding).to_pylist()) == sorted(ITEMS)


def test_saturated_probabilities_are_ranked_by_logit():
    ids, vectors = pa.array(list("abcd"), pa.large_string()), np.float32([50, 80, 60, 70])
    index = ItemVectorIndex(ids, vectors.reshape(4, 1, 1), [1.0], torch.device("cpu"))
    assert index.search(np.ones((1, 1), np.float32), 3, ids[:0])[0] == ["b", "d", "c"]


def test_invalid_retrieval_is_rejected(served, shop):
    for arguments, message in [({"k": 0}, "^k: "), ({"exclude": [[1]]}, "^exclude: .*single ID")]:
        with pytest.raises(UserError, match=message):
            served("towers").scorer.retrieve(1, None, **arguments)
    with pytest.raises(UserError, match=r"model\.towers"):
        shop.scorer.retrieve("u1", None)


def test_time_inside_the_log_is_rejected_only_if_item_vectors_depend_on_it(served, tmp_path):
    towers = served("towers")
    last_time = max(row["timestamp"] for row in towers.log)
    with pytest.raises(UserError, match=r"^time: .*inside the training log.*'item_events'"):
        towers.scorer.retrieve(1, None, time=last_time)
    assert towers.scorer.retrieve(1, None, time=last_time + 1)[0]
    scorer = Scorer.load(export_untrained_towers(tmp_path))
    assert scorer.retrieve(3, None, time=50)[0] == scorer.retrieve(3, None, time=TIME)[0]
