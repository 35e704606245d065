import os
import signal
import subprocess
import sys

import pytest

from torchrec_ext import artifacts
from torchrec_ext.errors import UserError


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def write_directory(path, name, **options):
    with artifacts.write_atomically(path, **options) as temporary_path:
        temporary_path.mkdir()
        (temporary_path / name).write_text(name)


def test_failed_write_keeps_previous_contents(tmp_path):
    artifacts.write_text(path := tmp_path / "file", "old")
    with pytest.raises(KeyError), artifacts.write_atomically(path, overwrite=True) as temporary:
        temporary.write_text("new")
        raise KeyError
    assert path.read_text() == "old"
    assert list_names(tmp_path) == ["file"]


def test_existing_path_is_replaced_only_if_allowed(tmp_path):
    def is_own_output(path):
        return path.read_text().startswith("own")

    artifacts.write_text(path := tmp_path / "file", "log")
    for overwrite in (False, is_own_output):
        with pytest.raises(UserError, match=r"already exists.*--overwrite"):
            artifacts.write_text(path, "own 1", overwrite=overwrite)
    assert path.read_text() == "log"
    artifacts.write_text(path, "own 1", overwrite=True)
    artifacts.write_text(path, "own 2", overwrite=is_own_output)
    assert path.read_text() == "own 2"


def test_file_created_during_write_is_kept(tmp_path):
    path = tmp_path / "file"
    with pytest.raises(UserError), artifacts.write_atomically(path, overwrite=False) as temporary:
        temporary.write_text("ours")
        path.write_text("theirs")
    assert path.read_text() == "theirs"


def test_only_a_directory_replaces_a_directory(tmp_path):
    (path := tmp_path / "directory").mkdir()
    write_directory(path, "first", overwrite=False)
    write_directory(path, "second", overwrite=True)
    with pytest.raises(IsADirectoryError):
        artifacts.write_text(path, "text", overwrite=True)
    assert list_names(path) == ["second"]
    assert list_names(tmp_path) == ["directory"]


def test_symlinks_and_special_files_are_kept(tmp_path):
    (link := tmp_path / "link").symlink_to(tmp_path / "target")
    artifacts.write_text(link, "text")
    assert link.is_symlink()
    assert (tmp_path / "target").read_text() == "text"
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match="not a regular file"):
        artifacts.write_text(tmp_path / "pipe", "text", overwrite=True)


def test_contents_are_synced_before_rename_and_parent_after(tmp_path, monkeypatch):
    path, calls = tmp_path / "directory", []
    monkeypatch.setattr(artifacts, "sync_to_disk", lambda p: calls.append((p.name, path.exists())))
    write_directory(path, "file")
    assert calls == [("file", False), ("directory", False), (tmp_path.name, True)]


KILLED_WRITER = """
import os, pathlib, sys
from torchrec_ext.artifacts import write_atomically
with write_atomically(pathlib.Path(sys.argv[1])) as path:
    path.write_text("incomplete")
    os.kill(os.getpid(), 9)
"""


def test_next_write_removes_partial_files_of_killed_writers_only(tmp_path):
    with artifacts.write_atomically(tmp_path / "running") as running:
        running.write_text("text")
        killed = subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path / "old"], timeout=60)
        assert killed.returncode == -signal.SIGKILL
        assert len(list_names(tmp_path)) == 2
        (tmp_path / ".new.123.partial").touch()
        (tmp_path / ".download.partial").touch()
        artifacts.write_text(tmp_path / "new", "text")
    assert list_names(tmp_path) == [".download.partial", "new", "running"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{}", "not a JSON object with a format version"),
        ("[1]", "not a JSON object"),
        ("{", "not valid JSON"),
        ('{"version": 3}', "unsupported format version 3; expected 1 or 2"),
        ('{"version": 1}', "no checksums"),
    ],
)
def test_invalid_manifest_is_rejected(tmp_path, text, message):
    (tmp_path / "manifest.json").write_text(text)
    with pytest.raises(UserError, match=message):
        artifacts.read_manifest(tmp_path / "manifest.json", (1, 2))


def test_manifest_detects_missing_and_modified_files(tmp_path):
    write_directory(tmp_path / "nested", "a")
    for name in "bc":
        (tmp_path / name).write_text(name)
    artifacts.write_manifest(path := tmp_path / "manifest.json", 1, bits=8)
    assert artifacts.read_manifest(path, 1)["bits"] == 8
    (tmp_path / "nested" / "a").write_text("A")
    (tmp_path / "b").unlink()
    with pytest.raises(UserError, match=r"missing or modified files: b, nested/a\.$"):
        artifacts.read_manifest(path, 1)
