"""A store's directory of named arrays, which are read as memory maps."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from torchrec_ext.data.events import Column

# A column's entry in the store's manifest.
type ColumnEntry = dict[str, Any]


@dataclass(frozen=True)
class ArrayDirectory:
    """Keeps each array in a NumPy file, and each `Column` in up to three."""

    path: Path

    def __contains__(self, name: str) -> bool:
        return (self.path / f"{name}.npy").exists()

    def save(self, name: str, array: np.ndarray) -> np.ndarray:
        """Writes an array and returns its memory map, which can replace it in memory."""
        np.save(self.path / f"{name}.npy", array)
        return self.load(name)

    def load(self, name: str) -> np.ndarray:
        """Returns an array's read-only memory map."""
        # NumPy's memmap subclass would add its own cost to every index.
        return np.asarray(np.load(self.path / f"{name}.npy", mmap_mode="r"))

    def save_column(self, stem: str, column: Column) -> ColumnEntry:
        """Writes a column to files whose names start with ``stem``."""
        entry = {"file": stem, "level": column.level, "bags": column.offsets is not None}
        self.save(stem, column.values)
        if column.offsets is not None:
            self.save(f"{stem}_offsets", column.offsets)
        if column.extra_rows is not None:
            entry["extra_rows"] = True
            self.save(f"{stem}_extra_rows", column.extra_rows)
        return entry

    def load_columns(self, entries: dict[str, ColumnEntry]) -> dict[str, Column]:
        """Maps the columns that `save_column` wrote."""
        return {
            name: Column(
                self.load(entry["file"]),
                self.load(f"{entry['file']}_offsets") if entry["bags"] else None,
                entry["level"],
                self.load(f"{entry['file']}_extra_rows") if "extra_rows" in entry else None,
            )
            for name, entry in entries.items()
        }
