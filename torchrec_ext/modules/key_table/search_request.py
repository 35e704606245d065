"""The arguments of `torchrec_ext.ops.search.search`, grouped by where they come from."""

from typing import NamedTuple

from torch import Tensor

from torchrec_ext.ops.search import search


class Keys(NamedTuple):
    """Each event's key, as a row of ``table`` or, past its end, of the float32 ``extra``."""

    table: Tensor
    rows: Tensor
    extra: Tensor | None = None

    def gather(self, events: Tensor, width: int) -> Tensor:
        """The first ``width`` columns of the keys of ``events``, in float32."""
        rows, row_count = self.rows.index_select(0, events), len(self.table)
        keys = self.table.index_select(0, rows.clamp(max=row_count - 1))[:, :width].float()
        if self.extra is not None:
            (positions,) = (rows >= row_count).nonzero(as_tuple=True)
            keys[positions] = self.extra[rows[positions] - row_count]
        return keys


class SearchRequest(NamedTuple):
    """A batch's structure, and the part of its scores that doesn't depend on the candidates."""

    offsets: Tensor
    candidate_offsets: Tensor
    top_k: int
    backend: str | None
    bias: Tensor | None = None
    bias_rows: Tensor | None = None

    def run(self, queries: Tensor, keys: Keys) -> Tensor:
        """``[C, top_k]`` positions of events, followed by -1 in unused slots."""
        return search(
            queries,
            keys.table,
            keys.rows,
            self.offsets,
            self.candidate_offsets,
            self.top_k,
            self.bias,
            self.bias_rows,
            self.backend,
            extra_keys=keys.extra,
        )
