import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from tests.config_generator.shop import AISLES, init_shop, shop
from tests.ranks import run_ranks
from tests.runs import read_metrics
from torchrec_ext.data.batches import Batches
from torchrec_ext.data.inputs import POSITION
from torchrec_ext.errors import UserError
from torchrec_ext.reporting.baseline import format_caption
from torchrec_ext.reporting.probes import Probe, compute_position_curve
from torchrec_ext.training.explain import explain
from torchrec_ext.training.run import train
from torchrec_ext.training.trained_run import open_run

TASK = "<script>$买^{$"
ALL_MODULES = [
    "data.bias={position: slot}",
    "model={autoint: {layers: 2, head_dim: 4}, mmoe: {experts: 3, expert_hidden: [8]}}",
    "model.interests={twin: {top_k: 10}, recent: null}",
    "train={epochs: 1, validations_per_epoch: 2}",
]


class Page(HTMLParser):
    """A report's tags, and its tables by caption."""

    def __init__(self, run):
        super().__init__()
        self.html = (run / "report.html").read_text(encoding="utf-8")
        self.tags, self.tables, self.headings, self._text = [], {}, [], ""
        self.feed(self.html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self._text = dict(attributes).get("title", "")
        if tag == "tr":
            self._rows.append([])

    def handle_data(self, text):
        self._text += text

    def handle_endtag(self, tag):
        if tag == "h2":
            self.headings.append(self._text)
        elif tag == "figcaption":
            self._rows = self.tables[self._text] = []
        elif tag in ("td", "th"):
            self._rows[-1].append(self._text)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory, log = tmp_path_factory.mktemp("report"), shop(1500)[0]
    log |= {TASK: log["bought?"], "slot": 1 + np.arange(1500) % 4}
    labels = [TASK, "rated.5"]
    train(
        init_shop(directory, log, labels=labels, adaf2m2=True, overrides=ALL_MODULES),
        directory / "run",
    )
    return directory / "run"


@pytest.fixture(scope="module")
def explained(run):
    copy = shutil.copytree(run, run.with_name("explained"))
    explain(copy, row=7)
    return Page(copy)


def parse_numbers(table):
    return np.array([row[1:] for row in table[1:]], float)


def test_report_matches_metrics_and_plan(run):
    page, metrics = Page(run), read_metrics(run)
    test = metrics["test"][TASK]
    assert page.headings == [
        *("Results", "Learning curves", "Calibration", "Metrics by slice", "Hit rate"),
        "Table placement",
    ]
    assert page.tables["Metrics"][3][:3] == ["test", TASK, f"{test['auc']:.4f}"]
    assert sum(int(row[-2]) for row in page.tables[f"{TASK}, by user"][1:]) == test["rows"]
    assert page.tables[format_caption({})][1][4] == f"{test['baseline']['auc']:.4f}"
    assert f"twin: mean {metrics['hit_rate']['twin']:.3f}" in page.tables
    assert ["売り場", "6", "8", "table wise", "fused", "0"] in page.tables["Embedding tables"]
    assert "simulated" not in page.html
    assert re.search(r"<text[^>]*>epoch</text>", page.html)


def test_calibration_curve_matches_predictions(run):
    curve = read_metrics(run)["curves"]["calibration"]["rated.5"]
    table = pq.read_table(run / "predictions.parquet").sort_by("score_rated.5")
    assert curve["rows"] == [15] * 10
    for name in "score", "label":
        means = table[f"{name}_rated.5"].to_numpy().reshape(10, 15).mean(1)
        assert curve[name] == pytest.approx(means, abs=1e-6)


def test_page_is_self_contained_and_escapes_names(explained):
    assert not {tag for tag, _ in explained.tags} & {"script", "b", "link", "img", "image"}
    links = [v for _, tag in explained.tags for k, v in tag.items() if k.endswith(("href", "src"))]
    assert all(link.startswith("#") for link in links)
    assert not re.search(r"url\((?!#)|@import", explained.html)
    assert [row[0] for row in explained.tables["Gate weights"]] == ["task", TASK, "rated.5"]


def test_retrieved_events_come_from_the_users_history(run, explained):
    request = pq.read_table(run / "predictions.parquet").to_pylist()[7]
    log, now = shop(1500)[0], np.datetime64(request["seen at"])
    earlier = [
        (sku, str(int(bought)), (now - time) / np.timedelta64(1, "s"))
        for user, sku, time, bought in zip(*list(log.values())[:4], strict=True)
        if user == request["Shopper ID"] and time < now
    ]
    header, candidate, *events = explained.tables["The candidate, then its events"]
    assert header == ["sku", "売り場", "tags", TASK, "rated.5", "age", "weight"]
    assert candidate[0] == request["sku"]
    assert f"kept 10 of {len(earlier)} earlier events" in explained.html
    for sku, aisle, _, bought, _, age, _ in events:
        count, unit = age.split()
        unit = {"d": 86_400, "h": 3600, "min": 60}[unit]
        assert (sku, bought, count) in [(*event, f"{gap / unit:.1f}") for *event, gap in earlier]
        assert aisle == AISLES[int(sku[1:]) % 4]
    shared = sum(a == b for event in events for a, b in zip(event[:3], candidate[:3], strict=True))
    assert 0 < shared == explained.tags.count(("td", {"class": "highlighted"}))
    assert f"at {request['seen at']}. " in explained.html
    weights = [float(event[-1]) for event in events]
    assert weights == sorted(weights, reverse=True)
    assert sum(weights) == pytest.approx(1, abs=0.006)


def test_tables_match_model_activations(run, explained):
    with open_run(run, []) as (ranker, _, store, _), torch.no_grad():
        step = next(Batches(store, "test", 1000).iterate())
        head, fields = ranker.heads[0], ranker.fields(step.batch)
        project, autoint, mmoe = head.adaf2m2.network.network
        weights = head(fields).field_weights
        names = list(head.adaf2m2.fields)
        x = project(torch.cat([fields[n] * weights[:, i, None] for i, n in enumerate(names)], 1))
        attention, gates = autoint.attention(x).mean((0, 2)), mmoe.gate_weights(autoint(x)).mean(0)
        by_activity = store.count_earlier_events(step.rows)[0]
        cold = by_activity < np.median(by_activity)
        probed = Probe(ranker, store).compute_field_weights(head.adaf2m2.adapter, step.rows[cold])

    layer = next(table for name, table in explained.tables.items() if name.startswith("Layer 2"))
    assert layer[0][1:] == [row[0] for row in layer[1:]] == names
    assert parse_numbers(layer) == pytest.approx(attention[1].numpy(), abs=6e-4)
    assert parse_numbers(explained.tables["Gate weights"]) == pytest.approx(gates.numpy(), abs=6e-4)
    assert probed == pytest.approx(weights[cold].mean(0).numpy(), abs=1e-5)
    ends = np.sort(by_activity)[[0, 14, -15, -1]]
    header = "field|cold: {} to {} events|warm: {} to {} events".format(*ends)
    assert explained.tables["Mean weights"][0] == header.split("|")


def test_position_curve_matches_bias_network(run, explained):
    with open_run(run, []) as (ranker, _, store, _), torch.no_grad():
        positions, logits = compute_position_curve(ranker, store)
        batch = next(Batches(store, "test", 100, bias=True).iterate()).batch
        bias, slots = ranker.display(batch)[:, 0], batch.bias[POSITION].values()
    expected = np.array([bias[slots == slot].mean() for slot in slots.unique()])
    assert positions.tolist() == [1, 2, 3, 4]
    assert logits == pytest.approx(expected - expected[0], abs=1e-5)
    assert "DMT's position curve" in explained.headings


def test_explain_on_two_ranks_matches_one_rank(run, explained):
    copy = shutil.copytree(run, run.with_name("two"))
    run_ranks(explain, 2, copy, (), 7)
    page = Page(copy)
    assert page.headings == explained.headings
    assert parse_numbers(page.tables["Mean weights"]) == pytest.approx(
        parse_numbers(explained.tables["Mean weights"]), abs=1.1e-3
    )


def test_explain_rejects_an_unfinished_run(run):
    copy = shutil.copytree(run, run.with_name("unfinished"))
    (copy / "metrics.json").unlink()
    with pytest.raises(UserError, match="hasn't finished"):
        explain(copy)
