"""TWIN's search: the top events of jagged histories, by several heads at once."""

import importlib
from typing import Any

import torch
from torch import Tensor

from torchrec_ext.ops import triton
from torchrec_ext.ops.library import define_operator
from torchrec_ext.ops.pytorch.search_padded import search_padded
from torchrec_ext.ops.validation import is_exporting

# Each backend's module in this package. It has a `search` function, and is imported on first use.
BACKENDS = {
    "numba": "cpu.search",
    "torch": "pytorch.search",
    "triton": "triton.search",
    "reference": "pytorch.search_reference",
}
MAX_TOP_K = 1024


def get_default_backend(device: torch.device) -> str:
    """The backend that `search` uses on ``device`` by default."""
    if triton.supports_device(device):
        return "triton"
    return "numba" if device.type == "cpu" else "torch"


def check_options(top_k: int, backend: str | None) -> None:
    """Raises `ValueError` for an invalid ``top_k`` or ``backend``."""
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"Unknown search backend {backend!r}. Choose from {list(BACKENDS)}.")
    if not 1 <= top_k <= MAX_TOP_K:
        raise ValueError(f"top_k must be from 1 to {MAX_TOP_K}, not {top_k}.")


def search(
    queries: Tensor,
    keys: Tensor,
    key_rows: Tensor,
    history_offsets: Tensor,
    candidate_offsets: Tensor,
    top_k: int,
    bias: Tensor | None = None,
    bias_rows: Tensor | None = None,
    backend: str | None = None,
    *,
    extra_keys: Tensor | None = None,
) -> Tensor:
    """Selects up to ``top_k`` events of its request's history for each candidate.

    Head ``h`` scores event ``e`` as ``queries[c, h] · keys[key_rows[e], h-th slice] +
    bias[bias_rows[e], h]``, in float32. The heads' rankings are merged round-robin, in head order,
    until there are ``top_k`` distinct events. The later event wins a tie, and NaN ranks last.

    Args:
        queries: ``[C, heads, head_dim]``, already scaled.
        keys: ``[rows, width]`` in float32, float16 or bfloat16, read in place. Columns from
            ``heads * head_dim`` on are ignored.
        key_rows: ``[N]``, each event's row of ``keys``.
        history_offsets: ``[R + 1]``, the requests' events, oldest first.
        candidate_offsets: ``[R + 1]``, the requests' candidates.
        top_k: At most ``MAX_TOP_K``.
        bias: ``[bias rows, heads]``.
        bias_rows: ``[N]``, each event's row of ``bias``.
        backend: One of ``BACKENDS``. The default follows the device. `torch.export` ignores it,
            and traces standard operators on histories that are padded to the longest.
        extra_keys: ``[M, heads * head_dim]`` in float32: the rows from ``len(keys)`` on.

    Returns:
        ``[C, top_k]`` event indices in ``[0, N)``, ascending, followed by -1 where the history
        is shorter than ``top_k``.
    """
    backend = backend or get_default_backend(queries.device)
    check_options(top_k, backend)
    if queries.ndim != 3 or keys.ndim != 2 or keys.shape[1] < queries.shape[1] * queries.shape[2]:
        raise ValueError(
            "queries and keys must be [C, heads, head_dim] and [rows, heads * head_dim]; "
            f"got {list(queries.shape)} and {list(keys.shape)}"
        )
    _, heads, head_dim = queries.shape
    if keys.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"keys must be float32, float16 or bfloat16; got {keys.dtype}")
    if history_offsets.shape != candidate_offsets.shape:
        raise ValueError(
            "history_offsets and candidate_offsets must have one shape; "
            f"got {list(history_offsets.shape)} and {list(candidate_offsets.shape)}"
        )
    if bias is not None:
        if bias_rows is None or bias_rows.shape != key_rows.shape:
            raise ValueError("bias requires bias_rows with the shape of key_rows")
        if bias.shape[1:] != (heads,):
            raise ValueError(f"bias must be [rows, {heads}]; got {list(bias.shape)}")
        bias, bias_rows = bias.detach().float(), bias_rows.long()
    if extra_keys is not None:
        if extra_keys.shape[1:] != (heads * head_dim,):
            raise ValueError(
                f"extra_keys must be [M, {heads * head_dim}]; got {list(extra_keys.shape)}"
            )
        extra_keys = extra_keys.detach().float().contiguous()
    indices = key_rows.long(), history_offsets.long(), candidate_offsets.long()
    arguments = (
        queries.detach().float(),
        keys.detach(),
        *indices,
        top_k,
        bias,
        bias_rows,
        extra_keys,
    )
    return search_padded(*arguments) if is_exporting() else _search(*arguments, backend)


def _allocate_selection(queries: Tensor, *arguments: Any) -> Tensor:
    top_k = arguments[4]
    return queries.new_empty((queries.shape[0], top_k), dtype=torch.int64)


@define_operator("search", _allocate_selection)
def _search(
    queries: Tensor,
    keys: Tensor,
    key_rows: Tensor,
    history_offsets: Tensor,
    candidate_offsets: Tensor,
    top_k: int,
    bias: Tensor | None,
    bias_rows: Tensor | None,
    extra_keys: Tensor | None,
    backend: str,
) -> Tensor:
    kernel = importlib.import_module(f"{__package__}.{BACKENDS[backend]}").search
    offsets = history_offsets, candidate_offsets
    return kernel(queries, keys, key_rows, *offsets, top_k, bias, bias_rows, extra_keys)
