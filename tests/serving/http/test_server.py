import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from numpy.testing import assert_allclose

from tests.compatibility.scenarios import run_cli
from tests.serving.http.test_app import REQUEST
from tests.serving.http_server import TIMEOUT, run_server, wait_until
from torchrec_ext.serving.http.server import Server
from torchrec_ext.serving.http.settings import ServerSettings


def test_server_scores_on_the_given_device(shop, device):
    with run_server(shop.export, device=device.type) as client:
        assert client.server.watcher.current.scorer._engine.device.type == device.type
        actual = client.post("/score", json=REQUEST).json()["combined"]
    assert_allclose(actual, shop.scorer.score(history=None, **REQUEST).combined, atol=1e-4)


def test_sigterm_finishes_the_request_in_progress(shop, monkeypatch):
    server = Server(shop.export, ServerSettings(port=0))
    scorer, handler = server.watcher.current.scorer, signal.getsignal(signal.SIGTERM)

    def score_during_shutdown(requests, **options):
        signal.raise_signal(signal.SIGTERM)
        wait_until(lambda: not server._uvicorn.servers[0].is_serving())
        return shop.scorer.score_many(requests, **options)

    monkeypatch.setattr(scorer, "score_many", score_during_shutdown)
    options = {"json": REQUEST, "timeout": TIMEOUT, "trust_env": False, "verify": False}
    with ThreadPoolExecutor(1) as pool:
        response = pool.submit(httpx.post, f"{server.url}/score", **options)
        try:
            server.run()
        finally:
            signal.signal(signal.SIGTERM, handler)
    assert response.result().status_code == 200


def test_command_passes_its_options(shop, monkeypatch):
    servers = []
    monkeypatch.setattr(Server, "run", lambda server: servers.append(server))
    options = "--port 0 --max-body-mb 2 --max-candidates 3 --reload-interval 4 --allowed-host a"
    assert run_cli("serve", shop.export, *options.split()) == 0
    (server,) = servers
    server._socket.close()
    assert server._settings == ServerSettings(
        port=0, allowed_hosts=("a",), max_body_mb=2, max_candidates=3, reload_interval=4
    )
    assert server.url.startswith("http://127.0.0.1:")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--device", "gpu"], "--device must be cpu, cuda or cuda:N"),
        (["--device", "cuda:99"], "--device is cuda:99, but PyTorch sees"),
        (["--reload-interval", "nan"], "--reload-interval must be from 0"),
        (["--allowed-host", "a:80"], "--allowed-host must be a host name with no port"),
        (["--host", ""], "--host is empty"),
        ([], "is not an export"),
    ],
)
def test_invalid_option_is_named(tmp_path, capsys, options, message):
    assert run_cli("serve", tmp_path, "--port", 0, *options) == 1
    assert message in capsys.readouterr().err


def test_port_in_use_is_reported(shop, capsys):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert run_cli("serve", shop.export, "--port", listener.getsockname()[1]) == 1
    assert "Address already in use" in capsys.readouterr().err


def test_missing_extra_is_reported(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert run_cli("serve", tmp_path, "--port", 0) == 1
    assert 'pip install ".[serve]"' in capsys.readouterr().err
