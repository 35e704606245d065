"""A split's predictions in bounded memory, with their metrics and their Parquet file."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from torchrec_ext.artifacts import write_atomically
from torchrec_ext.config.run import Config
from torchrec_ext.data.prediction_columns import build_prediction_table
from torchrec_ext.data.store import Store
from torchrec_ext.training.metrics.baseline import compute_item_rates
from torchrec_ext.training.metrics.bootstrap import compare_with_baseline
from torchrec_ext.training.metrics.database import open_database
from torchrec_ext.training.metrics.exact import (
    compute_binary_metrics,
    compute_calibration_curve,
    compute_ranking_metrics,
    compute_sliced_metrics,
)
from torchrec_ext.training.metrics.recall import compute_recall

_ROW_GROUP_SIZE = 2**18
_RANKING_CUTOFF = 4
_CALIBRATION_BINS = 10
_SLICE_COLUMNS = "user_activity", "item_popularity"


class Predictions(ExitStack):
    """A ranker's outputs for rows of a store, in a temporary database that ``close`` deletes.

    With ``has_baseline``, the metrics include intervals and a comparison with the item rates.

    Attributes:
        catalogue_metrics: If it is set, the metrics include it.
    """

    def __init__(self, store: Store, config: Config, has_baseline: bool = False) -> None:
        super().__init__()
        self._has_baseline = has_baseline
        self._store, self._config, self._is_empty = store, config, True
        self.catalogue_metrics: dict[str, Any] | None = None

    def append(
        self,
        rows: np.ndarray,
        items: np.ndarray,
        labels: np.ndarray,
        scores: np.ndarray,
        combined: np.ndarray,
        *towers: np.ndarray,
    ) -> None:
        """Adds the outputs for ``rows`` of the store.

        Args:
            items: ``[rows]`` item codes. A sampled negative has its positive's row.
            labels: ``[rows, tasks]``.
            scores: ``[rows, tasks]`` probabilities.
            combined: ``[rows]``, their weighted mean.
            towers: A retrieval model's user and item vectors, each ``[rows, tasks, dim]``.
        """
        store = self._store
        columns = {
            "row": rows,
            "item_code": items,
            "combined": combined,
            "user_code": store.get_user_codes(rows),
            "request_code": store.get_request_codes(rows),
            **dict(zip(_SLICE_COLUMNS, store.count_earlier_events(rows, items), strict=True)),
        }
        if towers:
            columns["time"] = store.events.times[rows]
        for index, task_labels in enumerate(labels.T.astype(np.int8)):
            columns |= {f"label_{index}": task_labels, f"score_{index}": scores[:, index]}
            if self._has_baseline:
                columns[f"baseline_{index}"] = self._item_rates[items, index]
            for side, vectors in zip(("user", "item"), towers, strict=False):
                columns[f"{side}_vector_{index}"] = pa.FixedSizeListArray.from_arrays(
                    vectors[:, index].ravel(), vectors.shape[2]
                )
        chunk = self._database.from_arrow(pa.table(columns))
        (chunk.create if self._is_empty else chunk.insert_into)("outputs")
        self._is_empty = False

    def compute_metrics(self, detailed: bool = False) -> dict[str, dict[str, Any]]:
        """Metrics by task. ``detailed`` adds ranking metrics, and slices by earlier events."""
        database, towers, results = self._database, self._config.model.towers, {}
        data = self._config.data
        has_requests = data.request or (data.user and data.time)
        slices = [c for c, role in zip(_SLICE_COLUMNS, (data.user, data.item), strict=True) if role]
        for task in self._select_each_task():
            results[task] = result = dict[str, Any](compute_binary_metrics(database))
            if self._has_baseline:
                result |= compare_with_baseline(database)
                baseline, metric = result["baseline"], self._config.train.stopping_metric
                gain = baseline["gain_intervals"][metric]
                baseline.update(metric=metric, is_beaten=gain is not None and gain[0] > 0)
                baseline |= {"is_constant": True} if data.item is None else {}
            if self.catalogue_metrics:
                result["catalogue"] = self.catalogue_metrics
            elif detailed and not self._config.data.implicit:
                result |= compute_ranking_metrics(database, _RANKING_CUTOFF) if has_requests else {}
                result |= compute_recall(database, towers.recall_at) if towers else {}
            if detailed:
                result["slices"] = {name: compute_sliced_metrics(database, name) for name in slices}
        return results

    def compute_calibration_curves(self) -> dict[str, dict[str, list[float]]]:
        """Each task's calibration curve."""
        tasks = self._select_each_task()
        return {
            task: compute_calibration_curve(self._database, _CALIBRATION_BINS) for task in tasks
        }

    def write_parquet(self, path: Path) -> None:
        """Writes each row's raw user, item and time, with a label and a score for each task."""
        # DuckDB preserves the order of insertion.
        query = r"SELECT row, item_code, combined, COLUMNS('^(label|score)_\d+$') FROM outputs"
        if self._config.data.implicit:
            # The logged rows come first, so that their indices are those of ``explain --row``.
            query = f"{query} WHERE label_0 = 1 UNION ALL {query} WHERE label_0 = 0"
        batches = self._database.sql(query).to_arrow_reader(_ROW_GROUP_SIZE)
        tables = map(self._to_output_table, batches)
        first = next(tables)
        with (
            write_atomically(path, overwrite=True) as temporary_path,
            pq.ParquetWriter(temporary_path, first.schema) as writer,
        ):
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)

    @cached_property
    def _item_rates(self) -> np.ndarray:
        return compute_item_rates(self._store)

    @cached_property
    def _database(self) -> duckdb.DuckDBPyConnection:
        return self.enter_context(open_database())

    def _select_each_task(self) -> Iterator[str]:
        """Yields each task's name, while the view ``predictions`` holds that task's columns."""
        names = ["label", "score", *(["baseline"] if self._has_baseline else [])]
        names += ["user_vector", "item_vector"] if self._config.model.towers else []
        for index, task in enumerate(self._store.schema.tasks):
            aliases = ", ".join(f"{name}_{index} AS {name}" for name in names)
            self._database.execute(
                f"CREATE OR REPLACE VIEW predictions AS SELECT *, {aliases} FROM outputs"
            )
            yield task

    def _to_output_table(self, batch: pa.RecordBatch) -> pa.Table:
        keys, tasks = self._store.get_raw_rows(batch["row"].to_numpy()), self._store.schema.tasks
        labels, scores = (
            [batch[f"{name}_{index}"] for index in range(len(tasks))] for name in ("label", "score")
        )
        key_columns = dict(zip(keys.column_names, keys.columns, strict=True))
        if self._config.data.implicit:
            items = self._store.get_raw_ids("item").take(batch["item_code"])
            key_columns[self._config.data.item] = items
        return build_prediction_table(key_columns, tasks, labels, scores, batch["combined"])
