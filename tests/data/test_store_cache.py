import os

import pytest

from tests.data.logs import log_rows, make_config
from torchrec_ext.data import store_cache
from torchrec_ext.data.prepare import prepare


def read_arrays(directory):
    return {path.name: path.read_bytes() for path in directory.glob("*.npy")}


@pytest.mark.parametrize("corruption", ["truncate", "flip", "delete"])
@pytest.mark.parametrize("name", ["times.npy", "features/features.json", "manifest.json"])
def test_corrupt_store_is_rebuilt(tmp_path, caplog, name, corruption):
    config = make_config(tmp_path, log_rows())
    directory = prepare(config).path
    expected, path = read_arrays(directory), directory / name
    data, status = path.read_bytes(), path.stat()
    path.write_bytes(data[:-8] + (b"" if corruption == "truncate" else bytes(8)))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    if corruption == "delete":
        path.unlink()
    assert read_arrays(prepare(config).path) == expected
    assert store_cache.find_store_error(directory) is None
    assert name in caplog.text


@pytest.mark.parametrize(("limit", "value"), [("MAX_STORES", 1), ("MAX_BYTES", 1)])
def test_cache_is_bounded_and_keeps_open_stores(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(store_cache, limit, value)
    open_store = prepare(make_config(tmp_path, log_rows()))
    (version_1_store := open_store.path.with_name("0" * 24)).mkdir()
    paths = [prepare(make_config(tmp_path, log_rows(count))).path for count in (50, 60, 70)]
    remaining = {path for path in open_store.path.parent.iterdir() if path.is_dir()}
    assert remaining == {open_store.path, version_1_store, paths[-1]}
    assert len(list(open_store.path.parent.iterdir())) <= 5


def test_least_recently_used_store_is_evicted(tmp_path, monkeypatch):
    monkeypatch.setattr(store_cache, "MAX_STORES", 2)
    paths = [prepare(make_config(tmp_path, log_rows(count))).path for count in (40, 50, 40, 60)]
    assert [path.exists() for path in paths] == [True, False, True, True]
