import duckdb
import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score

from benchmarks.preference import compute_reference_aucs, write_log_and_config
from tests.runs import read_metrics
from torchrec_ext.config.loading import load_config
from torchrec_ext.training.metrics import bootstrap
from torchrec_ext.training.metrics.exact import compute_binary_metrics
from torchrec_ext.training.run import train

DATABASE = duckdb.connect(config={"threads": 1})


def register_predictions(**columns):
    return DATABASE.register("predictions", pa.table(columns))


@pytest.mark.parametrize("max_groups", [2048, 100])
def test_auc_intervals_match_an_exact_bootstrap_of_users(max_groups, monkeypatch):
    monkeypatch.setattr(bootstrap, "_MAX_GROUPS", max_groups)
    generator = np.random.default_rng(0)
    # Most of the variance is between users, so resampling rows would give much narrower intervals.
    users = np.arange(200).repeat(20)
    logits, errors = 2 * generator.normal(size=(2, 200))[:, users]
    labels = (generator.random(len(users)) < 1 / (1 + np.exp(-logits))).astype(np.int8)
    noisy = logits + errors * [[0.5], [1]] + generator.normal(size=len(users)) / 4
    scores, baseline = (1 / (1 + np.exp(-noisy))).round(2)
    columns = {"label": labels, "user_code": users}
    expected_baseline = compute_binary_metrics(register_predictions(**columns, score=baseline))
    result = bootstrap.compare_with_baseline(
        register_predictions(**columns, score=scores, baseline=baseline)
    )
    for name in bootstrap.METRICS:
        assert result["baseline"][name] == pytest.approx(expected_baseline[name])
    weights = generator.multinomial(200, np.full(200, 1 / 200), 200)[:, users]
    model_aucs, baseline_aucs = (
        np.array([roc_auc_score(labels, column, sample_weight=w) for w in weights])
        for column in (scores, baseline)
    )
    for (low, high), replicates in (
        (result["intervals"]["auc"], model_aucs),
        (result["baseline"]["gain_intervals"]["auc"], model_aucs - baseline_aucs),
    ):
        assert high - low == pytest.approx(2 * 1.96 * replicates.std(), rel=0.2)
        assert (low + high) / 2 == pytest.approx(replicates.mean(), abs=0.005)


@pytest.mark.parametrize(
    ("labels", "users", "defined"),
    [([0, 1], [1, 1], []), ([0, 0], [1, 2], ["logloss"]), ([0, 1], [1, 2], ["auc", "logloss"])],
)
def test_undefined_intervals_are_none(labels, users, defined):
    columns = {"label": labels, "user_code": users, "score": [0.2, 0.6], "baseline": [0.5, 0.5]}
    intervals = bootstrap.compare_with_baseline(register_predictions(**columns))["intervals"]
    assert [name for name, interval in intervals.items() if interval] == defined


def test_config_from_init_learns_user_item_preference(tmp_path, capsys):
    train(load_config(write_log_and_config(tmp_path, "4 groups", 4000, 40, 200)), tmp_path / "run")
    metrics = read_metrics(tmp_path / "run")
    test = metrics["test"]["click"]
    assert test["auc"] > compute_reference_aucs(tmp_path, "4 groups", test["rows"])[0] > 0.7
    assert metrics["curves"]["validations"][-1]["epoch"] < 30
    assert test["baseline"]["is_beaten"]
    assert "does not beat" not in capsys.readouterr().out


@pytest.mark.parametrize(("user_count", "expected_lr"), [(40, 0.4), (400, 0.05)])
def test_init_lowers_table_lr_for_a_sparse_log(tmp_path, user_count, expected_lr):
    config = load_config(write_log_and_config(tmp_path, "4 groups", 4000, user_count, 200))
    assert config.train.table_lr == expected_lr


def test_run_that_does_not_beat_the_baseline_says_so(tmp_path, capsys):
    config = write_log_and_config(tmp_path, "4 groups", 4000, 40, 200)
    overrides = ["model={product: null, interests: null}", "train={epochs: 1, batch_size: 1024}"]
    train(load_config(config, overrides), tmp_path / "run")
    for text in capsys.readouterr().out, (tmp_path / "run/report.html").read_text():
        assert "The model does not beat the baseline on click" in text
    query = """
        WITH log AS (
            SELECT *, click::INT AS y, rank() OVER (ORDER BY time) AS n FROM read_parquet(?)),
        training AS (FROM log WHERE n <= 3200),
        rates AS (
            SELECT item, (sum(y) + 10 * (SELECT avg(y) FROM training)) / (count(*) + 10) AS rate
            FROM training GROUP BY item)
        SELECT y, rate FROM log JOIN rates USING (item) WHERE n > 3600
    """
    expected = duckdb.execute(query, [str(tmp_path / "log.parquet")]).fetchnumpy()
    test = read_metrics(tmp_path / "run")["test"]["click"]
    assert test["positives"] == expected["y"].sum()
    assert test["baseline"]["auc"] == pytest.approx(roc_auc_score(*expected.values()), abs=1e-3)
