"""Metrics of runs and exports on the rows that are held out from all of them."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from duckdb import DuckDBPyConnection

from torchrec_ext.config.data import DataConfig
from torchrec_ext.config.implicit import IMPLICIT_TASK
from torchrec_ext.config.run import Config
from torchrec_ext.data.inputs import Inputs
from torchrec_ext.data.row_keys import is_member
from torchrec_ext.distributed.ranks import Ranks
from torchrec_ext.errors import UserError
from torchrec_ext.serving.evaluation.held_out import HeldOutRows
from torchrec_ext.serving.evaluation.ranking import rank_input_items, select_input_sample
from torchrec_ext.serving.evaluation.side_tables import add_side_tables
from torchrec_ext.serving.export_files import is_export
from torchrec_ext.serving.input_files import open_history, open_reader
from torchrec_ext.serving.model_loading import open_model
from torchrec_ext.training.context import init_distributed
from torchrec_ext.training.metrics.bootstrap import compare_with_baseline, compute_mean_intervals
from torchrec_ext.training.metrics.catalogue import (
    CatalogueSample,
    list_metric_names,
    supports_item_index,
)
from torchrec_ext.training.metrics.database import open_database
from torchrec_ext.training.metrics.exact import compute_binary_metrics
from torchrec_ext.training.run_directory import RunDirectory
from torchrec_ext.training.run_store import open_run_store

logger = logging.getLogger(__name__)

type ModelResults = dict[str, dict[str, Any]]


def evaluate_models(
    models: Sequence[Path],
    source: Path | None = None,
    history: Path | None = None,
    overrides: Sequence[str] = (),
    *,
    allow_unknown_ids: bool = False,
) -> list[ModelResults] | None:
    """Returns each model's metrics by task on rank 0, and ``None`` on the other ranks.

    Every model after the first also has ``differences``: for each metric, its ``value`` minus the
    first model's, the paired 95% ``interval`` of that, and a ``verdict``. With implicit feedback,
    each also has ``catalogue``, as in a run's metrics.

    Args:
        models: Runs or exports, which are loaded one at a time. With several, each also gets the
            new IDs of the side tables of the run that has the latest event.
        source: Labelled rows. By default, the log of the run that has the latest event.
        history: The log that precedes ``source``. By default, it is that log too or, for a single
            run, the data that it was trained on.
        overrides: Settings for the runs, such as ``train.device``.
    """
    runs = [RunDirectory(path) for path in models if not is_export(path)]
    configs = [run.load_config(overrides) for run in runs]
    with ExitStack() as stack:
        if runs:
            stack.enter_context(init_distributed(configs[0].train))
        ranks, database, inputs = Ranks(), stack.enter_context(open_database()), None
        if source is None:
            inputs = _open_latest_inputs(runs, configs, ranks)
            logger.info("Taking the rows from %s.", inputs.readers["event"].path)
        elif len(models) > 1 and runs:
            inputs = _open_shared_inputs(runs, configs, ranks, history)

        catalogue_positions = None

        def open_rows(path: Path) -> AbstractContextManager[HeldOutRows]:
            settings = () if runs and is_export(path) else overrides
            return _open_held_out_rows(path, settings, source, history, inputs, catalogue_positions)

        # The last model is usually the newest, which leaves the others the fewest rows to score.
        tasks, positions, has_item_index = list[tuple[str, ...]](), None, True
        for index in reversed(range(len(models))):
            with open_rows(models[index]) as held_out:
                held_out.report_omissions()
                config = held_out.engine.encoding.config
                tasks.insert(0, config.data.task_names)
                if not set.intersection(*map(set, tasks)):
                    raise UserError(f"The models have no task in common; their tasks are {tasks}.")
                positions = _intersect_positions(held_out.positions, positions)
                if config.data.implicit and catalogue_positions is None:
                    # The models' data.keep may differ, and all must rank the same items.
                    catalogue_positions = held_out.labelled.positions
                for scores in held_out.score(positions, allow_unknown_ids):
                    _append_scores(database, f"model_{index}", scores)
                has_item_index &= supports_item_index(config)
                if index == 0 and config.data.implicit:
                    sample = select_input_sample(held_out, positions, has_item_index)
                    rankings = [rank_input_items(held_out, sample)]
            del held_out  # The next model must not be loaded beside this one.
        results = ranks.run_on_rank_zero(lambda: _compute_metrics(database, models, tasks))
        if config.data.implicit:
            for path in models[1:]:
                with open_rows(path) as held_out:
                    rankings.append(rank_input_items(held_out, sample))
                del held_out
            _add_catalogue_metrics(results, sample, rankings)
        return results if ranks.rank == 0 else None


@contextmanager
def _open_held_out_rows(
    model: Path,
    overrides: Sequence[str],
    source: Path | None,
    history: Path | None,
    inputs: Inputs | None,
    catalogue_positions: np.ndarray | None,
) -> Iterator[HeldOutRows]:
    """The log of ``inputs`` replaces whichever of ``source`` and ``history`` is ``None``."""
    with open_model(model, overrides) as (engine, store):
        data, log = engine.encoding.config.data, inputs.readers["event"] if inputs else None
        if inputs:
            encoding = engine.ranks.run_locally(partial(add_side_tables, engine.encoding, inputs))
            engine = replace(engine, encoding=encoding)
        reader = open_reader(source, data) if source else log
        assert reader is not None
        earlier = open_history(model, history, data) or log
        yield HeldOutRows(model, engine, store, reader, earlier, catalogue_positions)


def _intersect_positions(positions: np.ndarray, others: np.ndarray | None) -> np.ndarray:
    if others is not None and not len(positions := positions[is_member(positions, others)]):
        raise UserError("No row is held out from all the models. Pass newer rows as --input.")
    return positions


def _open_shared_inputs(
    runs: Sequence[RunDirectory], configs: Sequence[Config], ranks: Ranks, history: Path | None
) -> Inputs | None:
    """With its own files, an older run would lack the latest events and items."""
    needs_log = history is None and not configs[0].data.is_table
    if not (needs_log or any(config.data.users or config.data.items for config in configs)):
        return None
    try:
        inputs = _open_latest_inputs(runs, configs, ranks)
    except UserError as error:
        missing = "side tables and, without --history, events" if needs_log else "side tables"
        logger.warning("Each model has only its own %s. %s", missing, str(error).splitlines()[0])
        return None
    if needs_log:
        logger.info("Taking the histories from %s.", inputs.readers["event"].path)
    return inputs


def _open_latest_inputs(
    runs: Sequence[RunDirectory], configs: Sequence[Config], ranks: Ranks
) -> Inputs:
    if not runs:
        raise UserError("Exports hold no rows. Pass labelled rows as --input.")

    def get_end_time(log: tuple[RunDirectory, DataConfig]) -> int:
        return int(open_run_store(*log, ranks, needs_splits=False).logged_times.max())

    logs = [(run, config.data) for run, config in zip(runs, configs, strict=True)]
    files = [(data.root, data.events.path, data.users, data.items) for _, data in logs]
    has_same_files = files.count(files[0]) == len(files)
    run, data = logs[-1] if has_same_files else max(reversed(logs), key=get_end_time)
    try:
        return ranks.run_locally(lambda: Inputs(data))
    except UserError as error:
        raise UserError(
            f"Can't read the log of {run.path}: {error}\nPass labelled rows as --input."
        ) from None


def _append_scores(database: DuckDBPyConnection, table_name: str, scores: pa.Table) -> None:
    database.register("chunk", scores)
    database.execute(f"CREATE TABLE IF NOT EXISTS {table_name} AS FROM chunk LIMIT 0")
    database.execute(f"INSERT INTO {table_name} FROM chunk")


def _compute_metrics(
    database: DuckDBPyConnection, models: Sequence[Path], tasks: Sequence[tuple[str, ...]]
) -> list[ModelResults]:
    results: list[ModelResults] = [{} for _ in models]
    for index, task in _select_each_task(database, tasks):
        query = "SELECT count(*), count_if(label != baseline_label) FROM predictions"
        [(row_count, conflict_count)] = database.execute(query).fetchall()
        if not row_count:
            raise UserError(f"The models share no candidate; they define {task!r} differently.")
        if conflict_count:
            raise UserError(
                f"{models[0]} and {models[index]} define data.tasks.{task} differently: "
                f"{conflict_count:,} of {row_count:,} labels differ."
            )
        results[index][task] = metrics = dict[str, Any](compute_binary_metrics(database))
        if index:
            intervals = compare_with_baseline(database)["baseline"]["gain_intervals"]
            metrics["differences"] = {
                name: _describe_difference(name, metrics[name] - results[0][task][name], interval)
                for name, interval in intervals.items()
                if metrics[name] is not None
            }
    return results


def _add_catalogue_metrics(
    results: Sequence[ModelResults],
    sample: CatalogueSample,
    rankings: Sequence[tuple[np.ndarray, np.ndarray]],
) -> None:
    """``rankings`` has each model's result of `rank_input_items`."""
    names, (first_metrics, users) = list_metric_names(sample.settings.cutoffs), rankings[0]
    for result, (row_metrics, _) in zip(results, rankings, strict=True):
        metrics = result[IMPLICIT_TASK]
        metrics["catalogue"] = sample.summarize(row_metrics)
        if "differences" in metrics:
            differences = row_metrics[0] - first_metrics[0]
            intervals = compute_mean_intervals(differences, users)
            for name, value, interval in zip(names, differences.mean(0), intervals, strict=True):
                metrics["differences"][name] = _describe_difference(name, float(value), interval)


def _select_each_task(
    database: DuckDBPyConnection, tasks: Sequence[tuple[str, ...]]
) -> Iterator[tuple[int, str]]:
    """Yields each model's index with each common task, while ``predictions`` has their columns."""
    joined = " JOIN ".join(
        f"model_{index}" + " USING (position, candidate)" * bool(index)
        for index in range(len(tasks))
    )
    for task in (task for task in tasks[0] if all(task in names for names in tasks)):
        for index, names in enumerate(tasks):
            column, first_column = names.index(task), tasks[0].index(task)
            database.execute(f"""
                CREATE OR REPLACE VIEW predictions AS SELECT model_0.user_code,
                    model_{index}.label_{column} AS label, model_{index}.score_{column} AS score,
                    model_0.label_{first_column} AS baseline_label,
                    model_0.score_{first_column} AS baseline
                FROM {joined}
            """)
            yield index, task


def _describe_difference(metric: str, value: float, interval: list[float] | None) -> dict[str, Any]:
    verdict = "inconclusive"
    if interval and (interval[0] > 0 or interval[1] < 0):
        verdict = "better" if (interval[0] > 0) != (metric == "logloss") else "worse"
    return {"value": value, "interval": interval, "verdict": verdict}
