"""Embedded events, stored as rows of small tables because many of them repeat."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Tokens:
    """``n`` vectors. Vector ``i`` is the concatenation of ``table[rows[i]]`` over the tables.

    A table whose ``rows`` is None has one row for each vector, in order.
    """

    tables: tuple[Tensor, ...]
    rows: tuple[Tensor | None, ...]

    @staticmethod
    def from_dense(vectors: Tensor) -> "Tokens":
        """Wraps ``[n, width]`` vectors."""
        return Tokens((vectors,), (None,))

    @property
    def count(self) -> int:
        """``n``."""
        return (self.tables[0] if self.rows[0] is None else self.rows[0]).shape[0]

    def get_indices(self) -> list[Tensor]:
        """``rows``, with ``arange(n)`` in place of None."""
        return [
            torch.arange(table.shape[0], device=table.device) if rows is None else rows
            for table, rows in zip(self.tables, self.rows, strict=True)
        ]

    def concat_features(self, other: "Tokens") -> "Tokens":
        """Concatenates each vector with the corresponding vector of ``other``."""
        return Tokens(self.tables + other.tables, self.rows + other.rows)

    def append_vectors(self, vectors: Tensor) -> "Tokens":
        """These tokens, followed by the ``[m, width]`` ``vectors``."""
        columns = vectors.split([table.shape[1] for table in self.tables], dim=1)
        tables, indices = [], []
        for table, rows, new_rows in zip(self.tables, self.rows, columns, strict=True):
            tables.append(torch.cat([table, new_rows]))
            if rows is not None:
                new_indices = torch.arange(table.shape[0], tables[-1].shape[0], device=rows.device)
                rows = torch.cat([rows, new_indices])
            indices.append(rows)
        return Tokens(tuple(tables), tuple(indices))

    def take(self, index: Tensor) -> "Tokens":
        """The vectors at ``index``."""
        taken = (index if rows is None else rows.index_select(0, index) for rows in self.rows)
        return Tokens(self.tables, tuple(taken))

    def to_dense(self) -> Tensor:
        """The vectors as ``[n, width]``."""
        parts = [
            table if rows is None else table.index_select(0, rows)
            for table, rows in zip(self.tables, self.rows, strict=True)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
