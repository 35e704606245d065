"""Stored files and directories: atomic writes, overwrite checks, format versions and checksums."""

import fcntl
import hashlib
import json
import os
import re
import shutil
import socket
import uuid
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from torchrec_ext.errors import UnsupportedVersionError, UserError

# Whether an existing path may be replaced, or a predicate that recognizes the caller's own output.
type Overwrite = bool | Callable[[Path], bool]

_HOST_ID = f"{zlib.crc32(socket.gethostname().encode()):08x}"
_STAGING_NAME = re.compile(r"\.(?P<name>.*)\.((?P<host>[0-9a-f]{8})-[0-9a-f]{12}|\d+)\.partial")
# In characters. With the suffix, a staging directory's name stays under 255 bytes.
_MAX_NAME_LENGTH = 48


def check_output_path(path: Path, overwrite: Overwrite = False) -> None:
    """Raises ``UserError`` if ``path`` exists and ``overwrite`` doesn't allow replacing it.

    ``write_atomically`` makes the same check. Call this to fail before slow work.
    """
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    if not (path.is_file() or path.is_dir()):
        raise UserError(f"{path} is not a regular file or a directory.")
    if not (overwrite(path) if callable(overwrite) else overwrite):
        raise UserError(f"{path} already exists. Choose another path, or pass --overwrite.")


@contextmanager
def write_atomically(
    path: Path, *, overwrite: Overwrite = False, sync: bool = True
) -> Iterator[Path]:
    """Yields a temporary path, which is renamed to ``path`` if the block succeeds.

    The block creates a file or a directory there. A file never replaces a directory, nor a
    directory a file. Temporary files that killed writers left beside ``path`` are removed.

    Args:
        overwrite: See ``check_output_path``.
        sync: Whether to flush to disk, so that the result survives a power failure.
    """
    check_output_path(path, overwrite)
    destination = path.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    _remove_stale_staging_directories(destination)
    with _create_staging_directory(destination) as staging_directory:
        temporary_path = staging_directory / "new" / destination.name
        temporary_path.parent.mkdir()
        yield temporary_path
        if sync:
            for entry in (*temporary_path.rglob("*"), temporary_path):
                sync_to_disk(entry)
        check_output_path(path, overwrite)
        if destination.is_dir() and temporary_path.is_dir():
            destination.rename(staging_directory / "old")
        temporary_path.replace(destination)
        if sync:
            sync_to_disk(destination.parent)


def write_text(path: Path, text: str, *, overwrite: Overwrite = False) -> None:
    """Writes UTF-8 text atomically."""
    with write_atomically(path, overwrite=overwrite) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object, *, overwrite: Overwrite = False) -> None:
    """Writes strict JSON atomically."""
    text = json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False)
    write_text(path, text + "\n", overwrite=overwrite)


def remove_atomically(path: Path) -> None:
    """Deletes a directory. A process that is killed meanwhile leaves none of it at ``path``."""
    with _create_staging_directory(path) as staging_directory:
        path.rename(staging_directory / "old")


def sync_to_disk(path: Path) -> None:
    """Flushes a file's contents, or a directory's entries."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_versioned_json(path: Path, versions: int | Collection[int]) -> dict[str, Any]:
    """Reads a JSON object whose ``version`` is one of ``versions``, or raises ``UserError``."""
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(document, dict) or "version" not in document:
        raise UserError(f"{path} is not a JSON object with a format version.")
    supported = [versions] if isinstance(versions, int) else sorted(versions)
    if document["version"] not in supported:
        raise UnsupportedVersionError(
            f"{path} has unsupported format version {document['version']!r}; "
            f"expected {' or '.join(map(str, supported))}."
        )
    return document


def compute_checksum(path: Path) -> str:
    """Returns the SHA-256 of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_checksums(directory: Path, names: Iterable[str] | None = None) -> dict[str, str]:
    """Returns the SHA-256 of each file under ``directory``, or of each of ``names`` that exists."""
    paths = (path for path in sorted(directory.rglob("*")) if path.is_file())
    files = {path.relative_to(directory).as_posix(): path for path in paths}
    if names is not None:
        files = {name: files[name] for name in names if name in files}
    with ThreadPoolExecutor() as pool:
        return dict(zip(files, pool.map(compute_checksum, files.values()), strict=True))


def find_corrupt_files(directory: Path, checksums: Mapping[str, str]) -> list[str]:
    """Returns the names in ``checksums`` whose files are missing or have changed."""
    actual = compute_checksums(directory, checksums)
    return [name for name, expected in checksums.items() if actual.get(name) != expected]


def write_manifest(path: Path, version: int, **fields: object) -> None:
    """Writes ``version``, ``fields`` and the checksums of the files in ``path``'s directory."""
    manifest = {"version": version, **fields, "sha256": compute_checksums(path.parent)}
    path.write_text(json.dumps(manifest, indent=2) + "\n")


def read_manifest(
    path: Path, versions: int | Collection[int], *, verify: bool = True
) -> dict[str, Any]:
    """Reads what ``write_manifest`` wrote. Raises ``UserError`` if a listed file is corrupt."""
    manifest = read_versioned_json(path, versions)
    if not isinstance(manifest.get("sha256"), dict):
        raise UserError(f"{path} has no checksums.")
    if verify and (names := find_corrupt_files(path.parent, manifest["sha256"])):
        raise UserError(f"{path.parent} has missing or modified files: {', '.join(names)}.")
    return manifest


@contextmanager
def _create_staging_directory(destination: Path) -> Iterator[Path]:
    """Yields a hidden sibling of ``destination``. It is locked for as long as it is in use."""
    name = f".{destination.name[:_MAX_NAME_LENGTH]}.{_HOST_ID}-{uuid.uuid4().hex[:12]}.partial"
    directory = destination.with_name(name)
    directory.mkdir()
    try:
        # The lock file gets its name once it is locked, so that it never appears stale.
        with (directory / "unlocked").open("wb") as lock:
            if _try_lock(lock):
                (directory / "unlocked").rename(directory / "lock")
            try:
                yield directory
            finally:
                # The lock goes last, so that the next writer completes an interrupted removal.
                for child in ("new", "old"):
                    shutil.rmtree(directory / child, ignore_errors=True)
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _remove_stale_staging_directories(destination: Path) -> None:
    for path in destination.parent.glob(".*.partial"):
        if not (match := _STAGING_NAME.fullmatch(path.name)):
            continue
        # Some cluster file systems keep locks per host, so other hosts' outputs are left alone.
        if match["host"] != _HOST_ID and match["name"] != destination.name[:_MAX_NAME_LENGTH]:
            continue
        with suppress(OSError):
            if match["host"] is None:  # Release 0.1.0 wrote `.NAME.PID.partial`, with no lock.
                shutil.rmtree(path) if path.is_dir() else path.unlink()
                continue
            with (path / "lock").open("r+b") as lock:
                is_stale = _try_lock(lock)
            if is_stale:
                shutil.rmtree(path)


def _try_lock(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
