"""Named data sets, downloaded or simulated into a cache on first use."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pooch
from filelock import FileLock

from torchrec_ext.artifacts import write_atomically
from torchrec_ext.config.simulator import SimulatorConfig
from torchrec_ext.data.simulator import get_log_name, write_log
from torchrec_ext.errors import UserError


@dataclass(frozen=True)
class Archive:
    """A publisher's zip or tar file, and the ``data_directory`` in it that holds the tables."""

    url: str
    md5: str
    data_directory: str


ARCHIVES = {
    "movielens-1m": Archive(
        "https://files.grouplens.org/datasets/movielens/ml-1m.zip",
        "c4d9eecfca2ab87c1945afe126590906",
        "ml-1m",
    ),
    "kuairand-pure": Archive(
        "https://zenodo.org/records/10439422/files/KuaiRand-Pure.tar.gz",
        "0820331067a3784d9691136f772b35a7",
        "KuaiRand-Pure/data",
    ),
    "kuairand-1k": Archive(
        "https://zenodo.org/records/10439422/files/KuaiRand-1K.tar.gz",
        "6b0b9c8222d67fcd4c676218edca3f1f",
        "KuaiRand-1K/data",
    ),
}


def locate(dataset: str, simulator: SimulatorConfig, cache: Path) -> Path:
    """Returns a data set's directory under ``cache``, after creating it if it is absent.

    Any number of processes may call this at once: one does the work and the others wait.

    Args:
        dataset: ``"simulator"`` or a key of ``ARCHIVES``.
        simulator: The settings to simulate with. Other data sets ignore them.
        cache: Where data sets are kept between runs.

    Raises:
        UserError: The name is unknown, or the download failed.
    """
    if dataset == "simulator":
        return _create_once(cache / get_log_name(simulator), partial(write_log, simulator))
    if dataset not in ARCHIVES:
        names = ", ".join([*ARCHIVES, "simulator"])
        raise UserError(f"Unknown data set {dataset!r}. Choose one of: {names}.")
    archive = ARCHIVES[dataset]
    return _create_once(cache / dataset, partial(_download, archive)) / archive.data_directory


def _create_once(directory: Path, create: Callable[[Path], None]) -> Path:
    # A cache hit takes no lock, so a filled cache may be read-only.
    if not directory.is_dir():
        directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(directory.with_name(f".{directory.name}.lock")):
            if not directory.is_dir():
                with write_atomically(directory) as temporary_path:
                    temporary_path.mkdir()
                    create(temporary_path)
    return directory


def _download(archive: Archive, directory: Path) -> None:
    unpack = pooch.Unzip if archive.url.endswith(".zip") else pooch.Untar
    try:
        with TemporaryDirectory(dir=directory) as downloads:
            pooch.retrieve(
                archive.url,
                known_hash=f"md5:{archive.md5}",
                path=downloads,
                processor=unpack(extract_dir=str(directory.resolve())),
                progressbar=True,
            )
    except (OSError, ValueError) as error:  # Pooch raises ValueError for a wrong checksum.
        raise UserError(
            f"Could not download {archive.url}: {error}\n"
            f"Unpack it yourself, and set data.root to its {archive.data_directory} directory."
        ) from error
