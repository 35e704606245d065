"""The directory that a run writes, and the checks that keep jobs from overwriting each other."""

import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import filelock
from pydantic import BaseModel, ValidationError

from torchrec_ext.artifacts import (
    read_manifest,
    read_versioned_json,
    write_atomically,
    write_json,
    write_manifest,
    write_text,
)
from torchrec_ext.config.loading import dump_config, find_differences, load_config
from torchrec_ext.config.run import Config
from torchrec_ext.config.stored import inherit_added_settings
from torchrec_ext.data import store
from torchrec_ext.data.prepare import get_store_settings
from torchrec_ext.data.store_cache import MANIFEST
from torchrec_ext.distributed.checkpoints import Checkpoints, verify
from torchrec_ext.distributed.snapshot import read_metadata
from torchrec_ext.errors import UserError

logger = logging.getLogger(__name__)

VERSION = 2
# Settings that say where or for how long a run trains, and may change when it resumes.
_MUTABLE_SETTINGS = (
    "data.allow_leakage",
    "data.root",
    "data.cache",
    "model.search_backend",
    "sharding",
    "train.checkpoint_minutes",
    "train.compile",
    "train.device",
    "train.epochs",
    "train.keep_checkpoints",
    "train.patience",
)


class Parent(BaseModel):
    """The run that a warm start continues.

    Attributes:
        checksum: The SHA-256 of the manifest of its best checkpoint.
        epochs: That checkpoint's epochs, rounded up.
    """

    path: Path
    checksum: str
    epochs: int


class RunRecord(BaseModel):
    """The contents of ``run.json``.

    Attributes:
        job: The launcher's ID of the job that last wrote the run. Its retries resume.
        inputs: The SHA-256 of each file of the log, and then of each side table.
        data: In version 1, a hash of those files and of the settings, in place of ``inputs``.
    """

    version: int
    job: str | None
    inputs: list[list[str]] = []
    data: str | None = None
    parent: Parent | None = None


class RunDirectory:
    """A run's files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config, self.plan = path / "config.yaml", path / "plan.json"
        self.metrics, self.predictions = path / "metrics.json", path / "predictions.parquet"
        self.checkpoints, self.tensorboard = path / "checkpoints", path / "tensorboard"
        self.store, self.features = path / "store", path / "features"
        self.inherited_keys = self.features / f"{store.INHERITED_KEYS}.npy"
        self.report = path / "report.html"
        self._record = path / "run.json"
        self._lock = filelock.FileLock(path / ".lock")

    def acquire_lock(self, config: Config, resume: bool) -> Config:
        """Locks the directory, and checks that it is empty or holds a run that may resume.

        Returns the config to train with: see `inherit_added_settings`.
        """
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"Another job is writing to {self.path}.") from None
        except OSError as error:
            raise UserError(f"Can't write to {self.path}: {error.strerror}.") from None
        if not self._record.exists():
            entries = {entry for entry in self.path.iterdir() if not entry.name.startswith(".")}
            # A job that failed before `record_start` may have left its store.
            if entries - ({self.store} if (self.store / "store.json").exists() else set()):
                raise UserError(
                    f"{self.path} is not empty, and holds no run. Choose another --out."
                )
            return config
        job = self.read_record().job
        if not resume and (job is None or job != _get_job_id()):
            raise UserError(f"{self.path} holds a run. Pass --resume, or choose another --out.")
        if self.has_started():
            stored = self.load_config()
            config = inherit_added_settings(config, stored)
            keys = find_differences(stored.model_dump(), config.model_dump())
            if changed := [key for key in keys if not key.startswith(_MUTABLE_SETTINGS)]:
                raise UserError(f"Can't resume {self.path} with changes to {', '.join(changed)}.")
        return config

    def release_lock(self) -> None:
        """Unlocks the directory."""
        self._lock.release()

    def has_started(self) -> bool:
        """Whether ``record_start`` has completed, after which the run's data is fixed."""
        return self._record.exists() and self.config.exists()

    def record_start(self, config: Config, parent: Parent | None = None) -> None:
        """Records the run's settings, its data and the job that is writing it."""
        if self.has_started():
            self._write_record(_get_job_id(), self.read_record().inputs, parent)
        else:
            # The record goes first, so that a retry recognizes the other files as a run's.
            self._write_record(_get_job_id(), [], parent)
            self.record_data(_get_job_id(), parent)
        write_text(self.config, dump_config(config), overwrite=True)

    def record_data(self, job: str | None, parent: Parent | None = None) -> None:
        """Saves what a rebuild of the run's store needs: its features and input checksums."""
        with write_atomically(self.features, overwrite=True) as directory:
            shutil.copytree(self.store / "features", directory)
            if parent:
                shutil.copy(self.store / self.inherited_keys.name, directory)
            write_manifest(directory / MANIFEST, VERSION)
        manifest = read_manifest(self.store / MANIFEST, store.VERSION, verify=False)
        self._write_record(job, manifest["inputs"], parent)

    def verify_features(self) -> Path:
        """Returns the directory of the run's fitted features, after checking its files."""
        read_manifest(self.features / MANIFEST, VERSION)
        return self.features

    def load_config(self, overrides: Sequence[str] = ()) -> Config:
        """Returns the run's config. ``overrides`` must not change how its data is encoded."""
        self.read_record()
        config = load_config(self.config, overrides)
        if overrides:
            original = get_store_settings(load_config(self.config).data)
            if changed := list(find_differences(original, get_store_settings(config.data), "data")):
                raise UserError(
                    f"Can't override {', '.join(changed)}: {self.path} was trained on data that "
                    "was prepared with other settings."
                )
        return config

    def select_checkpoint(self) -> Literal["best", "latest"]:
        """Returns the checkpoint to score with: the best, or the latest if the best was deleted."""
        checkpoints = Checkpoints(self.checkpoints)
        if checkpoints.best:
            return "best"
        if latest := checkpoints.latest:
            verify(latest)
            if read_metadata(latest)["state"]["validations"]:
                logger.warning("The best checkpoint was deleted, so %s is used.", latest)
                return "latest"
        raise UserError(f"{self.path} has no validated checkpoint. Train it with --resume.")

    def find_checkpoint(self) -> Path:
        """Returns the directory of the checkpoint that `select_checkpoint` names."""
        return getattr(Checkpoints(self.checkpoints), self.select_checkpoint())

    def read_record(self) -> RunRecord:
        """Reads ``run.json``."""
        if not self._record.exists():
            raise UserError(f"{self.path} is not a run: it has no run.json.")
        try:
            return RunRecord.model_validate(read_versioned_json(self._record, (1, VERSION)))
        except ValidationError as error:
            problem = error.errors()[0]
            message = f"{self._record} is invalid: {problem['loc'][0]}: {problem['msg']}."
            raise UserError(message) from None

    def _write_record(
        self, job: str | None, inputs: list[list[str]], parent: Parent | None
    ) -> None:
        record = RunRecord(version=VERSION, job=job, inputs=inputs, parent=parent)
        write_json(self._record, record.model_dump(mode="json", exclude={"data"}), overwrite=True)


def _get_job_id() -> str | None:
    return os.environ.get("TORCHREC_EXT_JOB")
