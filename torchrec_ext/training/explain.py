"""The ``explain`` command."""

import logging
from collections.abc import Sequence
from pathlib import Path

from torchrec_ext.errors import UserError
from torchrec_ext.reporting.explanations import build_explanations
from torchrec_ext.reporting.results import write_report
from torchrec_ext.training.run_directory import RunDirectory
from torchrec_ext.training.trained_run import open_run

logger = logging.getLogger(__name__)


def explain(path: Path, overrides: Sequence[str] = (), row: int | None = None) -> None:
    """Rewrites a run's report, adding what its best checkpoint has learned.

    Args:
        row: The row of ``predictions.parquet`` whose retrieved events to show.
    """
    run = RunDirectory(path)
    if run.load_config().data.split.by == "none":
        raise UserError(f"{path} is a final fit, which has no test rows to explain.")
    if not run.metrics.exists():
        raise UserError(f"{path} hasn't finished training. Finish it with train --resume.")
    with open_run(path, overrides) as (ranker, config, store, context):
        row_count = store.get_row_count("test")
        if row is not None and not 0 <= row < row_count:
            raise UserError(
                f"--row must be from 0 to {row_count - 1}, a row of {run.predictions}; got {row}."
            )
        sections = build_explanations(ranker, config, store, row)
        if context.rank == 0:
            write_report(run.report, run.metrics, run.plan, config.data, sections)
        context.barrier()
    if titles := [section.title for section in sections if section.parts]:
        logger.info("Added to %s: %s", run.report, "; ".join(titles))
    else:
        logger.info("The model has no search, AutoInt, MMoE, position bias or adapter.")
