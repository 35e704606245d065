"""Writing scattered rows of a large table."""

from torch import Tensor


def write_rows(table: Tensor, rows: Tensor, values: Tensor) -> None:
    """``table[rows] = values``. ``rows`` must be in range, and repeat only with equal values."""
    values = values.to(table.dtype)
    if not (table.is_cpu and table.is_contiguous()):
        table.index_copy_(0, rows, values)
        return
    from torchrec_ext.ops.cpu import jit
    from torchrec_ext.ops.cpu.rows import copy_rows

    copy_rows(jit.sync_thread_count(), *map(jit.to_numpy, (table, rows, values)))
