import hashlib
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from torchrec_ext.config.simulator import SimulatorConfig
from torchrec_ext.data import public
from torchrec_ext.errors import UserError

SMALL = SimulatorConfig(users=5, events_per_user=30, items=50)


@pytest.fixture(autouse=True)
def requests(tmp_path, monkeypatch):
    """Moves every archive to a loopback server, and yields the paths that it is asked for."""
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        for name, archive in public.ARCHIVES.items():
            content = tmp_path / name / archive.data_directory
            content.mkdir(parents=True)
            (content / "rows.csv").write_text(name)
            kind = "zip" if archive.url.endswith(".zip") else "gztar"
            file = Path(shutil.make_archive(str(tmp_path / name), kind, tmp_path / name))
            url = f"http://127.0.0.1:{server.server_port}/{file.name}"
            md5 = hashlib.md5(file.read_bytes()).hexdigest()
            monkeypatch.setitem(public.ARCHIVES, name, replace(archive, url=url, md5=md5))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield asked
        server.shutdown()


@pytest.mark.parametrize("dataset", public.ARCHIVES)
def test_simultaneous_callers_share_one_download(dataset, tmp_path, monkeypatch, requests):
    monkeypatch.chdir(tmp_path)
    with ThreadPoolExecutor(3) as pool:
        (directory,) = set(
            pool.map(lambda _: public.locate(dataset, SMALL, Path("cache")), range(3))
        )
    assert (directory / "rows.csv").read_text() == dataset
    assert len(requests) == 1
    assert [path.name for path in Path("cache", dataset).rglob("*.*")] == ["rows.csv"]


@pytest.mark.parametrize(
    ("corruption", "cause"), [(Path.unlink, "404"), (lambda file: file.write_text("cut"), "MD5")]
)
def test_failed_download_leaves_nothing_and_can_be_retried(corruption, cause, tmp_path):
    file, cache = tmp_path / "movielens-1m.zip", tmp_path / "cache"
    whole = file.read_bytes()
    corruption(file)
    with pytest.raises(UserError, match=rf"(?s){cause}.*set data\.root"):
        public.locate("movielens-1m", SMALL, cache)
    assert not [path for path in cache.iterdir() if path.suffix != ".lock"]
    file.write_bytes(whole)
    assert (public.locate("movielens-1m", SMALL, cache) / "rows.csv").is_file()


def test_unknown_name_lists_the_known_ones(tmp_path):
    with pytest.raises(UserError, match=r"'movielens'.*movielens-1m.*simulator"):
        public.locate("movielens", SMALL, tmp_path)


def test_simulated_logs_are_cached_by_their_settings(tmp_path):
    directory = public.locate("simulator", SMALL, tmp_path)
    written = (directory / "events.parquet").stat().st_mtime_ns
    assert len(pq.read_table(directory / "users.parquet")) == SMALL.users
    assert len(pq.read_table(directory / "items.parquet")) == SMALL.items
    assert public.locate("simulator", SMALL, tmp_path) == directory
    assert (directory / "events.parquet").stat().st_mtime_ns == written
    assert public.locate("simulator", SMALL.model_copy(update={"seed": 1}), tmp_path) != directory
