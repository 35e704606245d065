"""A bounded cache of prepared stores, which any number of processes may share."""

import fcntl
import logging
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from filelock import FileLock

from torchrec_ext.artifacts import read_manifest, remove_atomically
from torchrec_ext.data.store import VERSION
from torchrec_ext.errors import UserError

logger = logging.getLogger(__name__)

MANIFEST = "manifest.json"
KEY_LENGTH = 32
MAX_STORES, MAX_BYTES = 8, 32 * 2**30

# Stores of release 0.1.0 have shorter names. They are never evicted, because they hold the only
# copy of the vocabularies of that release's runs.
_KEY_PATTERN = re.compile(f"[0-9a-f]{{{KEY_LENGTH}}}")


def read_log_checksums(path: Path) -> list[str]:
    """Returns the SHA-256 of each file of a store's log, in the order of their rows."""
    return read_manifest(path / MANIFEST, VERSION, verify=False)["inputs"][0]


def find_store_error(path: Path) -> str | None:
    """Returns why a store can't be used, if it is missing, corrupt or of another version."""
    try:
        read_manifest(path / MANIFEST, VERSION)
    except (UserError, OSError) as error:
        return str(error)
    return None


def acquire_store(path: Path, build: Callable[[Path], None]) -> IO[bytes]:
    """Verifies the cached store at ``path``, or else calls ``build(path)`` in one process.

    Returns:
        A lease. The store is not evicted until that file is closed.
    """
    # A cache hit takes no exclusive lock, so a filled cache may be read-only.
    with suppress(FileNotFoundError):
        lease = _open_lease(path)
        if not find_store_error(path):
            with suppress(OSError):
                os.utime(path)
            return lease
        lease.close()
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if error := find_store_error(path):
            if path.exists():
                logger.warning("%s Rebuilding the store.", error)
            build(path)
        lease = _open_lease(path)
    _evict_stores(path.parent)
    return lease


def _open_lease(path: Path) -> IO[bytes]:
    lease = (path / MANIFEST).open("rb")
    with suppress(OSError):  # Without file locks, `_evict_store` fails too, and evicts nothing.
        fcntl.flock(lease, fcntl.LOCK_SH)
    return lease


def _evict_stores(directory: Path) -> None:
    """Deletes the least recently used stores that exceed ``MAX_STORES`` or ``MAX_BYTES``."""
    stores = []
    for path in directory.iterdir():
        if _KEY_PATTERN.fullmatch(path.name):
            with suppress(OSError):  # Another process has evicted it.
                byte_count = sum(file.stat().st_size for file in path.rglob("*"))
                stores.append((path.stat().st_mtime_ns, byte_count, path))
    total_bytes = 0
    for index, (_, byte_count, path) in enumerate(sorted(stores, reverse=True)):
        total_bytes += byte_count
        if index >= MAX_STORES or total_bytes > MAX_BYTES:
            with suppress(OSError):  # It is in use, or belongs to another user.
                _evict_store(path)


def _evict_store(path: Path) -> None:
    lock_path = path.with_suffix(".lock")
    with FileLock(lock_path, timeout=0), (path / MANIFEST).open("ab") as lease:
        fcntl.flock(lease, fcntl.LOCK_EX | fcntl.LOCK_NB)
        remove_atomically(path)
        lock_path.unlink(missing_ok=True)
