"""Three simulated days of docs/cycle.md, through the command line and a server on loopback."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import pytest

from tests.compatibility.scenarios import run_cli
from tests.serving.http_server import run_server, wait_until
from tests.training.daily_log import DAY, START, skip_report, write_day
from torchrec_ext import Scorer

REQUEST = {
    "user": 3,
    "history": [{"item": 4, "time": START, "request": 0, "click": True}],
    "candidates": [0, 1, 25, 35],
    "time": START + 4 * DAY,
    "context": {"battery": 0.5, "hour": 12},
}


@contextmanager
def generate_load(client):
    """Yields a list, to which two threads append responses until the block ends."""
    responses, is_stopped = [], Event()

    def send_requests():
        while not is_stopped.wait(0.05):
            responses.append(client.post("/score", json=REQUEST))

    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(send_requests) for _ in range(2)]
        try:
            yield responses
        finally:
            is_stopped.set()
    for future in futures:
        future.result()


def swap_export(client, run):
    """Replaces the served export under load. Each response must be one export's, whole."""
    old_body = client.post("/score", json=REQUEST).json()
    old_id, old_scores = old_body["export"], old_body["scores"]["click"]
    with generate_load(client) as responses:
        wait_until(lambda: responses)
        assert run_cli("export", run, "--out", "served", "--overwrite") == 0
        wait_until(lambda: responses[-1].json().get("export") != old_id)
    new_scores = Scorer.load("served").score(**REQUEST)["click"].tolist()
    assert new_scores != pytest.approx(old_scores)
    assert {response.status_code for response in responses} == {200}
    for body in (response.json() for response in responses):
        expected = old_scores if body["export"] == old_id else new_scores
        assert body["scores"]["click"] == pytest.approx(expected, abs=1e-6)


def test_three_days_of_training_evaluation_and_serving(tmp_path, monkeypatch, capsys):
    def run_command(*arguments):
        capsys.readouterr()
        with skip_report():
            assert run_cli(*arguments) == 0
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    write_day(tmp_path, 0)
    run_command("train", "config.yaml", "--out", "day=0")
    run_command("export", "day=0", "--out", "served")
    with run_server(tmp_path / "served", reload_interval=0.2) as client:
        for day, settings in (1, []), (2, ["train.device=cpu"]):
            rows, previous, run = write_day(tmp_path, day), f"day={day - 1}", f"day={day}"
            [served] = json.loads(run_command("evaluate", previous, "--input", rows, "--json"))
            assert served["tasks"]["click"]["rows"] == 392
            assert served["tasks"]["click"]["auc"] > 0.6

            run_command("train", "config.yaml", "--out", run, "--init-from", previous)
            table = run_command("compare", previous, run, *settings)
            test = json.loads((tmp_path / run / "metrics.json").read_text())["test"]["click"]
            assert f"{test['rows']} held-out rows" in table and f"{test['auc']:.4f}" in table
            swap_export(client, run)
