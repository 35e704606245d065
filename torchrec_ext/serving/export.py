"""Exporting a run, in one process whatever the ranks that trained it."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from torchrec_ext.distributed.checkpoints import read_rows, verify
from torchrec_ext.distributed.ranks import Ranks
from torchrec_ext.errors import UserError
from torchrec_ext.serving.export_files import check_export_path, write_export
from torchrec_ext.serving.weights import TABLE_TYPES
from torchrec_ext.training.run_directory import RunDirectory
from torchrec_ext.training.run_store import open_run_store


def export(
    run: Path, out: Path, bits: int = 32, overrides: Sequence[str] = (), *, overwrite: bool = False
) -> None:
    """Writes a run's best checkpoint as an export.

    Args:
        bits: The size of each value of its tables.
        overwrite: Whether to replace an export at ``out``. Nothing else is ever replaced.
    """
    if bits not in TABLE_TYPES:
        raise UserError(f"bits must be 32, 16 or 8; got {bits}.")
    check_export_path(out, overwrite)
    run_directory = RunDirectory(run)
    config = run_directory.load_config(overrides)
    verify(checkpoint := run_directory.find_checkpoint())
    store = open_run_store(
        run_directory, config.data, Ranks(is_collective=False), needs_splits=False
    )
    write_export(out, config, store, partial(read_rows, checkpoint), bits, overwrite=overwrite)
