"""Runs the stages that turn a scanned log into a store."""

import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from torchrec_ext.config.features import ColumnFeature
from torchrec_ext.data import parsing
from torchrec_ext.data.array_directory import ArrayDirectory
from torchrec_ext.data.database import release_database
from torchrec_ext.data.events import take
from torchrec_ext.data.inputs import list_row_features
from torchrec_ext.data.preparation.feature_writer import FeatureWriter
from torchrec_ext.data.preparation.scan import Scan
from torchrec_ext.data.preparation.sorted_log import SortedLog
from torchrec_ext.data.preparation.split_writer import SplitWriter
from torchrec_ext.data.store import VERSION

# The log's rows times the threads. Each thread holds a few arrays of its own.
_MAX_ROWS_IN_FLIGHT = 10**8


def write_store(
    scan: Scan,
    directory: Path,
    report: Callable[[str], None],
    inherited_keys: np.ndarray | None = None,
) -> None:
    """Writes the files that ``Store`` reads. Only a few arrays are in memory at a time.

    Args:
        report: Receives progress messages.
        inherited_keys: For a warm start, the sorted keys of the rows that its ancestors trained on.
    """
    arrays = ArrayDirectory(directory)
    report(f"sorting {scan.row_count:,} events")
    thread_count = min(os.cpu_count() or 1, max(1, _MAX_ROWS_IN_FLIGHT // scan.row_count))
    with ThreadPoolExecutor(thread_count) as pool:
        log = SortedLog(scan, arrays, pool)
        release_database()  # All files have been read.
        item_times = pool.submit(log.write_item_times)
        splits = SplitWriter(log, arrays, inherited_keys)
        splits.write()
        features = FeatureWriter(log, arrays, splits.labels, splits.is_train, report)
        features.write(pool)
        item_times.result()
    scan.features.save(directory / "features")
    manifest = {
        "version": VERSION,
        "columns": features.columns,
        "list_columns": features.list_columns,
        "notes": log.notes,
        "leakage": dict(sorted(features.leakage.items())),
        "levels": scan.inputs.levels,
        "shadowed": _find_shadowed_features(log),
        "input_columns": scan.inputs.list_column_names(),
    }
    (directory / "store.json").write_text(json.dumps(manifest))


def _find_shadowed_features(log: SortedLog) -> list[str]:
    """Returns the features whose name in a request is that of an unrelated log column."""
    inputs, names = log.scan.inputs, []
    reader = inputs.readers["event"]
    for _, name, spec in list_row_features(inputs.config):
        if not isinstance(spec, ColumnFeature):
            names += [name] if reader.has_column(name) else []
        elif inputs.levels[name] != "event" and reader.has_column(spec.column or name):
            names += [] if _is_copied_to_log(log, name, spec.column or name) else [name]
    return names


def _is_copied_to_log(log: SortedLog, name: str, source: str) -> bool:
    """Returns whether the log's column repeats the side table's, wherever it has a value."""
    scan = log.scan
    if source not in scan.inputs.duplicated_columns:
        return False
    values, indices, _ = log.load_values(name, source)
    table_keys = take(parsing.to_keys(values, scan.version), indices)
    values, codes = scan.load_text(source)
    log_keys = take(parsing.to_keys(values, scan.version), take(codes, log.order.rows))
    return bool(((log_keys == table_keys) | (log_keys == 0)).all())
