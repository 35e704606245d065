import gc
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from unittest import mock

import pytest
import torch
from numpy.testing import assert_allclose

from tests.serving.http.test_app import REQUEST, read_metric
from tests.serving.http_server import run_server, wait_until
from tests.serving.test_item_search import export_untrained_towers
from torchrec_ext import Scorer
from torchrec_ext.artifacts import write_atomically
from torchrec_ext.serving.export import export
from torchrec_ext.serving.http.export_watcher import ExportWatcher
from torchrec_ext.serving.http.metrics import Metrics


@pytest.fixture(scope="module")
def new_export(shop, tmp_path_factory):
    """The same model in 8 bits, which has other scores."""
    export(shop.run, path := tmp_path_factory.mktemp("new") / "export", bits=8)
    return path


@pytest.fixture
def path(shop, tmp_path):
    return shutil.copytree(shop.export, tmp_path / "export")


def replace_export(source, destination):
    with write_atomically(destination, overwrite=True, sync=False) as directory:
        shutil.copytree(source, directory)


@pytest.fixture(autouse=True, scope="module")
def _freeze_existing_objects():
    """As the command does. Otherwise each collection after a swap scans PyTorch's modules."""
    gc.freeze()
    yield
    gc.unfreeze()


def test_swap_under_load_fails_no_request(shop, new_export, path):
    responses, stop = [], Event()

    def send_requests():
        while not stop.wait(0.05):
            responses.append(client.post("/score", json=REQUEST))

    with run_server(path, reload_interval=0.02) as client, ThreadPoolExecutor(3) as pool:
        old_id = client.get("/health").json()["export"]
        futures = [pool.submit(send_requests) for _ in range(3)]
        try:
            wait_until(lambda: responses)
            replace_export(new_export, path)
            wait_until(lambda: responses[-1].json().get("export") != old_id)
        finally:
            stop.set()
        assert [future.result() for future in futures] == [None] * 3
        new_id = client.get("/health").json()["export"]
        assert read_metric(client, "export_info", id=new_id) == 1
    expected = {
        export_id: scorer.score(history=None, **REQUEST).combined
        for export_id, scorer in ((old_id, shop.scorer), (new_id, Scorer.load(new_export)))
    }
    assert abs(expected[old_id] - expected[new_id]).max() > 1e-5
    assert {response.status_code for response in responses} == {200}
    for result in (response.json() for response in responses):
        assert_allclose(result["combined"], expected[result["export"]], atol=1e-6)


def test_invalid_export_leaves_the_old_one_serving(new_export, path, tmp_path):
    with run_server(path, reload_interval=0) as client:
        expected = client.post("/score", json=REQUEST).json()

        def assert_rejected(message):
            client.server.watcher.reload_if_changed()
            assert message in client.get("/health").json()["reload_error"]
            assert read_metric(client, "export_reload_failed") == 1
            assert client.post("/score", json=REQUEST).json() == expected

        shutil.rmtree(path)
        assert export_untrained_towers(tmp_path, scale=float("nan")) == path
        assert_rejected("its scores are NaN")
        shutil.rmtree(path)
        assert_rejected("is not an export")
        # A copy in progress, whose manifest came first.
        shutil.copytree(new_export, path)
        (path / "weights.safetensors").write_bytes(b"")
        assert_rejected("missing or modified files: weights.safetensors")

        shutil.copy(new_export / "weights.safetensors", path)
        client.server.watcher.reload_if_changed()
        assert client.get("/health").json()["reload_error"] is None
        assert read_metric(client, "export_reload_failed") == 0
        assert client.post("/score", json=REQUEST).json()["export"] != expected["export"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tasks": ("click", "like")}, "lacks the tasks ['buy']"),
        ({"has_towers": False}, "lacks the endpoints ['/retrieve']"),
        ({"history_columns": ("time",)}, "requires the history columns ['time']"),
        ({"candidate_columns": ("item", "tab")}, "requires the candidate columns ['tab']"),
    ],
)
def test_export_that_would_fail_current_clients_is_rejected(path, changes, message):
    interface = {"tasks": ("click", "buy"), "history_columns": (), "candidate_columns": ("item",)}
    old, new = (mock.Mock(**interface | {"has_towers": True} | c) for c in ({}, changes))
    with mock.patch.object(Scorer, "load", side_effect=[old, new]):
        watcher = ExportWatcher(path, torch.device("cpu"), Metrics())
        replace_export(path, path)
        watcher.reload_if_changed()
    assert watcher.current.scorer is old
    assert message in watcher.error


def test_symlink_swaps_and_the_old_model_is_freed(shop, new_export, tmp_path):
    (link := tmp_path / "current").symlink_to(shop.export)
    watcher = ExportWatcher(link, torch.device("cpu"), Metrics())
    old_id, old_ranker = watcher.current.id, weakref.ref(watcher.current.scorer._engine.ranker)
    watcher.reload_if_changed()
    assert watcher.current.scorer._engine.ranker is old_ranker()
    (tmp_path / "next").symlink_to(new_export)
    (tmp_path / "next").replace(link)
    watcher.reload_if_changed()
    assert watcher.current.id != old_id
    watcher.reload_if_changed()
    assert old_ranker() is None


def test_export_that_changes_during_loading_is_loaded_again(shop, new_export, path):
    watcher = ExportWatcher(path, torch.device("cpu"), Metrics())
    old = watcher.current

    def load_during_replacement(*_):
        replace_export(new_export, path)
        return shop.scorer

    (path / "export.json").touch()
    with mock.patch.object(Scorer, "load", load_during_replacement):
        watcher.reload_if_changed()
    assert watcher.current is old
    assert "changed while it was being loaded" in watcher.error
    watcher.reload_if_changed()
    assert (watcher.current.id != old.id, watcher.error) == (True, None)
