import logging
import multiprocessing
import os
import random
import signal
from unittest import mock

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch.distributed as dist
from numpy.testing import assert_allclose
from typer.testing import CliRunner

from tests.ranks import run_ranks
from tests.serving.served import HOUR, SIMULATED, START, Served, get_scores, write_rows
from torchrec_ext.cli import app
from torchrec_ext.config.run import Config
from torchrec_ext.data import reader
from torchrec_ext.errors import UserError
from torchrec_ext.serving import engine
from torchrec_ext.serving.export import export
from torchrec_ext.serving.predict import predict
from torchrec_ext.serving.prediction_file import open_output
from torchrec_ext.training.offline_plan import write_plan
from torchrec_ext.training.run import train

LATER = {"user": "u1", "item": "003", "time": START + 500 * HOUR, "tab": "home"}


def predict_rows(model, rows, directory, history=None):
    source = write_rows(directory / "rows.parquet", rows)
    if isinstance(history, list):
        history = write_rows(directory / "history.csv", history)
    predict(model, source, directory / "out.parquet", history)
    return pq.read_table(directory / "out.parquet")


@pytest.mark.parametrize("name", [*SIMULATED, "shop"])
def test_a_run_and_its_export_reproduce_the_predictions(served, name, tmp_path):
    model = served(name)
    for path, history in (model.run, None), (model.export, model.log_file):
        table = predict_rows(path, model.test_rows, tmp_path, history).select(
            model.predictions.column_names
        )
        assert_allclose(get_scores(table), model.get_trainer_scores(), atol=1e-5)
        exact = [column for column in table.column_names if not column.startswith("score")]
        assert table.select(exact).to_pydict() == model.predictions.select(exact).to_pydict()


def test_unlabelled_csv_keeps_its_order_and_blank_rows_over_many_chunks(
    shop, tmp_path, monkeypatch
):
    monkeypatch.setattr(reader, "CHUNK_ROWS", 50)
    monkeypatch.setattr(engine, "_BATCH_EVENTS", 500)
    order = random.Random(0).choices(range(len(shop.test_rows)), k=120)
    columns = "user", "item", "time", "price", "plan", "tab"
    rows = [{column: shop.test_rows[row][column] for column in columns} for row in order]
    source = write_rows(tmp_path / "rows.csv", [*rows[:7], dict.fromkeys(columns), *rows[7:]])
    history = write_rows(tmp_path / "history.csv", shop.log)
    arguments = [
        shop.export,
        "--input",
        source,
        "--output",
        tmp_path / "out.csv",
        "--history",
        history,
    ]
    CliRunner().invoke(app, ["predict", *map(str, arguments)], catch_exceptions=False)
    table = pyarrow.csv.read_csv(tmp_path / "out.csv")
    assert table.column_names == ["user", "item", "time", "score_click", "score_buy", "score"]
    expected = np.insert(shop.get_trainer_scores()[order], 7, np.nan, axis=0)
    assert_allclose(get_scores(table), expected, atol=1e-5)


def test_later_rows_add_new_events_to_the_exports_totals(shop, tmp_path):
    def score_with_scorer(history, **aggregates):
        return shop.scorer.score("u1", history, [LATER | aggregates]).combined

    assert_allclose(predict_rows(shop.export, [LATER], tmp_path)["score"], score_with_scorer([]))
    history = shop.history("u1")
    assert_allclose(predict_rows(shop.run, [LATER], tmp_path)["score"], score_with_scorer(history))
    assert_allclose(
        predict_rows(shop.export, [LATER], tmp_path, history)["score"], score_with_scorer(history)
    )
    new = history[0] | LATER | {"user": "u2", "time": START + 450 * HOUR, "brand": "z", "bot": 0}
    views = 1 + sum(row["item"] == "003" and not row["bot"] for row in shop.log)
    table = predict_rows(shop.export, [LATER], tmp_path, [*history, new])
    assert_allclose(table["score"], score_with_scorer(history, views=views))
    assert table["score"][0].as_py() != score_with_scorer(history)[0]


def test_a_label_never_changes_its_rows_score(shop, tmp_path):
    rows = [LATER | {"click": label, "seconds": 9.0 * bool(label)} for label in (0, 1, None)]
    table = predict_rows(shop.run, rows, tmp_path)
    assert table["label_click"].to_pylist() == [0, 1, None]
    assert_allclose(table["score"], table["score"][0].as_py(), atol=1e-6)


def test_a_file_with_no_rows_or_no_time(shop, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    (tmp_path / "none.csv").write_text("user,item,time,tab\n")
    predict(shop.export, tmp_path / "none.csv", tmp_path / "none.parquet")
    assert pq.read_table(tmp_path / "none.parquet").shape == (0, 6)
    assert "no --history" in caplog.text
    table = predict_rows(shop.export, [{"user": "u1", "item": "003", "tab": "home"}], tmp_path)
    assert 0 < table["score"][0].as_py() < 1
    assert "as of now" in caplog.text


def test_failure_reports_its_cause_and_modifies_no_file(shop, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "CHUNK_ROWS", 2)
    good = write_rows(tmp_path / "good.csv", [LATER])
    bad = write_rows(tmp_path / "bad.csv", [*[LATER] * 5, LATER | {"time": "soon"}])
    incomplete = write_rows(tmp_path / "lacking.csv", [{"item": 1, "time": 1}])
    past = write_rows(tmp_path / "past.csv", [LATER | {"time": START}])
    (out := tmp_path / "out.csv").write_text("score_click,score_buy\n0,1\n")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for arguments, message in [
        ((shop.export, bad, out), "bad.csv: column 'time'.*'soon'"),
        ((shop.export, incomplete, out), "lacking.csv, .* 'item', 'time': .*'user', 'tab'"),
        ((shop.export, good, out, good), "good.csv.*: .*'click', 'seconds', 'buy'"),
        ((shop.export, past, out), "inside the training log.*--history"),
        ((shop.export, good, good), "would replace"),
        ((shop.export, good, out, out), "would replace"),
        ((shop.export, good, tmp_path / "out.json"), "must end in"),
        ((shop.export, good, good / "out.csv"), "Can't write"),
        ((shop.run, good, shop.run / "predictions.parquet"), "would replace"),
        ((shop.run, good, shop.log_file), "already exists"),
    ]:
        with pytest.raises(UserError, match=message):
            predict(*arguments)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_only_earlier_output_is_replaced_by_default(shop, tmp_path):
    source = write_rows(tmp_path / "rows.csv", [LATER])
    for suffix in ".csv", ".parquet":
        output = write_rows(tmp_path / f"log{suffix}", [LATER | {"score_click": 1, "score_buy": 1}])
        contents = output.read_bytes()
        with pytest.raises(UserError, match="--overwrite"):
            predict(shop.export, source, output)
        assert output.read_bytes() == contents
        predict(shop.export, source, output, overwrite=True)
        inode = output.stat().st_ino
        predict(shop.export, source, output)
        assert output.stat().st_ino != inode


def test_unknown_ids_are_reported_and_rejected_if_none_is_known(shop, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    rows = [LATER | {"item": f"sku-{n}"} for n in range(3)]
    source, output = write_rows(tmp_path / "rows.csv", rows), tmp_path / "out.csv"
    with pytest.raises(UserError, match=r"none of the 3 values of column 'item'.*--allow-unknown"):
        predict(shop.export, source, output)
    assert not output.exists()
    predict(shop.export, source, output, allow_unknown_ids=True)
    assert "item is unknown in 100.0% of the rows" in caplog.text
    caplog.clear()
    predict_rows(shop.export, [LATER, LATER | {"user": "new"}], tmp_path)
    assert "user is unknown in 50.0% of the rows" in caplog.text


def test_history_ids_are_reported_and_rejected_if_none_matches(shop, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    history = shop.history("u1")
    rows = [LATER, LATER | {"user": "u2"}, LATER | {"time": START - 1, "price": 1, "plan": None}]
    rows = [rows[2] | row for row in rows]
    predict_rows(shop.export, rows, tmp_path, history)
    assert "history is empty in 66.7% of the rows" in caplog.text
    for column, message in ("user", "'user' occurs in --history"), ("item", "history.csv: none"):
        respelled = [event | {column: f"x{event[column]}"} for event in history]
        with pytest.raises(UserError, match=message):
            predict_rows(shop.export, [LATER], tmp_path, respelled)
        paths = [tmp_path / name for name in ("rows.parquet", "out.parquet", "history.csv")]
        predict(shop.export, *paths, allow_unknown_ids=True)
    assert "history is empty in 100.0% of the rows" in caplog.text
    assert "item is unknown in 100.0% of the events of --history" in caplog.text


def _write_output_until_killed(output):
    with open_output(output, pyarrow.schema({"score": pyarrow.float32()}), overwrite=False):
        os.kill(os.getpid(), signal.SIGKILL)


def test_partial_output_of_a_killed_process_is_removed(shop, tmp_path):
    process = multiprocessing.get_context("forkserver").Process(
        target=_write_output_until_killed, args=[tmp_path / "out.parquet"], daemon=True
    )
    process.start()
    process.join(120)
    assert process.exitcode == -signal.SIGKILL
    assert [path.suffix for path in tmp_path.iterdir()] == [".partial"]
    predict_rows(shop.export, [LATER], tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.parquet", "rows.parquet"]


def test_plan_does_not_replace_the_plan_of_a_run(shop):
    with pytest.raises(UserError, match=r"plan\.json already exists"):
        write_plan(shop.config, shop.run / "plan.json", 2, None, "cpu", None, None)


def test_csv_output_escapes_formulas(shop, tmp_path):
    items = ["003", "-7", "=1+82", "@SUM(A1)", "-1+2", "+cmd"]
    source = write_rows(tmp_path / "rows.csv", [LATER | {"item": item} for item in items])
    predict(shop.export, source, output := tmp_path / "out.csv")
    expected = items[:2] + [f"'{item}" for item in items[2:]]
    assert pyarrow.csv.read_csv(output)["item"].to_pylist() == expected
    predict(shop.export, source, output := tmp_path / "out.parquet")
    assert pq.read_table(output)["item"].to_pylist() == items


def _train_and_predict(config, directory):
    train(config, directory / "run")
    # Shards then differ in their number of batches, so a rank ends with an empty one.
    engine._BATCH_EVENTS, reader.CHUNK_ROWS = 2000, 501
    with (
        mock.patch.object(
            reader.Reader,
            "iterate_batches",
            autospec=True,
            side_effect=reader.Reader.iterate_batches,
        ) as read,
        mock.patch.object(
            engine.Engine, "score", autospec=True, side_effect=engine.Engine.score
        ) as score,
    ):
        predict(directory / "run", directory / "log.parquet", directory / "sharded.parquet")
    assert read.called == (dist.get_rank() == 0)
    assert max(len(call.args[1].users) for call in score.call_args_list) == 251
    # Only rank 1's shard holds the invalid row.
    with pytest.raises(UserError, match=r"invalid\.csv: .*column 'price'.*'soon'"):
        predict(directory / "run", directory / "invalid.csv", directory / "sharded.parquet")


def test_a_run_of_two_ranks_predicts_sharded_and_exports(shop, tmp_path):
    sharding = {"item": {"sharding": "row_wise"}, "twin_keys": {"sharding": "row_wise"}}
    config = Config(**dict(shop.config) | {"sharding": sharding})
    write_rows(tmp_path / "log.parquet", shop.test_rows + shop.log)
    write_rows(tmp_path / "invalid.csv", [LATER | {"price": 1}, LATER | {"price": "soon"}])
    run_ranks(_train_and_predict, 2, config, tmp_path)
    export(tmp_path / "run", tmp_path / "export")
    predict(tmp_path / "export", tmp_path / "log.parquet", tmp_path / "one.parquet", shop.log_file)
    sharded, one = (
        get_scores(pq.read_table(tmp_path / f"{n}.parquet")) for n in ("sharded", "one")
    )
    expected = Served(config, tmp_path / "run", tmp_path / "export").get_trainer_scores()
    assert_allclose(sharded[: len(expected)], expected, atol=1e-5)
    assert_allclose(sharded, one, atol=1e-5)
